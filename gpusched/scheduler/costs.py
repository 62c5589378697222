"""How long jobs take on each worker, learnt from their timings."""

from math import prod

from gpusched.protocol.jobs import Launch

_LEAST_SECONDS = 10e-6  # what a job costs the host, however little the device does
_NEW_SAMPLE_WEIGHT = 0.3


class Speeds:
    """For one kernel at one size."""

    def __init__(self) -> None:
        self.seconds: dict[int, float] = {}  # a job, by worker
        self.rate = 0.0  # jobs a second, of those workers together
        self.fastest: int | None = None
        self.mostly_computes = True

    def on(self, worker: int) -> float | None:
        """An untried worker is taken to be the fastest, so that it gets tried."""
        if worker in self.seconds or self.fastest is None:
            return self.seconds.get(worker)
        return 0.99 * self.seconds[self.fastest]

    def learn(self, worker: int, kernel: float, copies: float) -> None:
        sample = max(kernel + copies, _LEAST_SECONDS)
        if old := self.seconds.get(worker):
            self.rate -= 1 / old
            # A slow first sample is often a cold start, so it is forgotten quickly.
            sample = min(old + _NEW_SAMPLE_WEIGHT * (sample - old), 4 * sample)
        self.seconds[worker] = sample
        self.rate += 1 / sample
        self.mostly_computes = copies < 0.05 * kernel
        if self.fastest is None or sample < self.seconds[self.fastest]:
            self.fastest = worker


class Costs:
    """For one kernel. Jobs within a factor of two in threads and bytes count as one size."""

    def __init__(self) -> None:
        self._by_size: dict[tuple[int, int], Speeds] = {}

    def speeds(self, launch: Launch, memory: int) -> Speeds:
        size = prod(launch.grid + launch.block).bit_length(), memory.bit_length()
        return self._by_size.get(size) or self._by_size.setdefault(size, Speeds())
