"""What every kind of run has: a lane, a turn, and ways to wait that hold up no other run."""

import ctypes
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeVar

from gpusched.errors import Crowded, Unavailable
from gpusched.protocol.jobs import ABANDONED, ALL_LAUNCHED, Home, Measured
from gpusched.protocol.messages import Problem
from gpusched_worker.clock import Clock
from gpusched_worker.device import Device, Event
from gpusched_worker.kernels import Kernels
from gpusched_worker.lanes import Lane
from gpusched_worker.layout import Pointer
from gpusched_worker.mappings import Mappings
from gpusched_worker.prints import Prints
from gpusched_worker.progress import Board
from gpusched_worker.reruns import Reruns
from gpusched_worker.routes import Route

T = TypeVar("T")
Steps = Generator[None, None, T]  # it yields wherever it would have to wait
LARGE_COPY_BYTES = 1 << 20
_MAX_ROUTES = 256
PATIENCE_SECONDS = 0.5  # for a crowded card, before the scheduler may try another


class Bounced(Exception):
    """A run that this one comes after has failed."""


@dataclass
class Kept:
    """The fixed arrays of a `map`, on the device."""

    base: int = 0
    pointers: list[Pointer] | None = None  # None until they have arrived


@dataclass
class Resources:
    """What the runs of one context share."""

    device: Device
    mappings: Mappings
    board: Board
    kernels: Kernels = field(init=False)
    clock: Clock = field(init=False)
    reruns: Reruns = field(init=False)
    prints: Prints = field(default_factory=Prints)
    kept: dict[int, Kept] = field(default_factory=dict)
    # For each run under way: the end of its work on resident arrays, once that is on its stream.
    computed: dict[int, Event | None] = field(default_factory=dict)
    failed: deque[int] = field(default_factory=lambda: deque(maxlen=1024))
    routes: dict[Hashable, Route] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.kernels, self.clock = Kernels(self.device), Clock(self.device)
        self.reruns = Reruns(self.device)

    def remember(self, key: Hashable, route: Route) -> None:
        if len(self.routes) >= _MAX_ROUTES:
            self.routes.clear()
        self.routes[key] = route


class Work:
    def __init__(
        self, shared: Resources, lane: Lane, run: int, jobs: int = 1, timeout: float = 0.0
    ) -> None:
        self.shared, self.device, self.mappings = shared, shared.device, shared.mappings
        self.lane, self.stream, self.id = lane, lane.stream, run
        self.has_effects = False
        self._word = shared.board.open(run, jobs, timeout)
        self.overruns: dict[int, Problem] = {}  # by the job's index
        self._is_printing = False

    def perform(self) -> Steps[Measured]:
        raise NotImplementedError

    def abort(self) -> Steps[None]:
        """The client reuses a failed job's memory, so its copies must be over first."""
        yield from self.until(self.lane.mark())
        self.printed()

    def release(self) -> None:
        self.shared.board.close(self.id)
        self.lane.clear()

    def note_progress(self, progress: int) -> None:
        self.device.write_word(self._word, progress, self.stream)

    def note_all_launched(self, has_waited: bool) -> None:
        if has_waited:  # or a cancel would take it for running
            self.note_progress(ALL_LAUNCHED)
        else:
            self.shared.board.note(self.id, ALL_LAUNCHED)

    def until(self, event: Event) -> Steps[None]:
        while not self.device.reached(event):
            yield

    def measured(
        self,
        ended: Event,
        leads: tuple[float | None, float | None, float | None],
        upload: float,
        download: float,
        kernels: list[tuple[int, float]],
    ) -> Measured:
        """`ended` has just been reached. Each of STAGES that it had began its lead before that."""
        end = self.shared.clock.notice(ended, self.lane.events)
        first, second, third = leads
        began = (
            0.0 if first is None else end - first,
            0.0 if second is None else end - second,
            0.0 if third is None else end - third,
        )
        return Measured(end, upload, download, kernels, self.printed(), began, self.lane.number)

    def follow(self, runs: list[int]) -> Steps[None]:
        computed = self.shared.computed
        for run in runs:
            while run in computed and computed[run] is None:
                yield
            if run in computed:
                self.device.wait(computed[run], self.stream)
            elif run in self.shared.failed:
                raise Bounced

    def with_memory(self, allocate: Callable[[], T]) -> Steps[T]:
        deadline = retry = 0.0
        while True:
            try:
                return allocate()
            except Crowded:
                deadline = deadline or monotonic() + PATIENCE_SECONDS
                if retry > deadline:
                    raise
            self.device.trim()
            retry = monotonic() + 0.02
            while monotonic() < retry:
                yield

    def addresses(self, homes: Iterable[Home]) -> Steps[list[int]]:
        return (yield from self.with_memory(lambda: [*map(self.mappings.address_of_home, homes)]))

    def upload_as_staged(
        self, target: int, source: int, size: int, counter: int, before: int
    ) -> Steps[None]:
        """The client is still copying, and counts at the place `counter`, from `before` earlier."""
        staged, sent = ctypes.c_int64.from_address(self.mappings.address(counter, 8)), 0
        while sent < size:
            if (count := staged.value) == ABANDONED:
                raise Unavailable("The client was interrupted while it sent the job's arrays.")
            if (ready := min(count - before, size)) > sent:
                self.device.copy(target + sent, source + sent, ready - sent, self.stream)
                sent = ready
            yield

    def take_printer(self) -> Steps[None]:
        while self.shared.prints.in_use:
            yield
        self.shared.prints.in_use = self._is_printing = True

    def printed(self) -> str:
        if not self._is_printing:
            return ""
        self.device.flush_prints(self.stream)
        self.shared.prints.in_use = self._is_printing = False
        return self.shared.prints.take()
