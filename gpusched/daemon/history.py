"""What has run: each user's statistics and latest spans, in bounded memory."""

import heapq
from bisect import bisect_right
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from gpusched.daemon.histogram import Histogram
from gpusched.protocol.jobs import TRANSFER, Measured
from gpusched.protocol.reports import MAX_SPANS, STAGES, KernelStats, Span
from gpusched.scheduler.state import Move, Run

_KEPT_SPANS, _KEPT_KERNELS = 20_000, 2000  # of each user
_number = attrgetter("number")


@dataclass
class _Kernel:
    times: Histogram = field(default_factory=Histogram)
    copying: float = 0.0


@dataclass
class _Own:
    spans: deque[Span] = field(default_factory=lambda: deque(maxlen=_KEPT_SPANS))
    kernels: OrderedDict[tuple[str, int], _Kernel] = field(default_factory=OrderedDict)

    def kernel(self, name: str, device: int) -> _Kernel:
        if found := self.kernels.get(key := (name, device)):
            self.kernels.move_to_end(key)
            return found
        if len(self.kernels) >= _KEPT_KERNELS:
            self.kernels.popitem(last=False)
        return self.kernels.setdefault(key, _Kernel())


class History:
    def __init__(self, timed: deque[tuple[Run | Move, Measured]], has_metrics: bool) -> None:
        self._timed, self.latest = timed, 0
        self.stages = {stage: Histogram() for stage in ("queued", *STAGES) if has_metrics}
        self._users = defaultdict[str, _Own](_Own)

    def catch_up(self) -> None:
        while self._timed:
            self._note(*self._timed.popleft())

    def _note(self, work: Run | Move, measured: Measured) -> None:
        user, device = work.context.user.name, work.context.worker.id
        own, kernel, name, jobs, computing = self._users[user], "Moving an array", "", 1, 0.0
        if isinstance(work, Run):
            jobs, name = len(work.tasks), work.tasks[0].launch.name
            kernel, computing = self._count(own, work, measured)
            if self.stages:
                self._count_stages(work, measured)
        up, start, down = measured.began
        if up or start or down:
            self.latest += 1
            stages = (
                (up, jobs * measured.upload) if up else None,
                (start, computing) if start else None,
                (down, jobs * measured.download) if down else None,
            )
            own.spans.append(
                Span(self.latest, user, kernel, name, jobs, device, measured.stream, stages)
            )

    def kernels(self, user: str | None) -> list[KernelStats]:
        found = [
            KernelStats(
                name,
                *key,
                each.times.count,
                each.times.quantile(0.5),
                each.times.quantile(0.99),
                each.times.total,
                each.copying,
            )
            for name, own in self._users.items()
            if user in (None, name)
            for key, each in own.kernels.items()
        ]
        return sorted(found, key=lambda stats: -stats.computing - stats.copying)

    def spans(self, user: str | None, after: int | None) -> list[Span]:
        """The oldest after that number, or else the latest."""
        visible = [own.spans for name, own in self._users.items() if user in (None, name)]
        if after is None:
            newest = heapq.merge(*map(reversed, visible), key=_number, reverse=True)
            return list(islice(newest, MAX_SPANS))[::-1]
        rests = (islice(each, bisect_right(each, after, key=_number), None) for each in visible)
        return list(islice(heapq.merge(*rests, key=_number), MAX_SPANS))

    def _count(self, own: _Own, run: Run, measured: Measured) -> tuple[str, float]:
        """Gives the kernels' names, and their seconds together."""
        names, position, total = {}, 0, 0.0
        for count, seconds in measured.kernels:
            task = run.tasks[position]
            names[task.kernel.name] = position = position + count
            total += count * seconds
            if task.launch.kernel != TRANSFER:
                kernel = own.kernel(task.kernel.name, run.context.worker.id)
                kernel.times.add(seconds / max(run.repeat, 1), count * run.repeat)
                kernel.copying += count * (measured.upload + measured.download)
        return ", ".join(islice(names, 3)), total

    def _count_stages(self, run: Run, measured: Measured) -> None:
        began = min(filter(None, measured.began), default=measured.ended)
        waited = [] if run.is_later_slice else [task.submitted for task in run.tasks]
        for submitted, count in Counter(waited).items():
            self.stages["queued"].add(max(began - submitted, 0.0), count)
        self.stages["upload"].add(measured.upload, len(run.tasks))
        self.stages["download"].add(measured.download, len(run.tasks))
        for count, seconds in measured.kernels:
            self.stages["kernel"].add(seconds, count)
