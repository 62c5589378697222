"""Orders the jobs that use the same bytes of a `client.empty` array."""

from bisect import bisect_left, bisect_right
from collections.abc import Container

import numpy as np

from gpusched_client.markers import Array
from gpusched_client.pool import Block, Owner


class SharedOwner(Owner):
    """The base of a `client.empty` array. It remembers who last wrote and read each stretch."""

    def __init__(self, block: Block, pool: object) -> None:
        super().__init__(block)
        self.pool = pool
        self._starts = [0]
        self._writers = [0]
        self._readers: list[list[int]] = [[]]

    def conflicts(self, start: int, end: int, writes: bool, unfinished: Container[int]) -> set[int]:
        stretches = slice(bisect_right(self._starts, start) - 1, bisect_left(self._starts, end))
        jobs = set(self._writers[stretches])
        if writes:
            jobs.update(*self._readers[stretches])
        return {job for job in jobs if job in unfinished}

    def record(
        self, start: int, end: int, writes: bool, job: int, unfinished: Container[int]
    ) -> None:
        first, last = self._cut(start), self._cut(end)
        if writes:
            self._starts[first:last], self._writers[first:last] = [start], [job]
            self._readers[first:last] = [[]]
            return
        for readers in self._readers[first:last]:
            if len(readers) % 64 == 63 and readers[len(readers) // 2] not in unfinished:
                readers[:] = [reader for reader in readers if reader in unfinished]
            readers.append(job)

    def _cut(self, position: int) -> int:
        index = bisect_right(self._starts, position) - 1
        if self._starts[index] < position:
            index += 1
            self._starts.insert(index, position)
            self._writers.insert(index, self._writers[index - 1])
            self._readers.insert(index, self._readers[index - 1].copy())
        return index


def shared_owner(array: Array, pool: object) -> SharedOwner | None:
    base: object = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    return base if type(base) is SharedOwner and base.pool is pool else None
