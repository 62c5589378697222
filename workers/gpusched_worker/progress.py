"""The board on which a context's streams note how far each run has got.

The worker reads it to enforce timeouts, and after the context has died, so that the scheduler knows
whom to blame.
"""

import mmap
import os
import struct
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from gpusched.protocol.jobs import ALL_LAUNCHED, MAX_BATCH_JOBS
from gpusched.protocol.memory import address_of, create_segment

# A run's id, its progress, its jobs (0 once it is over) and its timeout. Then what its device
# found: a checked kernel's note, and for each job a number for the array that it overran.
_HEAD = struct.Struct("<QIIf12x")
_WORD = struct.Struct("<I")
_PROGRESS, _JOBS, _NOTE = 8, 12, _HEAD.size
_OVERRUNS = _NOTE + 32
_ROW_BYTES = _OVERRUNS + 2 * MAX_BATCH_JOBS
_ROW = struct.Struct(f"{_HEAD.format}{_ROW_BYTES - _HEAD.size}x")
_NO_OVERRUNS = bytes(2 * MAX_BATCH_JOBS)
_ROWS = 256  # a row is reused long after its run's report has left
_PULSE = _ROWS * _ROW_BYTES
_LANES = _PULSE + _WORD.size  # an overrun's number for each, since a graph cannot know its row
SIZE = _LANES + _WORD.size * _ROWS


class Row(NamedTuple):
    run: int
    progress: int
    jobs: int
    timeout: float

    @property
    def is_running(self) -> bool:
        return self.jobs > 0 and (0 < self.progress <= self.jobs or self.progress == ALL_LAUNCHED)


def create_board() -> int:
    return create_segment(SIZE)


def read_rows(descriptor: int) -> list[Row]:
    return [Row(*row) for row in _ROW.iter_unpack(os.pread(descriptor, _PULSE, 0)) if row[0]]


def read_overruns(descriptor: int) -> dict[int, list[int]]:
    """For each run that has any, the indices of the jobs that were found to have overrun."""
    board = os.pread(descriptor, _PULSE, 0)
    rows = (board[start : start + _ROW_BYTES] for start in range(0, _PULSE, _ROW_BYTES))
    found = ((_HEAD.unpack_from(row)[0], _overruns_in(row[_OVERRUNS:])) for row in rows)
    return {run: list(jobs) for run, jobs in found if jobs}


def _overruns_in(table: bytes) -> dict[int, int]:
    if table == _NO_OVERRUNS:
        return {}
    return {job: number for job, number in enumerate(memoryview(table).cast("H")) if number}


def read_pulse(descriptor: int) -> int:
    return int.from_bytes(os.pread(descriptor, _WORD.size, _PULSE), "little")


def beat(descriptor: int, count: int) -> None:
    os.pwrite(descriptor, _WORD.pack(count), _PULSE)


class Board:
    def __init__(self, descriptor: int, doorbell: int, pin: Callable[[int, int], int]) -> None:
        """The doorbell tells the worker of a timeout."""
        self._memory, self._doorbell = mmap.mmap(descriptor, SIZE), doorbell
        self._on_host = address_of(self._memory)
        self._on_device = pin(self._on_host, SIZE)
        self._free = deque(range(0, _PULSE, _ROW_BYTES))
        self._offsets: dict[int, int] = {}

    @property
    def has_room(self) -> bool:
        return len(self._free) > _ROWS // 2

    def open(self, run: int, jobs: int, timeout: float) -> int:
        """The address of the run's progress, for a stream to write."""
        offset = self._offsets[run] = self._free.popleft()
        _ROW.pack_into(self._memory, offset, run, 0, jobs, min(timeout, 1e30))
        if timeout:
            os.eventfd_write(self._doorbell, 1)
        return self._on_device + offset + _PROGRESS

    def note(self, run: int, progress: int) -> None:
        offset = self._offsets[run] + _PROGRESS
        self._memory[offset : offset + _WORD.size] = _WORD.pack(progress)

    def finding_address(self, run: int) -> int:
        return self._on_host + self._offsets[run] + _NOTE

    def finding(self, run: int, size: int) -> bytes:
        return self._memory[(start := self._offsets[run] + _NOTE) : start + size]

    def overruns_address(self, run: int) -> int:
        return self._on_device + self._offsets[run] + _OVERRUNS

    def overruns(self, run: int) -> dict[int, int]:
        """By the job's index."""
        start = self._offsets[run]
        return _overruns_in(self._memory[start + _OVERRUNS : start + _ROW_BYTES])

    def lanes_overrun_address(self, lane: int) -> int:
        return self._on_device + _LANES + _WORD.size * lane

    def take_lanes_overrun(self, lane: int) -> int:
        (number,) = _WORD.unpack_from(self._memory, offset := _LANES + _WORD.size * lane)
        if number:
            _WORD.pack_into(self._memory, offset, 0)
        return int(number)

    def close(self, run: int) -> None:
        self._free.append(offset := self._offsets.pop(run))
        _WORD.pack_into(self._memory, offset + _JOBS, 0)
