"""The board on which a context's streams note how far each run has got.

The worker reads it after the context has died, so that the scheduler knows whom to blame.
"""

import mmap
import os
import struct
from collections import deque

from gpusched.protocol.memory import address_of, create_segment
from gpusched_worker.device import Device

_ROW = struct.Struct("<QI4x16s")  # a run's id, its progress, and what its device found
_PROGRESS = struct.Struct("<QI")
_ROWS = 256  # a row is reused long after its run's report has left


def create_board() -> int:
    return create_segment(_ROWS * _ROW.size)


def read_board(descriptor: int) -> dict[int, int]:
    rows = _ROW.iter_unpack(os.pread(descriptor, _ROWS * _ROW.size, 0))
    return {run: progress for run, progress, _ in rows if run}


class Board:
    def __init__(self, device: Device, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, _ROWS * _ROW.size)
        self._address = address_of(self._memory)
        device.pin(self._address, len(self._memory))
        self._free = deque(range(0, len(self._memory), _ROW.size))
        self._offsets: dict[int, int] = {}

    @property
    def has_room(self) -> bool:
        return len(self._free) > _ROWS // 2

    def open(self, run: int) -> int:
        """The address of the run's progress, for a stream to write."""
        offset = self._offsets[run] = self._free.popleft()
        _ROW.pack_into(self._memory, offset, run, 0, b"")
        return self._address + offset + 8

    def note(self, run: int, progress: int) -> None:
        _PROGRESS.pack_into(self._memory, self._offsets[run], run, progress)

    def finding_address(self, run: int) -> int:
        return self._address + self._offsets[run] + 16

    def finding(self, run: int) -> bytes:
        return _ROW.unpack_from(self._memory, self._offsets[run])[-1]  # type: ignore[no-any-return]

    def close(self, run: int) -> None:
        self._free.append(self._offsets.pop(run))
