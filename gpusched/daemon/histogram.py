"""Times in buckets that are 2% wide, so that any number of them takes bounded memory."""

from collections import defaultdict
from math import ceil, inf, log2

_AN_OCTAVE, _LEAST_SECONDS = 32, 1e-8


class Histogram:
    def __init__(self) -> None:
        self.count, self.total = 0, 0.0
        self._buckets = defaultdict[int, int](int)

    def add(self, seconds: float, count: int) -> None:
        self._buckets[ceil(_AN_OCTAVE * log2(max(seconds, _LEAST_SECONDS)))] += count
        self.count += count
        self.total += count * seconds

    def quantile(self, share: float) -> float:
        left = share * self.count
        for bucket in sorted(self._buckets):
            if (left := left - self._buckets[bucket]) <= 0:
                return float(2 ** ((bucket - 0.5) / _AN_OCTAVE))
        return 0.0

    def up_to(self, powers_of_two: range) -> list[tuple[float, int]]:
        return [
            (2.0**power, sum(n for at, n in self._buckets.items() if at <= power * _AN_OCTAVE))
            for power in powers_of_two
        ] + [(inf, self.count)]
