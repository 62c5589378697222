"""One connection to a daemon: the jobs and requests that it has open, and its credits."""

import contextlib
import os
import socket
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from itertools import count, islice
from time import monotonic
from typing import Any, TypeVar

from gpusched.errors import Unavailable, rebuilt
from gpusched.protocol import jobs, messages, side, sockets
from gpusched.protocol.codec import encode
from gpusched_client.inbox import Inbox
from gpusched_client.interrupts import HeldInterrupts
from gpusched_client.jobs import Job
from gpusched_client.outbox import Outbox
from gpusched_client.outputs import collect
from gpusched_client.pool import Pool
from gpusched_client.results import Outcome, Result
from gpusched_client.shared import Stretch
from gpusched_client.staged import Staged
from gpusched_client.staging import Stager

Answer = TypeVar("Answer", bound=messages.Answer)
_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


class Session:
    def __init__(
        self, address: str, side_socket: socket.socket, on_end: Callable[[], None]
    ) -> None:
        welcome, _ = side.ask(side_socket, messages.Hello(messages.VERSION))
        assert isinstance(welcome, messages.Welcome)
        side_socket.settimeout(None)
        self._side_socket, self._on_end = side_socket, on_end
        self._max_jobs, self._max_bytes = welcome.max_jobs, welcome.max_bytes
        self.least_jobs = 2  # that may be under way whatever their size
        self.ended: str | None = None  # why
        self._is_leaving = self._is_forked = self._has_gone = False
        self._ids = count(1)
        self.recording = ContextVar[Any]("plan")  # the plan that takes this thread's calls
        self._unfinished: dict[int, Staged] = {}
        self._bytes = self._futures = 0
        self._resolved: deque[Staged] = deque()  # whose futures have yet to hear of it
        self._answers: dict[int, messages.Answer | None] = {}
        pool = Pool(self._share, self._unshare, 2 * welcome.max_bytes)
        self.stager = Stager(pool, self._await_turn)
        receiver = sockets.connect(address, welcome.token)
        self.outbox = Outbox(sockets.connect(address, welcome.token + sockets.SENDER), pool.trim)
        # The daemon can answer on this socket only once it has heard from it.
        self._greeting = next(self._ids)
        self._answers[self._greeting] = None
        receiver.send(encode(messages.ListDevices(self._greeting)))
        self._inbox = Inbox(
            receiver, side_socket, self._handle, self._announce, self._needs_attention
        )
        _sessions.add(self)

    def first_devices(self) -> messages.Devices:
        return self._await_answer(self._greeting, messages.Devices)

    def check_open(self) -> None:
        if self.ended:
            raise Unavailable(self.ended)

    def ask(self, request: Callable[[int], messages.FromClient], expected: type[Answer]) -> Answer:
        self.check_open()
        number = next(self._ids)
        self._answers[number] = None
        self.outbox.post(request(number))
        return self._await_answer(number, expected)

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

    def wait(self, is_done: Callable[[], object], timeout: float | None = None) -> None:
        if self._is_forked:
            self.check_open()
        self.outbox.flush()
        self._inbox.wait(is_done, timeout)

    def submit(
        self,
        launch: jobs.Launch,
        parameters: Any,
        uses: list[Any],
        staged: Staged,
        is_call: bool = False,
    ) -> bool:
        """Stage a job's arrays and send it. Says whether it has left the outbox."""
        if self.ended or self._bytes > self._max_bytes:
            self._await_credit()
        self.stager.stage(staged, uses, is_call)
        if launch.kernel == jobs.TRANSFER:
            staged.memory = 0  # it goes straight to its resident array
        if not staged.streamed:
            return self._enter(launch, parameters, staged)
        with self.stager.streaming(staged):
            self._enter(launch, parameters, staged)
            self.outbox.flush()
        return True

    def _await_credit(self) -> None:
        def has_credit() -> bool:
            jobs = len(self._unfinished)
            has_bytes = self._bytes <= self._max_bytes or jobs < self.least_jobs
            return has_bytes and jobs < self._max_jobs

        self.check_open()
        self.wait(has_credit)

    def _enter(self, launch: jobs.Launch, parameters: Any, staged: Staged) -> bool:
        unfinished, outbox, future = self._unfinished, self.outbox, staged.job
        while True:
            with outbox.lock:
                if len(unfinished) < self._max_jobs and not self.ended:
                    staged.id = number = next(self._ids)
                    batch, index = outbox.batch_for(launch)
                    rows, memory, resident = staged.rows, staged.memory, staged.resident
                    job = jobs.Job(number, index, parameters, rows, memory, resident, staged.extras)
                    # Signal handlers run only at calls and loops, so Ctrl-C cannot part these.
                    unfinished[number] = staged
                    self._bytes += staged.size
                    if future is not None:
                        future.id = number
                        self._futures += 1
                    batch.append(job)
                    if future is not None:
                        self._inbox.attend_soon()
                    return outbox.flush_if_due(job, staged.submitted, len(unfinished) == 1)
            self._await_credit()

    def new_number(self) -> int:
        return next(self._ids)

    def release_array(self, number: int) -> None:
        self.outbox.post(messages.ReleaseArray(number))

    def has_ended(self, number: int) -> bool:
        return number not in self._unfinished

    def await_future(self, job: Job, timeout: float | None) -> None:
        self.wait(job.has_ended, timeout)
        if job.has_ended():
            self._announce()
            job.await_resolution()

    def await_result(self, staged: Staged, names: list[str]) -> Result:
        """For a job with no future. Its outputs land in the arrays that were passed."""
        try:
            self.wait(lambda: staged.outcome)
        except KeyboardInterrupt:
            self.abandon([staged.id])
            raise
        result = self.result_of(staged, names, write_back=True)
        if isinstance(result, Exception):
            self.note_seen(staged.cause)
            raise result
        return result

    def note_seen(self, cause: int) -> None:
        if cause:
            self.outbox.post(messages.FailureSeen(cause))

    def cancel(self, numbers: list[int]) -> None:
        with contextlib.suppress(Unavailable):
            self.ask(lambda request: messages.Cancel(request, numbers), messages.Acknowledged)

    def abandon(self, numbers: list[int]) -> None:
        """Cancel without waiting for the answer. A finaliser may call this."""
        if numbers:
            self.outbox.post(messages.Cancel(next(self._ids), numbers))

    def result_of(self, staged: Staged, names: list[str], write_back: bool) -> Result | Exception:
        outcome = staged.outcome
        if type(outcome) is Outcome:
            arrays = collect(staged, self.stager.pool, write_back)
            return Result(arrays, names, outcome, staged.submitted)
        return outcome if isinstance(outcome, Exception) else Unavailable(self.ended)

    def _await_turn(self, stretch: Stretch, access: int) -> None:
        staged = Staged([stretch.owner])
        staged.more().stretches.append((stretch.owner.number, stretch.start, stretch.end, access))
        self.submit(jobs.Launch(jobs.TRANSFER), b"", [], staged)
        self.await_result(staged, [])

    def _handle(self, message: messages.ToClient | None) -> None:
        if isinstance(message, messages.Finished):
            numbers, now = iter(message.jobs), monotonic()
            for timed_together, seconds in message.measured.kernels:
                self._settle(islice(numbers, timed_together), Outcome(message, seconds, now))
        elif isinstance(message, messages.Failed):
            for number in message.jobs:
                if staged := self._unfinished.get(number):
                    staged.cause = message.cause
                self._settle([number], rebuilt(message.problem.kind, message.problem.message))
        elif isinstance(message, messages.Progressed):
            self._unfinished[message.job].job.repeats = message.repeats
        elif message is None:
            self._end("The client is closed." if self._is_leaving else "The daemon has stopped.")
        elif message.request in self._answers:
            self._answers[message.request] = message
        elif isinstance(message, messages.Compiled | messages.Planned):  # its asker was interrupted
            self.outbox.post(messages.ReleaseKernel(message.kernel))
        elif isinstance(message, messages.Refused) and not message.request:
            self.ended = f"The daemon refused a message. {message.problem.message}"
            self._hang_up()

    def _settle(self, numbers: Any, outcome: Outcome | Exception) -> None:
        with self.outbox.lock:
            for number in numbers:
                if staged := self._unfinished.pop(number, None):
                    staged.outcome = outcome
                    self._bytes -= staged.size
                    if staged.job is not None:
                        self._futures -= 1
                        self._resolved.append(staged)

    def _announce(self) -> None:
        """Resolve futures. Their callbacks run here, and may wait for other jobs."""
        if not self._resolved:
            return
        with HeldInterrupts(), contextlib.suppress(IndexError):
            while True:
                staged = self._resolved.popleft()
                job, staged.job = staged.job, None
                if staged.cause:
                    job.cause = staged.cause
                try:
                    result = self.result_of(staged, job.names, write_back=False)
                except MemoryError as error:
                    result = error
                job.fail(result) if isinstance(result, Exception) else job.set_result(result)

    def _needs_attention(self) -> bool:
        return bool(self._futures or self._resolved or self._is_leaving) and not self._has_gone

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

    def leave(self) -> None:
        """Start closing, without waiting. Whichever thread leads then sees the connection end."""
        if not self._is_forked:
            self._is_leaving = True
            self._hang_up()
            self._inbox.attend_soon()

    def close(self, wait_for_jobs: bool) -> None:
        if self._is_forked:
            return
        try:
            if wait_for_jobs:
                self.wait(lambda: not self._unfinished)
        finally:
            self.leave()
            self.wait(lambda: False)

    def _end(self, reason: str) -> None:
        with self.outbox.lock:
            self.ended = self.ended or reason
            self.outbox.close()
        for number in list(self._unfinished):
            self._settle(
                [number], CancelledError() if self._is_leaving else Unavailable(self.ended)
            )
        self._side_socket.close()
        self.stager.close()
        self._on_end()
        self._has_gone = True

    def _after_fork(self, is_child: bool) -> None:
        if is_child:
            self._is_forked = True
            self.ended = "This client belongs to the parent process. Connect again after a fork."
            self._side_socket.close()  # or the daemon would not notice the parent's end
        else:
            self.stager.pool.retire()


def _after_fork(is_child: bool) -> None:
    for session in list(_sessions):
        session._after_fork(is_child)


os.register_at_fork(
    after_in_child=lambda: _after_fork(True), after_in_parent=lambda: _after_fork(False)
)
