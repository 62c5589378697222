"""ZeroMQ sockets with safe options, and a wait that does not pay for waking up."""

import os
from time import monotonic

import zmq

from gpusched.protocol.codec import MAX_MESSAGE_BYTES

Socket = zmq.Socket[bytes]
SENDER = b"/send"  # after a client's token: its second socket, so that sending waits for no reader

# Waking a sleeping process costs as much as a small job, so each looks out for the next message
# for a moment first. With few cores that would only hold up the process being waited for.
CORES = len(os.sched_getaffinity(0))
SPIN_SECONDS = 0.001 if CORES >= 8 else 0.0
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


def open_socket(kind: int) -> Socket:
    socket: Socket = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    return socket


def connect(address: str, token: bytes) -> Socket:
    socket = open_socket(zmq.DEALER)
    socket.routing_id = token
    socket.sndhwm = socket.rcvhwm = 0  # credits bound what is in flight
    socket.connect(address)
    return socket


def is_readable(socket: Socket) -> bool:
    return bool(socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]


def spin_until_readable(socket: Socket) -> bool:
    deadline = monotonic() + SPIN_SECONDS
    while not is_readable(socket):
        if monotonic() >= deadline:
            return False
    return True
