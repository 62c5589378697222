"""ZeroMQ sockets with safe options."""

import os
from functools import cache

import zmq

from gpusched.protocol.codec import MAX_MESSAGE_BYTES

Socket = zmq.Socket[bytes]
SENDER = b"/send"  # after a client's token: its second socket, so that sending waits for no reader
THREAD_PREFIX = 77  # starts the names of the threads for local sockets
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


@cache
def _context(pid: int, threads: int) -> zmq.Context[Socket]:
    """Apart from the program's own, and new after a fork."""
    context = zmq.Context(threads)
    if threads == 1:
        context.set(zmq.THREAD_NAME_PREFIX, THREAD_PREFIX)
    context.set(zmq.MAX_SOCKETS, min(context.get(zmq.SOCKET_LIMIT), 16_384))
    return context


def open_socket(kind: int, threads: int = 1) -> Socket:
    socket = _context(os.getpid(), threads).socket(kind)
    socket.linger = 0
    socket.maxmsgsize = MAX_MESSAGE_BYTES * 4 // 3  # past this, ZeroMQ hangs up without a word
    return socket


def connect(address: str, token: bytes) -> Socket:
    socket = open_socket(zmq.DEALER)
    socket.routing_id = token
    socket.sndhwm = socket.rcvhwm = 0  # credits bound what is in flight
    socket.connect(address)
    return socket


def is_readable(socket: Socket) -> bool:
    return bool(socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]


def send_or_drop(socket: Socket, data: bytes) -> None:
    """Where the peer has gone, which its client learns of in another way."""
    try:  # noqa: SIM105  suppress costs a microsecond
        socket.send(data)
    except zmq.Again:
        pass
