"""Which bytes a run needs on another machine, and where it finds them there."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from gpusched.protocol.jobs import ARRAY, Fixed, Home, Job
from gpusched.protocol.messages import Move, Problem, Run
from gpusched.protocol.remote import sources_of, targets_of
from gpusched.ranges import Range, joined

Mover = Callable[[int], int]


class Area(Struct, array_like=True):
    """Ranges of places, sorted and apart, which lie end to end in one block on the far machine."""

    ranges: list[Range] = []

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.ranges)

    def mover(self, base: int) -> Mover:
        """Gives where a place lies once the area is at `base`. No place stays none."""
        starts = [start for start, _ in self.ranges]
        bases = list(accumulate((end - start for start, end in self.ranges), initial=base))

        def move(place: int) -> int:
            return place and bases[index := bisect_right(starts, place) - 1] + place - starts[index]

        return move


class Parcel(Struct, array_like=True):
    """A message to or from a far worker or context. Any inline bytes follow it, as chunks."""

    token: bytes
    body: bytes
    sources: Area | None = None
    targets: Area | None = None
    fixed: Area | None = None  # unless the outpost has it already
    inline: int = 0
    most_inline: int = 0  # bytes of an area that travel with its message
    problem: Problem | None = None
    fetched: int = 0  # in place of a message: the bridge has this run's results


def _area_of(home: Home | None) -> Area:
    """A slab has no places, so this is within it."""
    return Area([(home.offset, home.offset + home.size)] if home and home.on_host else [])


def areas(work: Run | Move) -> tuple[Area, Area]:
    """Its sources and its targets."""
    if isinstance(work, Move):
        return _area_of(work.source), _area_of(work.target)
    rows = b"".join([job.arrays for job in work.jobs])
    return Area(joined(sources_of(rows, work.jobs))), Area(joined(targets_of(rows)))


def area_of_fixed(fixed: Fixed) -> Area:
    return Area(joined(sources_of(fixed.arrays)))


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


def relocate(jobs: list[Job], source: Mover, target: Mover) -> None:
    for job in jobs:
        job.arrays = _moved(job.arrays, source, target)
        if extras := job.extras:
            extras.textures = [replace(t, source=source(t.source)) for t in extras.textures]
            extras.arriving = []


def relocated(fixed: Fixed, source: Mover) -> Fixed:
    return Fixed(fixed.id, _moved(fixed.arrays, source, lambda _: 0), fixed.memory)


def _moved(rows: bytes, source: Mover, target: Mover) -> bytes:
    return b"".join(
        [
            ARRAY.pack(at, size, source(up), target(down), guard, has_room)
            for at, size, up, down, guard, has_room in ARRAY.iter_unpack(rows)
        ]
    )
