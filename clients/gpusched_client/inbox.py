"""Receives messages. A thread that waits reads the socket itself, which saves waking it later.

One thread at a time *leads*: it reads, and handles every message. Others wait for its notice. A
background thread leads only while jobs have futures and no caller is waiting.
"""

import math
import socket
import threading
from collections.abc import Callable
from functools import partial
from threading import get_ident
from time import monotonic, sleep

import zmq

from gpusched.protocol import messages, sockets, spinning
from gpusched.protocol.codec import Decoder
from gpusched_client.interrupts import HeldInterrupts

_HEAD_START_SECONDS = 0.001  # for a caller that is about to wait anyway
_decoder = Decoder[messages.ToClient](messages.ToClient)


class Inbox:
    def __init__(
        self,
        receiver: sockets.Socket,
        side_socket: socket.socket,
        handle: Callable[[messages.ToClient | None], None],
        announce: Callable[[], None],
        needs_attention: Callable[[], bool],
    ) -> None:
        """`handle` gets None once the connection has ended. `announce` follows each `handle`."""
        self._socket, self._handle, self._announce = receiver, handle, announce
        self._needs_attention = needs_attention
        self._poller = zmq.Poller()
        self._poller.register(receiver, zmq.POLLIN)
        self._poller.register(side_socket.fileno(), zmq.POLLERR)
        self._lock = threading.RLock()
        self._notice = threading.Condition(self._lock)
        self._leader = 0
        self._followers, self._callers = 0, set[object]()
        self._attention = threading.Event()
        threading.Thread(target=self._attend, name="gpusched-receive", daemon=True).start()

    def attend_soon(self) -> None:
        if not self._attention.is_set():
            self._attention.set()

    def wait(self, is_done: Callable[[], object], timeout: float | None = None) -> None:
        """Until `is_done`, the timeout or the connection's end."""
        caller = object()
        try:
            self._callers.add(caller)
            self._wait(is_done, None if timeout is None else monotonic() + timeout, spin=True)
        finally:
            self._callers.discard(caller)
            if self._needs_attention():
                self.attend_soon()

    def _attend(self) -> None:
        while not self._socket.closed:
            self._attention.wait()
            sleep(_HEAD_START_SECONDS)
            self._attention.clear()
            self._wait(lambda: self._callers or not self._needs_attention(), None, spin=False)

    def _wait(self, is_done: Callable[[], object], deadline: float | None, spin: bool) -> None:
        me = get_ident()
        was_leading = self._leader == me  # a future's callback may wait in its turn
        try:
            if was_leading or self._follow(is_done, deadline, me):
                while not is_done() and not self._socket.closed and self._read(deadline, spin):
                    pass
        finally:
            if self._leader == me and not was_leading:
                self._leader = 0
                self._notify()

    def _follow(self, is_done: Callable[[], object], deadline: float | None, me: int) -> bool:
        """Whether this thread has become the leader."""
        with self._lock:
            self._followers += 1
            try:
                while self._leader:
                    left = None if deadline is None else deadline - monotonic()
                    if is_done() or (left is not None and left <= 0):
                        return False
                    self._notice.wait(left)
                self._leader = me
            finally:
                self._followers -= 1
        return True

    def _notify(self) -> None:
        if self._followers:
            with self._lock:
                self._notice.notify_all()

    def _read(self, deadline: float | None, spin: bool) -> bool:
        """Handle one message, unless the deadline comes first."""
        is_readable = partial(sockets.is_readable, self._socket)
        seconds = spinning.BUSY_SPIN_SECONDS
        if deadline is not None:
            seconds = min(seconds, deadline - monotonic())
        has_message = spinning.spin(is_readable, seconds) if spin and seconds > 0 else is_readable()
        if not has_message:
            left = None if deadline is None else min(max(deadline - monotonic(), 0), 1e6)
            if left == 0 or not self._poller.poll(None if left is None else math.ceil(left * 1000)):
                return False
            has_message = sockets.is_readable(self._socket)
        try:
            with HeldInterrupts():
                self._handle(_decoder.decode(self._socket.recv()) if has_message else None)
                if not has_message:
                    self._announce()  # whoever sees the socket closed takes all futures as done
                    self._socket.close()
                    self._attention.set()
            self._notify()
            self._announce()  # callbacks may take long
        finally:
            self._notify()
        return True
