"""How long jobs take on each worker, learnt from their timings."""

from copy import deepcopy
from math import prod
from typing import NamedTuple

from gpusched.protocol.jobs import Launch

_LEAST_SECONDS = 10e-6  # what a job costs the host, however little the device does
_NEW_SAMPLE_WEIGHT = 0.3
_REMEMBERED_PACES = 1024
_FORGETTING = 0.98  # a job, so that what was once too slow is tried again in the end
TINY_SECONDS = 300e-6  # about what a run costs the host
MOVE_SECONDS, MOVE_BYTES_A_SECOND = 500e-6, 10e9


def _blend(old: float | None, sample: float) -> float:
    """A slow first sample is often a cold start, so it is forgotten quickly."""
    return min(old + _NEW_SAMPLE_WEIGHT * (sample - old), 4 * sample) if old else sample


class Speeds:
    """For one kernel at one size."""

    def __init__(self) -> None:
        self.seconds: dict[int, float] = {}  # a job, by worker
        self.rate = 0.0  # jobs a second, of those workers together
        self.fastest: int | None = None
        self.mostly_computes = True
        self.tiny_jobs = 0  # lately. A first, tiny trial says little about the jobs that follow

    def on(self, worker: int) -> float | None:
        """An untried worker is taken to be the fastest, so that it gets tried."""
        if worker in self.seconds or self.fastest is None:
            return self.seconds.get(worker)
        return 0.99 * self.seconds[self.fastest]

    def learn(self, worker: int, kernel: float, copies: float, jobs: int = 1) -> None:
        self.tiny_jobs = (
            self.tiny_jobs + jobs if kernel + copies <= TINY_SECONDS else self.tiny_jobs // 2
        )
        if old := self.seconds.get(worker):
            self.rate -= 1 / old
        sample = self.seconds[worker] = _blend(old, max(kernel + copies, _LEAST_SECONDS))
        self.rate += 1 / sample
        self.mostly_computes = copies < 0.05 * kernel
        if self.fastest is None or sample < self.seconds[self.fastest]:
            self.fastest = worker


class Pace:
    """For one split job, as far as its grid, its shapes and its integers tell it from others."""

    def __init__(self) -> None:
        self.seconds: dict[int, float] = {}  # that each worker would take for all the shards
        self.overhead = 0.0  # for each worker that takes part
        self.whole = Speeds()
        self.is_verified = self.writes_halo = False

    def learn(self, seconds: dict[int, float], overhead: float | None) -> None:
        best = min(seconds.values())
        for worker in self.seconds.keys() - seconds.keys():
            self.seconds[worker] = max(best, self.seconds[worker] * _FORGETTING)
        for worker, sample in seconds.items():
            self.seconds[worker] = _blend(self.seconds.get(worker), max(sample, 1e-9))
        if overhead is not None:  # waiting behind other jobs inflates it, so it rises slowly
            self.overhead = min(overhead, 1.25 * self.overhead)

    def note_unsplit(self) -> None:
        self.overhead *= _FORGETTING


class Cut(NamedTuple):
    """Which worker has which part of a resident array."""

    workers: tuple[int, ...]
    borders: tuple[float, ...]  # between them, as fractions of the array
    maker: "Costs"
    seconds: float  # that its maker's job takes


class Costs:
    """For one kernel. Jobs within a factor of two in threads and bytes count as one size."""

    def __init__(self) -> None:
        self._by_size: dict[tuple[int, int], Speeds] = {}
        self._paces: dict[bytes, Pace] = {}
        self._latest_paces: dict[Speeds, Pace] = {}

    def speeds(self, launch: Launch, memory: int) -> Speeds:
        size = prod(launch.grid + launch.block).bit_length(), memory.bit_length()
        return self._by_size.get(size) or self._by_size.setdefault(size, Speeds())

    def pace(self, key: bytes, size: Speeds) -> Pace:
        """A new job starts from what the latest of its size took."""
        if not (pace := self._paces.pop(key, None)):
            pace = deepcopy(self._latest_paces.get(size)) or Pace()
            pace.is_verified = pace.writes_halo = False
            if len(self._paces) >= _REMEMBERED_PACES:
                del self._paces[next(iter(self._paces))]
        self._paces[key] = self._latest_paces[size] = pace
        return pace
