"""A connection's unfinished jobs: their credits, their outcomes and their futures."""

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from itertools import islice
from time import monotonic
from typing import Any

from msgspec.structs import replace

from gpusched.errors import Unavailable, rebuilt, unheld
from gpusched.protocol import jobs, messages
from gpusched.protocol.kernels import KernelInfo
from gpusched_client.announcer import Announcer
from gpusched_client.connection import Answer, Connection, JobNews
from gpusched_client.jobs import Job
from gpusched_client.link import Link
from gpusched_client.outputs import collect
from gpusched_client.results import Outcome, Result
from gpusched_client.resuming import refusals
from gpusched_client.shared import Stretch
from gpusched_client.staged import Staged
from gpusched_client.staging import Stager

_REPORT_SECONDS = 1.0  # a daemon that takes longer has probably gone


class Session(Connection):
    def __init__(self, link: Link, on_end: Callable[[], None]) -> None:
        self._unfinished: dict[int, Staged] = {}
        self._signed: set[int] = set()  # those of them whose callers have gone on with a receipt
        self._bytes = self._futures = 0
        self.announcer = Announcer(self.result_of)
        super().__init__(link, on_end)
        self._max_bytes = self.welcome.max_bytes
        self.recording = ContextVar[Any]("plan")  # the plan that takes this thread's calls
        self.stager = Stager(self.pool, self._await_turn)

    @property
    def least_jobs(self) -> int:
        """That may be under way whatever their size."""
        return 2 * len(self.devices) + 1

    def submit(
        self,
        launch: jobs.Launch,
        parameters: Any,
        uses: list[Any],
        staged: Staged,
        is_call: bool = False,
    ) -> bool:
        """Stage a job's arrays and send it. Says whether it has left the outbox."""
        self.await_bytes()
        x, y, z = launch.block
        self.stager.stage(staged, uses, is_call, x * y * z)
        if is_call and self.link.shares_memory:
            self.stager.add_receipt(staged)
        if staged.extras and staged.extras.stretches and self._is_idle():
            self.check_connected()
        if launch.kernel == jobs.TRANSFER:
            staged.memory = 0  # it goes straight to its resident array
        if not staged.streamed:
            return self.enter(launch, parameters, staged)
        with self.stager.streaming(staged):
            self.enter(launch, parameters, staged)
            self.outbox.flush()
        return True

    def await_bytes(self) -> None:
        """Before more are staged."""
        if self.ended or self._bytes > self._max_bytes:
            self._await_credit()

    def _await_credit(self) -> None:
        def has_credit() -> bool:
            jobs = len(self._unfinished)
            has_bytes = self._bytes <= self._max_bytes or jobs < self.least_jobs
            return has_bytes and jobs < self.welcome.max_jobs

        self.check_open()
        self.wait(has_credit)

    def enter(self, launch: jobs.Launch, parameters: Any, staged: Staged) -> bool:
        """Send a job that has been staged."""
        unfinished, outbox, future = self._unfinished, self.outbox, staged.job
        while True:
            with outbox.lock:
                if len(unfinished) < self.welcome.max_jobs and not self.ended:
                    staged.id = number = next(self.numbers)
                    batch, index = outbox.batch_for(launch)
                    job = jobs.Job(
                        number,
                        index,
                        parameters,
                        staged.rows,
                        staged.memory,
                        staged.resident,
                        staged.extras,
                        staged.receipt,
                    )
                    staged.launch, staged.message = launch, job
                    # Signal handlers run only at calls and loops, so Ctrl-C cannot part these.
                    unfinished[number] = staged
                    self._bytes += staged.size
                    if future is not None:
                        future.id = number
                        self._futures += 1
                    batch.append(job)
                    if future is not None:
                        self.inbox.attend_soon()
                    count = len(unfinished) - len(self._signed)
                    return outbox.flush_if_due(job, staged.submitted, count)
            self._await_credit()

    def ask(self, request: Callable[[int], messages.FromClient], expected: type[Answer]) -> Answer:
        self._await_scheduler()
        return super().ask(request, expected)

    def close(self, cancel: bool) -> None:
        if self.is_forked:
            return
        try:
            while not cancel:
                self.wait(self._is_idle)
                self.announcer.await_callbacks()  # they may submit more
                if self._is_idle():
                    break
            self._await_scheduler()
        finally:
            self.leave()
            self.wait(lambda: False)
        self.announcer.await_callbacks()

    def _is_idle(self) -> bool:
        return len(self._unfinished) == len(self._signed)

    def _await_scheduler(self) -> None:
        """Until its reports and statistics have every job that a caller has seen end."""
        if signed := self._signed.copy():
            self.wait(lambda: signed.isdisjoint(self._signed), _REPORT_SECONDS)

    def _settle_signed(self) -> None:
        """For when the daemon has gone."""
        for finished in filter(None, map(Staged.read_receipt, list(self._unfinished.values()))):
            self.on_job_news(finished)

    def resubmit(self) -> None:
        self._settle_signed()
        for number, error in refusals(self._unfinished).items():
            self._settle([number], error)
        for staged in self._unfinished.values():
            assert staged.launch
            assert staged.message
            batch, staged.message.launch = self.outbox.batch_for(staged.launch)
            batch.append(staged.message)

    def has_ended(self, number: int) -> bool:
        staged = self._unfinished.get(number)
        return staged is None or staged.job is None

    def await_future(self, job: Job, timeout: float | None) -> None:
        self.wait(job.has_ended, timeout)
        if job.has_ended():
            self.announce()
            job.await_resolution()

    def await_result(self, staged: Staged, info: KernelInfo | None = None) -> Result:
        """For a job with no future. Its outputs land in the arrays that were passed."""
        try:
            self.wait(lambda: staged.outcome or self._take_receipt(staged))
        except KeyboardInterrupt:
            self.abandon([staged.id], stops_running=True)
            raise
        result = self.result_of(staged, info, write_back=True)
        if isinstance(result, Exception):
            self.note_seen(staged.cause)
            raise unheld(result)
        if staged.pages:
            self.stager.reuse_pages(staged.pages)
        return result

    def _take_receipt(self, staged: Staged) -> bool:
        """The job keeps its credit until the scheduler reports it too."""
        if not (finished := staged.read_receipt()):
            return False
        with self.outbox.lock:
            if staged.outcome is None:
                staged.outcome = Outcome(finished, finished.measured.kernels[0][1], monotonic())
                self._signed.add(staged.id)
        return True

    def note_seen(self, cause: int) -> None:
        if cause:
            self.outbox.post(messages.FailureSeen(cause))

    def cancel(self, job: Job) -> None:
        """A job that writes in place is waited for, since its outcome says what the arrays hold."""
        if not (staged := self._unfinished.get(job.id)):
            return
        staged.is_cancelled = True
        with contextlib.suppress(Unavailable):
            self.ask(lambda request: messages.Cancel(request, [job.id]), messages.Acknowledged)
        if not staged.writes_in_place:
            self._disown(job.id)

    def _disown(self, number: int) -> None:
        """Its future ends now. Its memory is held until the daemon has stopped it."""
        with self.outbox.lock:
            if (staged := self._unfinished.get(number)) and staged.job is not None:
                self.announcer.ended.append(Staged([], outcome=CancelledError(), job=staged.job))
                staged.job = None
                self._futures -= 1

    def abandon(self, numbers: list[int], stops_running: bool) -> None:
        """Cancel without waiting for the answer. A finaliser may call this."""
        for staged in filter(None, map(self._unfinished.get, numbers)):
            staged.is_cancelled = True
        if numbers:
            self.outbox.post(messages.Cancel(next(self.numbers), numbers, stops_running))

    def result_of(
        self, staged: Staged, info: KernelInfo | None, write_back: bool
    ) -> Result | Exception:
        outcome = staged.outcome
        if type(outcome) is Outcome:
            arrays = collect(staged, self.pool, write_back)
            return Result(arrays, info, outcome, staged.submitted, staged.rows)
        return outcome if isinstance(outcome, Exception) else Unavailable(self.ended)

    def _await_turn(self, stretch: Stretch, access: int) -> None:
        staged = Staged([stretch.owner])
        staged.more().stretches.append((stretch.owner.number, stretch.start, stretch.end, access))
        self.submit(jobs.Launch(jobs.TRANSFER), b"", [], staged)
        self.await_result(staged)

    def on_job_news(self, news: JobNews | None) -> None:
        if isinstance(news, messages.Finished):
            numbers, now = iter(news.jobs), monotonic()
            if not self.link.shares_memory:  # nor, then, a clock
                news.measured = replace(news.measured, ended=now)
            for timed_together, seconds in news.measured.kernels:
                self._settle(islice(numbers, timed_together), Outcome(news, seconds, now))
        elif isinstance(news, messages.Failed):
            for number in news.jobs:
                if staged := self._unfinished.get(number):
                    staged.cause = news.cause
                self._settle([number], rebuilt(news.problem.kind, news.problem.message))
        elif news:
            if job := self._unfinished[news.job].job:
                job.repeats = news.repeats
        else:
            self._settle_signed()
            for number in list(self._unfinished):
                self._settle(
                    [number], CancelledError() if self.is_leaving else Unavailable(self.ended)
                )
            self.stager.drop_pages()

    def _settle(self, numbers: Iterable[int], outcome: Outcome | Exception) -> None:
        with self.outbox.lock:
            for number in numbers:
                if staged := self._unfinished.pop(number, None):
                    staged.outcome = outcome
                    self._bytes -= staged.size
                    if staged.receipt:
                        self._signed.discard(number)
                    if staged.job is not None:
                        self._futures -= 1
                        self.announcer.ended.append(staged)

    def announce(self) -> None:
        self.announcer.announce()

    def has_futures(self) -> bool:
        return bool(self._futures or self.announcer.ended)
