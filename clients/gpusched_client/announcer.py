"""Resolves the futures of jobs that have ended. Their callbacks run here, and may wait."""

import contextlib
from collections import deque
from collections.abc import Callable
from threading import get_ident

from gpusched.protocol.kernels import KernelInfo
from gpusched_client.interrupts import HeldInterrupts
from gpusched_client.jobs import Job
from gpusched_client.results import Result
from gpusched_client.staged import Staged


class Announcer:
    def __init__(
        self, result_of: Callable[[Staged, KernelInfo | None, bool], Result | Exception]
    ) -> None:
        self.ended: deque[Staged] = deque()  # whose futures have yet to hear of it
        self._result_of, self._threads = result_of, set[int]()

    def announce_all(self) -> None:
        """A callback that waits starts no further ones, or they would nest without limit."""
        if not self.ended or (me := get_ident()) in self._threads:
            return
        with HeldInterrupts(), contextlib.suppress(IndexError):
            try:
                self._threads.add(me)
                while True:
                    self._resolve(self.ended.popleft())
            finally:
                self._threads.discard(me)

    def announce(self, job: Job) -> None:
        """Out of its turn, if a callback waits for it."""
        self.announce_all()
        while get_ident() in self._threads and (
            found := [staged for staged in self.ended.copy() if staged.job is job]
        ):
            try:
                self.ended.remove(found[0])
            except (ValueError, IndexError):  # another thread is taking them
                continue
            self._resolve(found[0])

    def _resolve(self, staged: Staged) -> None:
        job, staged.job = staged.job, None
        if staged.cause:
            job.cause = staged.cause
        try:
            result = self._result_of(staged, job.info, False)
        except MemoryError as error:
            result = error
        job.fail(result) if isinstance(result, Exception) else job.set_result(result)
