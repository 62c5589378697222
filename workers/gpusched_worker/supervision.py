"""One context, as its worker sees it: is it alive, has a kernel run too long, why did it end."""

import contextlib
import os
import re
import select
import shutil
import signal
from time import monotonic

from gpusched.linux import memfd_create, pidfd_open
from gpusched.processes import describe_exit, spawn
from gpusched.protocol.messages import Cause, ContextExited, StartContext
from gpusched_worker import progress

_REASON_BYTES, _REPORT_BYTES = 2000, 20_000
_START_SECONDS, _DEATH_SECONDS = 60, 20
# How a kernel on the CPU device takes its process down.
_FAULT_SIGNALS = {
    -signal.SIGSEGV: "it used an illegal or misaligned address, or overflowed its stack.",
    -signal.SIGBUS: "it used an illegal address.",
    -signal.SIGFPE: "it divided an integer by zero.",
    -signal.SIGILL: "it used an illegal address, or trapped.",
    -signal.SIGTRAP: "it trapped.",
    -signal.SIGABRT: "it aborted.",
}
_SANITIZER_OPTIONS = ("--tool=memcheck", "--show-backtrace=device", "--report-api-errors=no")


def find_sanitizer() -> str | None:
    homes = filter(None, (os.environ.get("CUDA_HOME"), "/usr/local/cuda"))
    folders = [os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


class ContextProcess:
    def __init__(self, start: StartContext, address: str, device: str, timed: int) -> None:
        self.token, self.is_reported = start.token, False
        self._stderr = memfd_create("stderr")  # a failed assert's text arrives here
        self._board = progress.create_board()
        # A ruined context says so here, since ending a CUDA process takes a tenth of a second.
        self.ruined = os.eventfd(0)
        self._is_debugged = start.debug
        sanitizer = find_sanitizer() if start.debug and device != "cpu" else None
        under = (sanitizer, *_SANITIZER_OPTIONS) if sanitizer else ()
        self.is_wrapped = bool(under)
        orders = {"address": address, "device": device, "token": start.token.decode()}
        shared = {"board": self._board, "ruined": self.ruined, "timed": timed}
        self.process = spawn(
            "gpusched_worker.context",
            orders | shared | {"is_wrapped": self.is_wrapped},
            stderr=self._stderr,
            inherit=(*shared.values(),),
            under=under,
        )
        self.exited = pidfd_open(self.process.pid)
        self.stops: dict[int, float] = {}  # how long each cancelled run may still take
        self._began: dict[tuple[int, int], float] = {}  # each running kernel, by run and progress
        self._pulse = self._missed = 0
        self._killed: tuple[Cause, str, tuple[int, int] | None] | None = None

    def kill(self, cause: Cause, reason: str, overdue: tuple[int, int] | None = None) -> None:
        if not self._killed:
            self._killed, self._missed = (cause, reason, overdue), 0
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def enforce_limits(self) -> bool:
        """Whether any run still has one."""
        rows, now, began = progress.read_rows(self._board), monotonic(), {}
        for row in rows:
            if not row.jobs:
                self.stops.pop(row.run, None)
            elif row.is_running:
                kernel = row.run, row.progress
                began[kernel] = self._began.get(kernel, now)
                if row.timeout and now - began[kernel] > row.timeout:
                    self.kill(Cause.STOPPED, "a kernel beside it passed its timeout.", kernel)
                elif now - began[kernel] > self.stops.get(row.run, float("inf")):
                    self.kill(Cause.STOPPED, "a running kernel was cancelled.")
        self._began, oldest = began, min((row.run for row in rows), default=0)
        self.stops = {run: seconds for run, seconds in self.stops.items() if run >= oldest}
        return bool(self.stops) or any(row.jobs and row.timeout for row in rows)

    def take_pulse(self, frozen_seconds: int) -> ContextExited | None:
        """Once a second. It counts calls, so that a pause of the whole machine harms nobody."""
        pulse = progress.read_pulse(self._board)
        self._pulse, self._missed = pulse, (self._missed + 1) * (pulse == self._pulse)
        if self._killed and self._missed > _DEATH_SECONDS:
            return self._report(Cause.CARD, "a context is stuck in its driver.", None)
        if self._missed > (frozen_seconds if pulse else _START_SECONDS):
            self.kill(Cause.UNKNOWN, "the context froze.")
        return None

    def last_words(self) -> ContextExited:
        if select.select([self.ruined], [], [], 0)[0]:
            cause = list(Cause)[os.eventfd_read(self.ruined) - 1]
            return self._report(cause, self._explanation([]), None)
        if self._killed:
            return self._report(*self._killed)
        if (status := self.process.wait()) in _FAULT_SIGNALS:
            return self._report(Cause.KERNEL, self._explanation([_FAULT_SIGNALS[status]]), None)
        how = f"the context {describe_exit(status)}."
        return self._report(Cause.UNKNOWN, self._explanation([how]), None)

    def close(self) -> None:
        self.kill(Cause.UNKNOWN, "")
        self.process.wait()
        for descriptor in (self._stderr, self._board, self.ruined, self.exited):
            os.close(descriptor)

    def _report(self, cause: Cause, reason: str, overdue: tuple[int, int] | None) -> ContextExited:
        self.is_reported = True
        runs = {row.run: row.progress for row in progress.read_rows(self._board)}
        overruns = progress.read_overruns(self._board)
        return ContextExited(self.token, cause, reason, runs, overdue, overruns)

    def _explanation(self, last: list[str]) -> str:
        head = os.pread(self._stderr, _REPORT_BYTES, 0).decode(errors="replace")
        if found := re.search(r"^=+ (\w.*\n=+ +at .*(?:\n=+ +\S.*){0,4})", head, re.MULTILINE):
            return re.sub(r"(?m)^=+ ", "", found[1])
        start = max(0, os.fstat(self._stderr).st_size - _REASON_BYTES)
        lines = os.pread(self._stderr, _REASON_BYTES, start).decode(errors="replace").splitlines()
        lines = [line for line in lines if not line.startswith("=====")] + last
        advice = ["The line is known only on a card, with compute-sanitizer installed."]
        return "\n".join(
            [*reversed(lines[-2:]), *advice * (self._is_debugged and not self.is_wrapped)]
        )
