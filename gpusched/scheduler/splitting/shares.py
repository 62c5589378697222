"""Deals a grid's slices out in shards.

Each worker has a share, and takes shards from its front. They shrink as the end nears. A worker
whose share is used up takes the back of the share that would end last.
"""

from dataclasses import dataclass, field
from math import isnan

from gpusched.ranges import Range

_FIRST_SHARD = 1 / 64  # of a share, on a worker of unknown speed
_SHARDS_TO_THE_END = 3
_LEAST_SECONDS, _LEAST_OF_THE_JOB = 0.001, 1 / 50
_LATE_SECONDS = 0.002  # before a silence says anything about a worker's speed


@dataclass(eq=False)
class Share:
    worker: int
    start: int
    end: int
    expected: float | None  # seconds a slice
    least: int  # slices a shard: fewer would leave part of the card idle
    most: int
    done: int = 0
    spent: float = 0.0
    under_way: dict[int, Range] = field(default_factory=dict)  # by the job's id, oldest first
    since: float = 0.0  # when the oldest began

    @property
    def seconds(self) -> float | None:
        return max(self.spent / self.done, 1e-12) if self.done else self.expected


def in_proportion(slices: int, rates: list[float]) -> list[int]:
    """The borders between shares that end as evenly as whole slices allow."""
    sizes = [int(slices * rate / sum(rates)) for rate in rates]
    for _ in range(slices - sum(sizes)):
        sizes[min(range(len(rates)), key=lambda i: (sizes[i] + 1) / rates[i])] += 1
    return [sum(sizes[:index]) for index in range(len(rates) + 1)]


class Dealer:
    def __init__(self, shares: list[Share], depth: int, is_fixed: bool) -> None:
        """With `is_fixed`, each worker keeps to its share and takes its largest shards."""
        self.shares, self._depth, self._is_fixed = shares, depth, is_fixed
        self._slices = sum(share.end - share.start for share in shares)

    @property
    def is_done(self) -> bool:
        return not any(share.under_way or share.start < share.end for share in self.shares)

    def by_speed(self) -> list[Share]:
        return self.shares if self._is_fixed else sorted(self.shares, key=lambda s: s.seconds or 0)

    def deal(self, share: Share, now: float) -> Range | None:
        """The worker's next shard, if it should get one now."""
        is_untried = share.seconds is None and not self._is_fixed
        if len(share.under_way) >= (1 if is_untried else self._depth):
            return None
        size = share.most if self._is_fixed else min(self._size(share, now), share.most)
        first, share.start = share.start, min(share.start + size, share.end)
        if first == share.start:
            return None
        share.since = share.since if share.under_way else now
        return first, share.start

    def size_of(self, job: int) -> int:
        shards = (share.under_way[job] for share in self.shares if job in share.under_way)
        return sum(end - first for first, end in shards)

    def finish(self, job: int, seconds: float, now: float) -> Range | None:
        """Its time is NaN if that went with its context."""
        for share in self.shares:
            if shard := share.under_way.pop(job, None):
                size, share.since = shard[1] - shard[0], now
                share.spent += size * (share.seconds or 0.0) if isnan(seconds) else seconds
                share.done += size
                return shard
        return None

    def _size(self, share: Share, now: float) -> int:
        if share.seconds is None:
            return max(share.least, int((share.end - share.start) * _FIRST_SHARD))
        paces = {each: self._pace(each, now, share.seconds) for each in self.shares}
        busy = {each: _busy(each, pace, now) for each, pace in paces.items()}
        if share.start == share.end:
            self._take_over(share, paces, busy)
        left, rate = sum(s.end - s.start for s in paces), sum(1 / pace for pace in paces.values())
        seconds = max(left / _SHARDS_TO_THE_END, self._slices * _LEAST_OF_THE_JOB) / rate
        size = int(max(seconds, _LEAST_SECONDS) / paces[share]) // share.least * share.least
        size = min(max(size, share.least), share.end - share.start)

        others = [each for each in self.shares if each.under_way and each is not share]
        if others:
            rest = left / sum(1 / paces[each] for each in others) + max(busy[e] for e in others)
            if busy[share] + size * paces[share] > rest + max(paces[each] for each in others):
                return 0  # they would be done with everything sooner
        return size

    def _pace(self, share: Share, now: float, guess: float) -> float:
        pace = share.seconds or guess
        for first, end in share.under_way.values():
            return max(pace, (now - share.since - _LATE_SECONDS) / (end - first))
        return pace

    def _take_over(self, taker: Share, paces: dict[Share, float], busy: dict[Share, float]) -> None:
        ends = {s: busy[s] + (s.end - s.start) * paces[s] for s in paces if s.start < s.end}
        if not ends:
            return
        last = max(ends, key=ends.__getitem__)
        even = int((ends[last] - busy[taker]) / (paces[taker] + paces[last]))
        size = min(max(even, taker.least), last.end - last.start)
        if busy[taker] + size * paces[taker] < ends[last]:
            taker.start, taker.end = last.end - size, last.end
            last.end -= size


def _busy(share: Share, pace: float, now: float) -> float:
    slices = sum(end - first for first, end in share.under_way.values())
    return max(slices * pace - (now - share.since), 0.0) if slices else 0.0
