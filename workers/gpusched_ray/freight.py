"""Which bytes a run needs on another machine, and where it finds them there."""

from collections.abc import Iterable

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from gpusched.protocol.jobs import ALIGNMENT, ARRAY, Fixed, Home, Job, array_row
from gpusched.protocol.messages import Move, Problem, Run
from gpusched.ranges import Range
from gpusched_client.markers import Array

_FRAME_BYTES = 256 << 10
_ROW = np.dtype(
    {
        "names": ["size", "source", "target", "guard", "has_room"],
        "formats": ["<u8", "<u8", "<u8", "<u4", "?"],
        "offsets": [8, 16, 24, 32, 36],
        "itemsize": ARRAY.size,
    }
)
Places = NDArray[np.uint64]


class Area(Struct, array_like=True):
    """Ranges of places, sorted and apart, which lie end to end in one block on the far machine."""

    ranges: list[Range] = []

    @classmethod
    def covering(cls, starts: Places, sizes: Places) -> "Area":
        if not len(order := np.argsort(starts)[np.count_nonzero(starts == 0) :]):
            return cls()
        starts, reach = starts[order], np.maximum.accumulate((starts + sizes)[order])
        gaps = np.flatnonzero(starts[1:] > reach[:-1])
        firsts, ends = starts[np.append(0, gaps + 1)], reach[np.append(gaps, -1)]
        return cls(list(zip(firsts.tolist(), ends.tolist(), strict=True)))

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.ranges)

    def moved(self, places: Places, base: int) -> Places:
        """Where these lie once the area is at `base`. No place stays none."""
        if not self.ranges:
            return places
        starts, ends = np.array(self.ranges, np.uint64).T
        shifts = np.uint64(base) + np.cumsum(ends - starts) - ends
        return np.where(places, places + shifts[np.searchsorted(starts, places, "right") - 1], 0)


class Parcel(Struct, array_like=True):
    """A message to or from a far worker or context. Further frames have any inline bytes."""

    token: bytes
    body: bytes
    sources: Area | None = None
    targets: Area | None = None
    fixed: Area | None = None  # unless the outpost has it already
    most_inline: int = 0  # bytes of an area that travel with its message
    problem: Problem | None = None
    fetched: int = 0  # in place of a message: the bridge has this run's results


def frames(parts: Iterable[Array]) -> list[memoryview]:
    """Small ones, so that one machine decrypts while the other still encrypts."""
    return [
        part[start : start + _FRAME_BYTES].data
        for part in parts
        for start in range(0, len(part), _FRAME_BYTES)
    ]


def _rows(arrays: Iterable[bytes]) -> NDArray[np.void]:
    return np.frombuffer(bytearray().join(arrays), _ROW)


def _sizes(rows: NDArray[np.void]) -> Places:
    """With the padding between small arrays, so that neighbours stay neighbours."""
    padded = np.maximum((rows["size"] + rows["guard"] + ALIGNMENT - 1) // ALIGNMENT, 1) * ALIGNMENT
    return np.where(rows["has_room"], padded, rows["size"])


def _area_of(home: Home | None) -> Area:
    """A slab has no places, so this is within it."""
    return Area([(home.offset, home.offset + home.size)] if home and home.on_host else [])


def areas(work: Run | Move) -> tuple[Area, Area]:
    """Its sources and its targets."""
    if isinstance(work, Move):
        return _area_of(work.source), _area_of(work.target)
    textures = [t for job in work.jobs if job.extras for t in job.extras.textures]
    extra = (array_row(0, texture.size, texture.source, 0) for texture in textures)
    sizes = _sizes(rows := _rows([*(job.arrays for job in work.jobs), *extra]))
    return Area.covering(rows["source"], sizes), Area.covering(rows["target"], sizes)


def area_of_fixed(fixed: Fixed) -> Area:
    rows = _rows([fixed.arrays])
    return Area.covering(rows["source"], _sizes(rows))


def written(run: Run, targets: Area) -> list[Range]:
    """A shard leaves the halos in its windows to its neighbours."""
    if not ((extras := run.jobs[0].extras) and extras.shard):
        return targets.ranges
    windows = (window for window in extras.shard.windows if not window.resident)
    return [
        (row[3] + window.own[0] - window.start, row[3] + window.own[1] - window.start)
        for window, row in zip(windows, ARRAY.iter_unpack(run.jobs[0].arrays), strict=False)
        if row[3] and window.own[0] < window.own[1]
    ]


def relocate(
    jobs: list[Job], sources: Area, source_base: int, targets: Area, target_base: int
) -> None:
    rows = _rows([job.arrays for job in jobs])
    rows["source"] = sources.moved(rows["source"], source_base)
    rows["target"] = targets.moved(rows["target"], target_base)
    packed, start = rows.view(np.uint8).tobytes(), 0
    for job in jobs:
        job.arrays = packed[start : (start := start + len(job.arrays))]
        if extras := job.extras:
            places = sources.moved(
                np.array([t.source for t in extras.textures], np.uint64), source_base
            )
            pairs = zip(extras.textures, places.tolist(), strict=True)
            extras.textures = [replace(texture, source=place) for texture, place in pairs]
            extras.arriving = []


def relocated(fixed: Fixed, area: Area, base: int) -> Fixed:
    relocate([job := Job(0, 0, b"", fixed.arrays, 0)], area, base, Area(), 0)
    return Fixed(fixed.id, job.arrays, fixed.memory)
