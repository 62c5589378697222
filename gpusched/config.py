"""The daemon's settings. config.toml explains each."""

import os
import re
import tomllib
from glob import glob
from pathlib import Path
from shutil import which
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from gpusched.errors import ConfigError
from gpusched.protocol.side import side_path

HOST_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_DEVICE = re.compile(r"cpu|cuda:(\d+|GPU-[-0-9a-f]+)")
Positive = Annotated[int, Meta(gt=0, lt=1 << 40)]
Size = Annotated[int, Meta(ge=0, lt=1 << 40)]


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    address: str | None = None
    devices: list[str] | None = None
    spare_context: bool = True
    frozen_seconds: Annotated[int, Meta(ge=2, le=86_400)] = 10
    pinned_memory_mib: Size = HOST_MEMORY // 4 >> 20
    device_memory_mib: Positive | None = None
    spill_memory_mib: Size = HOST_MEMORY // 2 >> 20
    peer_copies: bool = True
    max_queued_jobs: Positive = 100_000
    max_queued_mib: Positive = 1024
    cache_dir: str | None = None
    cache_mib: Size = 1024
    compile_seconds: Annotated[float, Meta(gt=0, le=86_400)] = 120
    compile_memory_mib: Positive = 8192

    @property
    def cache_folder(self) -> Path:
        """systemd sets CACHE_DIRECTORY."""
        own = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gpusched")
        return Path(os.path.expanduser(self.cache_dir or os.environ.get("CACHE_DIRECTORY") or own))


def has_cards() -> bool:
    """Without loading CUDA."""
    nodes = glob("/dev/nvidia[0-9]*") or glob("/usr/lib/wsl/lib/libcuda.so*")
    if which("nvidia-modprobe"):  # with it, CUDA makes the nodes when it first starts
        nodes += glob("/proc/driver/nvidia/gpus/*")
    return bool(nodes) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def make_config(settings: dict[str, Any]) -> Config:
    plain = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in settings.items()}
    if unknown := sorted(plain.keys() - set(Config.__struct_fields__)):
        known = ", ".join(Config.__struct_fields__)
        raise ConfigError(f"There is no setting {unknown[0]!r}. The settings are: {known}.")
    try:
        config = msgspec.convert(plain, Config)
    except msgspec.ValidationError as error:
        raise ConfigError(f"A setting is wrong: {str(error).replace('$.', '')}.") from None
    for device in config.devices or ():
        if not _DEVICE.fullmatch(device):
            raise ConfigError(
                f'{device!r} is no device. Write "cuda:0", "cuda:GPU-<uuid>" or "cpu".'
            )
    if config.address is not None:
        side_path(config.address)
    return config


def read_config(path: Path) -> Config:
    try:
        return make_config(tomllib.loads(path.read_text("utf-8-sig")))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it with that encoding.") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, ConfigError) as error:
        raise ConfigError(f"{path}: {error}") from None
