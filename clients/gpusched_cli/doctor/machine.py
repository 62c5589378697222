"""What this machine must have for a daemon to run on it."""

import os
import resource
import subprocess
from collections.abc import Iterator
from glob import glob
from pathlib import Path
from shutil import which

from msgspec.structs import replace

from gpusched.config import has_cards
from gpusched.errors import Error
from gpusched.units import size_text
from gpusched_cli.doctor.findings import Finding
from gpusched_worker.compiler import toolkit
from gpusched_worker.compiler.nvrtc import version
from gpusched_worker.cuda import cards

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def examine(is_served: bool) -> Iterator[Finding]:
    """A daemon may have cards that this user cannot open, which is then no failure."""
    is_fitted = has_cards() or _is_on_the_bus()
    nvrtc = _nvrtc_version()
    yield _compiler(nvrtc)
    if is_fitted and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        for finding in (*_driver(nvrtc), nodes(Path("/dev"))):
            yield (
                replace(finding, grade="note") if is_served and finding.grade == "FAIL" else finding
            )
    else:
        is_fitted = False
        yield Finding("note", "driver", "No NVIDIA card is visible, so kernels run on the CPU.")
    yield _locked_memory()
    yield _host_compiler(is_needed=not is_fitted and not is_served)


def _is_on_the_bus() -> bool:
    return any(
        (device / "vendor").read_text().strip() == _NVIDIA
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in Path("/sys/bus/pci/devices").glob("*")
    )


def _nvrtc_version() -> tuple[int, int] | None:
    try:
        return version()
    except RuntimeError:
        return None


def _compiler(nvrtc: tuple[int, int] | None) -> Finding:
    fix = "Install gpusched again with pip, which brings NVIDIA's compiler and headers."
    if not nvrtc:
        return Finding("FAIL", "NVRTC", "It cannot be loaded.", fix)
    if not any(Path(folder, "cuda_fp16.h").exists() for folder in toolkit.header_folders()):
        return Finding("FAIL", "NVRTC", "CUDA's headers are missing.", fix)
    return Finding("ok", "NVRTC", f"{nvrtc[0]}.{nvrtc[1]}, from {toolkit.library('nvrtc')}")


def _driver(nvrtc: tuple[int, int] | None) -> Iterator[Finding]:
    try:
        major, minor = divmod(cards.start_driver() // 10, 100)
    except Error as error:
        yield Finding("FAIL", "driver", str(error))
        return
    yield Finding("ok", "driver", f"It supports CUDA {major}.{minor}.")
    if nvrtc and nvrtc[0] > major:
        text = f"The driver cannot load what NVRTC {nvrtc[0]} compiles."
        yield Finding("FAIL", "their match", text, cards.OLD_DRIVER_FIX)
    elif nvrtc:
        yield Finding("ok", "their match", "The driver can load what this NVRTC compiles.")


def nodes(folder: Path) -> Finding:
    if (folder / "dxg").exists():
        return Finding("ok", "device nodes", "WSL provides the cards.")
    found = sorted(glob(f"{folder}/nvidia[0-9]*")) or [f"{folder}/nvidia0"]
    needed = [f"{folder}/nvidiactl", f"{folder}/nvidia-uvm", *found]
    if missing := [path for path in needed if not os.path.exists(path)]:
        fix = "Run: sudo nvidia-modprobe -c 0 -u. A container needs --gpus all."
        return Finding("FAIL", "device nodes", f"Missing: {', '.join(missing)}", fix)
    if closed := [path for path in needed if not os.access(path, os.R_OK | os.W_OK)]:
        fix = f"Join the group that `ls -l {closed[0]}` shows, and log in again."
        return Finding("FAIL", "permissions", f"You may not use {', '.join(closed)}", fix)
    return Finding("ok", "device nodes", f"You may use {', '.join(needed)}")


def _locked_memory() -> Finding:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return Finding("ok", "locked memory", "It is unlimited.")
    text = f"The limit is {size_text(limit)}. NVIDIA's driver usually pins memory regardless."
    fix = "Only if the link below is slow: ulimit -l unlimited, or LimitMEMLOCK=infinity in a unit."
    return Finding("note", "locked memory", text, fix)


def _host_compiler(is_needed: bool) -> Finding:
    if found := which("g++"):
        done = subprocess.run([found, "-dumpfullversion"], capture_output=True, text=True)
        if not done.returncode:
            return Finding("ok", "host compiler", f"g++ {done.stdout.strip()}")
    text = "There is no working g++, which only the CPU device needs."
    return Finding("FAIL" if is_needed else "note", "host compiler", text, "apt install g++")
