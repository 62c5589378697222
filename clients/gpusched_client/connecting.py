"""Finding a daemon, or starting a private one."""

import os
import secrets
import socket
import subprocess
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

import msgspec

from gpusched.config import has_cards, make_config
from gpusched.errors import ConfigError, Denied, Unavailable
from gpusched.processes import describe_exit, spawn, stop
from gpusched.protocol import side
from gpusched.protocol.kernels import Inspection
from gpusched_client.client import Client
from gpusched_client.connection import Daemon
from gpusched_client.session import Session
from gpusched_client.sources import PathLike

_ANSWER_SECONDS = 4.0
_START_SECONDS = 60.0


def connect(address: str | None = None, *, reconnect_seconds: float = 30.0) -> Client:
    """A running daemon: at `address`, else at $GPUSCHED_ADDRESS, the system's or your own.

    If it stops, unfinished jobs wait `reconnect_seconds` for it to come back.
    """
    named = address or os.environ.get("GPUSCHED_ADDRESS")
    candidates = [named] if named else [side.SYSTEM_ADDRESS, side.own_address()]
    for candidate in candidates:
        knock = partial(_knock, candidate, _ANSWER_SECONDS)
        if connection := knock():
            return _open(
                Daemon(candidate, knock, float(reconnect_seconds), lambda: None), connection
            )
    raise Unavailable(
        f"No daemon answers at {' or '.join(candidates)}. Start one with `gpusched serve`, or use "
        "gs.local() for a private one."
    )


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
    config = make_config({"address": f"ipc://@gpusched-{secrets.token_hex(12)}"} | settings)
    assert config.address is not None
    daemon = spawn("gpusched.daemon", {"settings": msgspec.to_builtins(config)})

    end = partial(stop, [daemon], 10)
    try:
        client = _open(
            Daemon(config.address, lambda: None, 0.0, end), _await_start(daemon, config.address)
        )
    except BaseException:
        end()
        raise
    if problems := [device.problem for device in client.known_devices if device.problem]:
        client.close()
        raise Unavailable("\n".join(problems))
    return client


def _await_start(daemon: subprocess.Popen[bytes], address: str) -> socket.socket:
    deadline = time.monotonic() + _START_SECONDS
    while daemon.poll() is None and time.monotonic() < deadline:
        if connection := _knock(address, _START_SECONDS):
            if side.peer(connection).pid == daemon.pid:
                return connection
            connection.close()
        time.sleep(0.004)
    how = "did not start" if daemon.returncode is None else describe_exit(daemon.returncode)
    raise Unavailable(f"The private daemon {how}. Its reason is on the standard error.")


def _knock(address: str, timeout: float) -> socket.socket | None:
    path, connection = side.side_path(address), side.new_socket()
    connection.settimeout(timeout)
    try:
        connection.connect(path)
    except OSError as error:
        connection.close()
        if isinstance(error, PermissionError):
            raise Denied(
                f"You may not use {address}. Ask to join the group that owns it."
            ) from None
        return None
    # Anyone can take an address that is no file, and would then see this user's data.
    if path.startswith("\0") and side.peer(connection).uid != os.getuid():
        connection.close()
        raise Denied(f"The daemon at {address} is another user's.")
    return connection


def _open(daemon: Daemon, connection: socket.socket) -> Client:
    try:
        session = Session(daemon, connection)
    except BaseException:
        connection.close()
        raise
    return Client(session, daemon.address)
