"""The Unix socket beside the ZeroMQ one. It proves who a peer is, passes shared memory, and
closes when either end dies, none of which ZeroMQ does."""

import contextlib
import os
import socket
import struct
from array import array
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import NamedTuple

import msgpack
import msgspec

from gpusched.errors import ConfigError, OutOfMemory, Unavailable, rebuilt
from gpusched.protocol import messages
from gpusched.protocol.codec import Decoder
from gpusched.protocol.jobs import Home

SYSTEM_ADDRESS = "ipc:///run/gpusched/gpusched.sock"
_SUFFIX = ".side"
_SO_PEERGROUPS = 59
_MAX_PATH_BYTES = 107 - len(_SUFFIX)
_answers = Decoder[messages.SideAnswer](messages.SideAnswer)


def own_address() -> str:
    """Where a daemon listens that an ordinary user started."""
    return f"ipc://@gpusched-{os.getuid()}"


def unix_name(path: str) -> str:
    """ZeroMQ and systemd write an abstract socket's leading zero byte as @."""
    return "\0" + path[1:] if path.startswith("@") else path


def side_path(address: str) -> str:
    path = address.removeprefix("ipc://")
    if path == address or not path:
        raise ConfigError(
            f"The address {address!r} is not of the form ipc:///path or ipc://@name, nor a client's tcp://KEY@host:port."
        )
    if len(os.fsencode(path)) > _MAX_PATH_BYTES:
        raise ConfigError(f"The address {address!r} is too long: {_MAX_PATH_BYTES} bytes at most.")
    return unix_name(path) + _SUFFIX


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class Credentials(NamedTuple):
    pid: int
    uid: int
    groups: tuple[int, ...]


def peer(connection: socket.socket) -> Credentials:
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, gid = struct.unpack("iII", packed)
    try:
        others = array("I", connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024))
    except OSError:  # over 256 of them, which is all that Python can ask for
        others = array("I")
        with contextlib.suppress(KeyError):
            others.extend(os.getgrouplist(import_module("pwd").getpwuid(uid).pw_name, gid))
    return Credentials(pid, uid, (gid, *others))


def send(connection: socket.socket, message: messages.Message, *descriptors: int) -> None:
    packed = msgpack.packb(msgspec.to_builtins(message, builtin_types=[bytes]))
    socket.send_fds(connection, [packed], descriptors, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> tuple[bytes, list[int]]:
    data, descriptors, _, _ = socket.recv_fds(connection, 1 << 16, 1)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return data, descriptors


def ask(
    connection: socket.socket, request: messages.SideRequest, *descriptors: int
) -> tuple[messages.Welcome | messages.Shared, list[int]]:
    try:
        send(connection, request, *descriptors)
        data, received = receive(connection)
    except OSError as error:
        raise Unavailable(f"The daemon does not answer: {error}.") from None
    if not data:
        raise Unavailable("The daemon has closed the connection.")
    answer = _answers.decode(data)
    if isinstance(answer, messages.Refused):
        raise rebuilt(answer.problem.kind, answer.problem.message)
    return answer, received


@contextlib.contextmanager
def fetched(
    connection: socket.socket, number: int, home: Home | None, make: Callable[[int], int]
) -> Iterator[tuple[messages.Shared, int]]:
    """A segment's descriptor, or that of a home's slab, which is made if it is the first use."""
    shared, descriptors = ask(connection, messages.Fetch(number))
    try:
        if home and not descriptors:
            descriptors.append(make(home.slab_size))
            keep = messages.Keep(number, home.slab_size, home.on_host)
            shared, kept = ask(connection, keep, *descriptors)
            descriptors += kept
        assert isinstance(shared, messages.Shared)
        yield shared, descriptors[-1]
    except OSError as error:
        raise OutOfMemory(f"The host cannot provide shared memory: {error.strerror}.") from None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def join_as_context(address: str, token: bytes) -> socket.socket:
    (connection := new_socket()).connect(side_path(address))
    ask(connection, messages.Hello(messages.VERSION, token))
    return connection
