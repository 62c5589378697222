"""Finding a daemon, or starting a private one."""

import contextlib
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from gpusched.config import has_cards, make_config
from gpusched.errors import ConfigError, Unavailable
from gpusched.processes import describe_exit, spawn, stop
from gpusched.protocol import keys, side
from gpusched.protocol.kernels import Inspection
from gpusched_client.client import Client
from gpusched_client.link import Link
from gpusched_client.local_link import LocalLink, NobodyThere
from gpusched_client.remote_link import RemoteLink
from gpusched_client.session import Session
from gpusched_client.sources import PathLike

_ANSWER_SECONDS = 4.0
_START_SECONDS = 60.0


def connect(
    address: str | None = None, *, key: PathLike | None = None, reconnect_seconds: float = 30.0
) -> Client:
    """A running daemon: at `address`, else at $GPUSCHED_ADDRESS, the system's or your own.

    `key` is the file of your secret key, for a tcp:// address. If the daemon stops, unfinished jobs
    wait `reconnect_seconds` for it to come back.
    """
    named, patience = address or os.environ.get("GPUSCHED_ADDRESS"), float(reconnect_seconds)
    if named and named.strip().startswith("tcp://"):
        keys.split_address(named)
        secret = keys.read_secret(Path(key).expanduser() if key else keys.own_key_path())
        return open_link(RemoteLink(named, patience, secret))
    _require_linux()
    candidates = [named] if named else [side.SYSTEM_ADDRESS, side.own_address()]
    for candidate in candidates:
        with contextlib.suppress(NobodyThere):
            return open_link(LocalLink(candidate, patience, _ANSWER_SECONDS))
    raise Unavailable(
        f"No daemon answers at {' or '.join(candidates)}. Start one with `gpusched serve`, or use "
        "gs.local() for a private one."
    )


def _require_linux() -> None:
    if sys.platform != "linux":
        raise Unavailable("A daemon runs on Linux. Connect to one: tcp://KEY@host:port.")


def open_link(link: Link) -> Client:
    link.reach(is_resuming=False)
    return Client(Session(link, lambda: None), link.address)


def local(devices: Iterable[str] | None = None, **settings: Any) -> Client:
    """A private daemon that ends with this program. `settings` are those of config.toml."""
    names = [devices] if isinstance(devices, str) else devices
    if names is not None and not (names := list(names)):
        raise ConfigError("devices is empty. Leave it out to use every card.")
    return _start_private({"devices": names} | settings)


def inspect(source: PathLike | bytes, name: str | None = None, **keywords: Any) -> Inspection:
    """As `client.inspect`, with no daemon and no card needed."""
    wants_card = not keywords.get("arch") and has_cards()
    with _start_private({"devices": ["cuda:0"] if wants_card else []}) as client:
        return client.inspect(source, name, **keywords)


def _start_private(settings: dict[str, Any]) -> Client:
    _require_linux()
    config = make_config({"address": f"ipc://@gpusched-{secrets.token_hex(12)}"} | settings)
    assert config.address is not None
    daemon = spawn("gpusched.daemon", {"settings": config.as_settings()})

    end = partial(stop, [daemon], 10)
    try:
        link = _await_start(daemon, LocalLink(config.address, 0.0, _START_SECONDS))
        client = Client(Session(link, end), link.address)
    except BaseException:
        end()
        raise
    devices = client.known_devices
    is_served = config.ray.address and any(device.state == "ready" for device in devices)
    if problems := [
        d.problem for d in devices if d.state == "failed" and not (d.node and is_served)
    ]:
        client.close()
        raise Unavailable("\n".join(problems))
    return client


def _await_start(daemon: subprocess.Popen[bytes], link: LocalLink) -> Link:
    deadline = time.monotonic() + _START_SECONDS
    while daemon.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(Unavailable):
            link.reach(is_resuming=False)
            if side.peer(link.signal).pid == daemon.pid:
                return link
        time.sleep(0.004)
    link.close()
    how = "did not start" if daemon.returncode is None else describe_exit(daemon.returncode)
    raise Unavailable(f"The private daemon {how}. Its reason is on the standard error.")
