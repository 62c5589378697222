"""One connection to a daemon: its sockets, its requests, how it resumes and how it ends."""

import secrets
import weakref
from collections.abc import Callable
from itertools import count
from time import monotonic, sleep
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from gpusched.errors import Error, Unavailable, rebuilt
from gpusched.processes import after_fork
from gpusched.protocol import messages, sockets
from gpusched.protocol.codec import encode
from gpusched.protocol.detached import MAX_REQUESTS
from gpusched.protocol.devices import DeviceStatus
from gpusched_client.inbox import Inbox
from gpusched_client.interrupts import HeldInterrupts
from gpusched_client.link import Link
from gpusched_client.outbox import Outbox
from gpusched_client.pool import Pool

Answer = TypeVar("Answer", bound=messages.Answer)
JobNews = messages.Finished | messages.Failed | messages.Progressed
Definition = messages.Compile | messages.DefinePlan | messages.CreateArray
_KNOCK_SECONDS, _LOOK_SECONDS = 0.05, 0.002
_OPEN_REQUESTS = MAX_REQUESTS * 3 // 4  # the daemon also counts those that Ctrl-C has left
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def new_kernel_id() -> int:
    return 1 + secrets.randbits(62)


class Connection:
    def __init__(self, link: Link, on_end: Callable[[], None]) -> None:
        self.link, self._on_end = link, on_end
        self.welcome = welcome = link.welcome
        self.ended: str | None = None  # why
        self.is_leaving = self.is_forked = self._has_gone = False
        self._gives_up_at: float | None = None
        self.numbers = count(1)  # for requests, jobs and arrays
        self._definitions: dict[int, Definition] = {}  # what a new daemon would have to be told
        self.pool = Pool(link, 2 * welcome.max_bytes)
        self._greeting = messages.ListDevices(next(self.numbers))
        self._requests: dict[int, messages.FromClient] = {self._greeting.request: self._greeting}
        self._answers: dict[int, messages.Answer] = {}
        self.devices: list[DeviceStatus] = []  # as last heard of
        sender, receiver = self._open_sockets(self._greeting)
        self.outbox = Outbox(sender, self.pool.trim)
        self.inbox = Inbox(self._handle, self._try_again, self.announce, self._needs_attention)
        self.inbox.listen_to(receiver, link)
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
        """Follows each message."""
        raise NotImplementedError

    def has_futures(self) -> bool:
        raise NotImplementedError

    @property
    def open_requests(self) -> int:
        return len(self._requests)

    def check_open(self) -> None:
        if self.ended:
            raise Unavailable(self.ended)

    def check_connected(self) -> None:
        """For what could not be sent again if the daemon had restarted unnoticed."""
        if not self.ended and self.link.has_hung_up():
            self.wait(lambda: not self.link.has_hung_up() and self._gives_up_at is None)
        self.check_open()

    def wait(self, is_done: Callable[[], object], timeout: float | None = None) -> None:
        if self.is_forked:
            self.check_open()
        self.outbox.flush()
        self.inbox.wait(is_done, timeout)

    def look(self) -> None:
        """Handle what has come, for a moment at most. It sends nothing."""
        if not self.is_forked:
            deadline = monotonic() + _LOOK_SECONDS
            self.inbox.wait(lambda: monotonic() > deadline, 0)

    def await_devices(self) -> None:
        self._await_answer(self._greeting.request, messages.Devices)
        del self._answers[self._greeting.request]

    def ask(self, request: Callable[[int], messages.FromClient], expected: type[Answer]) -> Answer:
        number = next(self.numbers)
        try:
            self._post_request(number, request(number))
            return self._await_answer(number, expected)
        finally:
            self._requests.pop(number, None)
            self._answers.pop(number, None)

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
        if not self.is_forked:
            self.is_leaving = True
            self.link.hang_up()
            self.inbox.attend_soon()

    def _open_sockets(self, first: messages.FromClient) -> tuple[sockets.Socket, sockets.Socket]:
        """The daemon can answer on the receiver only once it has heard from it."""
        sender, receiver = self.link.open_sockets()
        sockets.send_or_drop(receiver, encode(first))
        return sender, receiver

    def _post_request(self, number: int, message: messages.FromClient) -> None:
        while True:
            self.check_open()
            with self.outbox.lock:
                if self.open_requests < _OPEN_REQUESTS:
                    self._requests[number] = message
                    return self.outbox.post(message)
            self.wait(lambda: self.open_requests < _OPEN_REQUESTS)

    def _await_answer(self, number: int, expected: type[Answer]) -> Answer:
        self.wait(lambda: number in self._answers)
        answer = self._answers.get(number)
        if isinstance(answer, messages.Refused):
            raise rebuilt(answer.problem.kind, answer.problem.message)
        if not isinstance(answer, expected):
            raise Unavailable(self.ended)
        return answer

    def _handle(self, message: messages.ToClient | None) -> None:
        if isinstance(message, JobNews):
            return self.on_job_news(message)
        if isinstance(message, messages.Credit):
            self.welcome = replace(self.welcome, max_jobs=message.max_jobs)
            return None
        if isinstance(message, messages.Devices):
            self.devices = message.devices
        if message is None:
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
            self.link.hang_up()
        return None

    def _try_again(self) -> bool:
        """The daemon has hung up. Says whether the connection goes on, or may yet."""
        patience, is_first = self.link.patience, self._gives_up_at is None
        self._gives_up_at = self._gives_up_at or monotonic() + patience - self.link.silence()
        is_over = monotonic() >= self._gives_up_at and not (is_first and patience)
        if self.is_leaving or self.ended or is_over:
            return False
        try:
            with HeldInterrupts():
                self.link.resume()
                self._resume()
        except Unavailable:
            self.inbox.listen_to(None, self.link)
            sleep(_KNOCK_SECONDS)
        except Error as error:
            self.ended = f"The daemon no longer takes this client. {error}"
            return False
        return True

    def _resume(self) -> None:
        with self.outbox.lock:
            definitions = list(self._definitions.copy().values())
            sender, receiver = self._open_sockets(messages.Resume(len(definitions)))
            self.outbox.start_over(sender)
            self.inbox.listen_to(receiver, self.link)
            self.welcome = self.link.welcome
            for message in (*definitions, *self._requests.copy().values()):
                self.outbox.post(message)
            self.resubmit()
            self._gives_up_at = None
        self.outbox.flush()
        if self.is_leaving:
            self.link.hang_up()

    def _needs_attention(self) -> bool:
        return (self.is_leaving or self.has_futures()) and not self._has_gone

    def _end(self, reason: str) -> None:
        with self.outbox.lock:
            self.ended = self.ended or reason
            self.outbox.close()
        self.link.close()
        self._on_end()
        self.on_job_news(None)
        self.pool.close()
        self._has_gone = True

    def _after_fork(self, is_child: bool) -> None:
        if is_child:
            self.is_forked = True
            self.ended = "This client belongs to the parent process. Connect again after a fork."
            self.link.disown()  # or the daemon would not notice the parent's end
        else:
            self.pool.retire()


def _after_fork(is_child: bool) -> None:
    for connection in list(_connections):
        connection._after_fork(is_child)


after_fork(after_in_child=lambda: _after_fork(True), after_in_parent=lambda: _after_fork(False))
