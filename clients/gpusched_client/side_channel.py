"""The client's end of the side socket, and the memory that it has shared through it."""

import contextlib
import os
import secrets
import select
import socket
import threading

from gpusched.errors import Denied, Unavailable
from gpusched.protocol import messages, side
from gpusched.protocol.jobs import OFFSET_BITS
from gpusched_client.interrupts import HeldInterrupts

_TRIES = 4  # for a number that no other client has


class SideChannel:
    def __init__(self, connection: socket.socket) -> None:
        self._lock = threading.RLock()
        self._segments: dict[int, tuple[int, int]] = {}  # the descriptor and the size of each
        self.socket, self.welcome = connection, _greet(connection, is_resuming=False)

    def resume(self, connection: socket.socket) -> None:
        """With a new daemon, which gets all the memory under the numbers that it had."""
        with self._lock:
            welcome = _greet(connection, is_resuming=True)
            for number in list(self._segments):
                if held := self._segments.get(number):
                    side.ask(connection, messages.Share(number, held[1]), held[0])
            self.socket.close()
            self.socket, self.welcome = connection, welcome

    def has_hung_up(self) -> bool:
        poller = select.poll()
        with self._lock:
            if self.socket.fileno() < 0:
                return True
            poller.register(self.socket, select.POLLHUP)
            return bool(poller.poll(0))

    def share(self, descriptor: int, size: int) -> int:
        """Where the daemon has gone, the next one gets it."""
        with self._lock, HeldInterrupts():
            for tries_left in reversed(range(_TRIES)):
                number = 1 + secrets.randbelow((1 << 64 - OFFSET_BITS) - 1)
                try:
                    side.ask(self.socket, messages.Share(number, size), descriptor)
                except Denied:
                    if tries_left:
                        continue
                    raise
                except Unavailable:
                    if not self.has_hung_up():
                        raise
                break
            self._segments[number] = os.dup(descriptor), size
        return number

    def unshare(self, number: int) -> None:
        with self._lock:
            if held := self._segments.pop(number, None):
                os.close(held[0])
                with contextlib.suppress(OSError):
                    side.send(self.socket, messages.Unshare(number))

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()
        while self._segments:
            os.close(self._segments.popitem()[1][0])

    def disown(self) -> None:
        """In a forked child, where a thread that no longer exists may hold the lock."""
        self._lock = threading.RLock()
        self.close()


def _greet(connection: socket.socket, is_resuming: bool) -> messages.Welcome:
    welcome, _ = side.ask(connection, messages.Hello(messages.VERSION, b"", is_resuming))
    assert isinstance(welcome, messages.Welcome)
    connection.settimeout(None)
    return welcome
