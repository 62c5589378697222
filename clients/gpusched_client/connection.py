"""One connection to a daemon: its sockets, its requests, how it resumes and how it ends."""

import os
import secrets
import socket
import weakref
from collections.abc import Callable
from itertools import count
from time import monotonic, sleep
from typing import NamedTuple, NoReturn, TypeVar

from msgspec.structs import replace

from gpusched.errors import Error, Unavailable, rebuilt
from gpusched.protocol import messages, sockets
from gpusched.protocol.codec import encode
from gpusched_client.inbox import Inbox
from gpusched_client.interrupts import HeldInterrupts
from gpusched_client.outbox import Outbox
from gpusched_client.pool import Pool
from gpusched_client.side_channel import SideChannel

Answer = TypeVar("Answer", bound=messages.Answer)
JobNews = messages.Finished | messages.Failed | messages.Progressed
Definition = messages.Compile | messages.DefinePlan | messages.CreateArray
_KNOCK_SECONDS = 0.05
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Daemon(NamedTuple):
    address: str
    knock: Callable[[], socket.socket | None]
    patience: float  # seconds to wait for it to come back
    on_end: Callable[[], None]


def new_kernel_id() -> int:
    return 1 + secrets.randbits(62)


class Connection:
    def __init__(self, daemon: Daemon, side_socket: socket.socket) -> None:
        self._daemon, self._side = daemon, SideChannel(side_socket)
        self.welcome = welcome = self._side.welcome
        self.ended: str | None = None  # why
        self.is_leaving = self._is_forked = self._has_gone = False
        self._gives_up_at: float | None = None
        self.numbers = count(1)  # for requests, jobs and arrays
        self._definitions: dict[int, Definition] = {}  # what a new daemon would have to be told
        self.pool = Pool(self._side.share, self._side.unshare, 2 * welcome.max_bytes)
        self._greeting = messages.ListDevices(next(self.numbers))
        self._requests: dict[int, messages.FromClient] = {self._greeting.request: self._greeting}
        self._answers: dict[int, messages.Answer] = {}
        sender, receiver = self._open_sockets(self._greeting)
        self.outbox = Outbox(sender, self.pool.trim)
        self.inbox = Inbox(self._handle, self._try_again, self.announce, self._needs_attention)
        self.inbox.listen_to(receiver, side_socket)
        _connections.add(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A client, and its kernels and resident arrays, cannot be pickled or deep-copied. "
            "Pass client.address to gs.connect(), or an array's .get()."
        )

    def on_job_news(self, news: JobNews | None) -> None:
        """None says that there will be no more."""
        raise NotImplementedError

    def resubmit(self) -> None:
        """To a new daemon, with the outbox locked."""
        raise NotImplementedError

    def announce(self) -> None:
        """Follows each message, and may run the user's code."""
        raise NotImplementedError

    def has_futures(self) -> bool:
        raise NotImplementedError

    def check_open(self) -> None:
        if self.ended:
            raise Unavailable(self.ended)

    def check_connected(self) -> None:
        """For what could not be sent again if the daemon had restarted unnoticed."""
        if not self.ended and self._side.has_hung_up():
            self.wait(lambda: not self._side.has_hung_up() and self._gives_up_at is None)
        self.check_open()

    def wait(self, is_done: Callable[[], object], timeout: float | None = None) -> None:
        if self._is_forked:
            self.check_open()
        self.outbox.flush()
        self.inbox.wait(is_done, timeout)

    def first_devices(self) -> messages.Devices:
        return self._await_answer(self._greeting.request, messages.Devices)

    def ask(self, request: Callable[[int], messages.FromClient], expected: type[Answer]) -> Answer:
        self.check_open()
        number = next(self.numbers)
        with self.outbox.lock:
            self._requests[number] = message = request(number)
            self.outbox.post(message)
        return self._await_answer(number, expected)

    def create_array(self, message: messages.CreateArray) -> None:
        self.check_connected()
        with self.outbox.lock:
            self._definitions[message.array] = replace(message, is_lost=True)
            self.outbox.post(message)

    def release_array(self, number: int) -> None:
        self._definitions.pop(number, None)
        self.outbox.post(messages.ReleaseArray(number))

    def release_kernel(self, number: int) -> None:
        self._definitions.pop(number, None)
        self.outbox.post(messages.ReleaseKernel(number))

    def leave(self) -> None:
        """Start closing, without waiting. Whichever thread leads then sees the connection end."""
        if not self._is_forked:
            self.is_leaving = True
            self._side.hang_up()
            self.inbox.attend_soon()

    def close(self, once: Callable[[], object]) -> None:
        if self._is_forked:
            return
        try:
            self.wait(once)
        finally:
            self.leave()
            self.wait(lambda: False)

    def _open_sockets(self, first: messages.FromClient) -> tuple[sockets.Socket, sockets.Socket]:
        """The daemon can answer on the receiver only once it has heard from it."""
        address, token = self._daemon.address, self._side.welcome.token
        receiver = sockets.connect(address, token)
        receiver.send(encode(first))
        return sockets.connect(address, token + sockets.SENDER), receiver

    def _await_answer(self, number: int, expected: type[Answer]) -> Answer:
        try:
            self.wait(lambda: number in self._answers)
        finally:
            self._requests.pop(number, None)
            answer = self._answers.pop(number, None)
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
        elif request := self._requests.pop(message.request, None):
            is_granted = not isinstance(message, messages.Refused)
            if is_granted and isinstance(request, messages.Compile | messages.DefinePlan):
                self._definitions[request.kernel] = request
            self._answers[message.request] = message
        elif isinstance(message, messages.Compiled | messages.Planned):
            if message.kernel not in self._definitions:  # its asker was interrupted
                self.release_kernel(message.kernel)
        elif isinstance(message, messages.Refused) and not message.request:
            self.ended = f"The daemon refused a message. {message.problem.message}"
            self._side.hang_up()

    def _try_again(self) -> bool:
        """The daemon has hung up. Says whether the connection goes on, or may yet."""
        self._gives_up_at = self._gives_up_at or monotonic() + self._daemon.patience
        if self.is_leaving or self.ended or monotonic() >= self._gives_up_at:
            return False
        connection = None
        try:
            with HeldInterrupts():
                if connection := self._daemon.knock():
                    self._side.resume(connection)
                    self._resume()
                    return True
        except Error as error:
            if connection:
                connection.close()
            if not isinstance(error, Unavailable):
                self.ended = f"The daemon has restarted, and refuses this client. {error}"
        sleep(_KNOCK_SECONDS)
        return True

    def _resume(self) -> None:
        with self.outbox.lock:
            definitions = list(self._definitions.copy().values())
            sender, receiver = self._open_sockets(messages.Resume(len(definitions)))
            self.outbox.start_over(sender)
            self.inbox.listen_to(receiver, self._side.socket)
            for message in (*definitions, *self._requests.copy().values()):
                self.outbox.post(message)
            self.resubmit()
            self._gives_up_at = None
        self.outbox.flush()
        if self.is_leaving:
            self._side.hang_up()

    def _needs_attention(self) -> bool:
        return (self.is_leaving or self.has_futures()) and not self._has_gone

    def _end(self, reason: str) -> None:
        with self.outbox.lock:
            self.ended = self.ended or reason
            self.outbox.close()
        self._side.close()
        self._daemon.on_end()
        self.on_job_news(None)
        self.pool.close()
        self._has_gone = True

    def _after_fork(self, is_child: bool) -> None:
        if is_child:
            self._is_forked = True
            self.ended = "This client belongs to the parent process. Connect again after a fork."
            self._side.disown()  # or the daemon would not notice the parent's end
        else:
            self.pool.retire()


def _after_fork(is_child: bool) -> None:
    for connection in list(_connections):
        connection._after_fork(is_child)


os.register_at_fork(
    after_in_child=lambda: _after_fork(True), after_in_parent=lambda: _after_fork(False)
)
