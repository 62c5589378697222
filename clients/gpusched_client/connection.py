"""One connection to a daemon: its sockets, its requests and how it ends."""

import contextlib
import os
import socket
import weakref
from collections.abc import Callable
from itertools import count
from typing import NoReturn, TypeVar

from gpusched.errors import Unavailable, rebuilt
from gpusched.protocol import messages, side, sockets
from gpusched.protocol.codec import encode
from gpusched_client.inbox import Inbox
from gpusched_client.interrupts import HeldInterrupts
from gpusched_client.outbox import Outbox
from gpusched_client.pool import Pool

Answer = TypeVar("Answer", bound=messages.Answer)
JobNews = messages.Finished | messages.Failed | messages.Progressed
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Connection:
    def __init__(
        self, address: str, side_socket: socket.socket, on_end: Callable[[], None]
    ) -> None:
        welcome, _ = side.ask(side_socket, messages.Hello(messages.VERSION))
        assert isinstance(welcome, messages.Welcome)
        side_socket.settimeout(None)
        self.welcome, self._side_socket, self._on_end = welcome, side_socket, on_end
        self.ended: str | None = None  # why
        self.is_leaving = self._is_forked = self._has_gone = False
        self.numbers = count(1)  # for requests, jobs and arrays
        self.pool = Pool(self._share, self._unshare, 2 * welcome.max_bytes)
        self.outbox = Outbox(
            sockets.connect(address, welcome.token + sockets.SENDER), self.pool.trim
        )
        # The daemon can answer on the receiver only once it has heard from it.
        receiver, self._greeting = sockets.connect(address, welcome.token), next(self.numbers)
        self._answers: dict[int, messages.Answer | None] = {self._greeting: None}
        receiver.send(encode(messages.ListDevices(self._greeting)))
        self.inbox = Inbox(
            receiver, side_socket, self._handle, self.announce, self._needs_attention
        )
        _connections.add(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A client, and its kernels and resident arrays, cannot be pickled or deep-copied. "
            "Pass client.address to gs.connect(), or an array's .get()."
        )

    def on_job_news(self, news: JobNews | None) -> None:
        """None says that there will be no more."""
        raise NotImplementedError

    def announce(self) -> None:
        """Follows each message, and may run the user's code."""
        raise NotImplementedError

    def has_futures(self) -> bool:
        raise NotImplementedError

    def check_open(self) -> None:
        if self.ended:
            raise Unavailable(self.ended)

    def wait(self, is_done: Callable[[], object], timeout: float | None = None) -> None:
        if self._is_forked:
            self.check_open()
        self.outbox.flush()
        self.inbox.wait(is_done, timeout)

    def first_devices(self) -> messages.Devices:
        return self._await_answer(self._greeting, messages.Devices)

    def ask(self, request: Callable[[int], messages.FromClient], expected: type[Answer]) -> Answer:
        self.check_open()
        number = next(self.numbers)
        self._answers[number] = None
        self.outbox.post(request(number))
        return self._await_answer(number, expected)

    def leave(self) -> None:
        """Start closing, without waiting. Whichever thread leads then sees the connection end."""
        if not self._is_forked:
            self.is_leaving = True
            self._hang_up()
            self.inbox.attend_soon()

    def close(self, once: Callable[[], object]) -> None:
        if self._is_forked:
            return
        try:
            self.wait(once)
        finally:
            self.leave()
            self.wait(lambda: False)

    def _await_answer(self, number: int, expected: type[Answer]) -> Answer:
        try:
            self.wait(lambda: self._answers[number])
        finally:
            answer = self._answers.pop(number)
        if isinstance(answer, messages.Refused):
            raise rebuilt(answer.problem.kind, answer.problem.message)
        if not isinstance(answer, expected):
            raise Unavailable(self.ended)
        return answer

    def _handle(self, message: messages.ToClient | None) -> None:
        if isinstance(message, JobNews):
            self.on_job_news(message)
        elif message is None:
            self._end("The client is closed." if self.is_leaving else "The daemon has stopped.")
        elif message.request in self._answers:
            self._answers[message.request] = message
        elif isinstance(message, messages.Compiled | messages.Planned):  # its asker was interrupted
            self.outbox.post(messages.ReleaseKernel(message.kernel))
        elif isinstance(message, messages.Refused) and not message.request:
            self.ended = f"The daemon refused a message. {message.problem.message}"
            self._hang_up()

    def _needs_attention(self) -> bool:
        return (self.is_leaving or self.has_futures()) and not self._has_gone

    def _share(self, descriptor: int, size: int) -> int:
        with HeldInterrupts():
            shared, _ = side.ask(self._side_socket, messages.Share(size), descriptor)
        assert isinstance(shared, messages.Shared)
        return shared.segment

    def _unshare(self, segment: int) -> None:
        if not self.ended:
            with contextlib.suppress(OSError):
                side.send(self._side_socket, messages.Unshare(segment))

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._side_socket.shutdown(socket.SHUT_RDWR)

    def _end(self, reason: str) -> None:
        with self.outbox.lock:
            self.ended = self.ended or reason
            self.outbox.close()
        self._side_socket.close()
        self._on_end()
        self.on_job_news(None)
        self.pool.close()
        self._has_gone = True

    def _after_fork(self, is_child: bool) -> None:
        if is_child:
            self._is_forked = True
            self.ended = "This client belongs to the parent process. Connect again after a fork."
            self._side_socket.close()  # or the daemon would not notice the parent's end
        else:
            self.pool.retire()


def _after_fork(is_child: bool) -> None:
    for connection in list(_connections):
        connection._after_fork(is_child)


os.register_at_fork(
    after_in_child=lambda: _after_fork(True), after_in_parent=lambda: _after_fork(False)
)
