"""A split job's arrays, and the job that each range of its slices becomes."""

from dataclasses import dataclass
from math import prod

from msgspec.structs import replace

from gpusched.protocol.jobs import (
    ALIGNMENT,
    ARRAY,
    READ,
    WRITE,
    Arriving,
    Extras,
    Fixed,
    Job,
    Launch,
    aligned,
    array_row,
)
from gpusched.protocol.splits import Part, Shard, Split, Window
from gpusched.ranges import Range
from gpusched.scheduler.state import Array, Kernel, Reach, Task, Worker


@dataclass(eq=False)
class Operand:
    part: Part
    access: int
    array: Array | None = None  # if it is resident
    source: int = 0
    target: int = 0
    counter: int = 0  # the place of its count of staged bytes
    guard: int = 0

    @property
    def is_private(self) -> bool:
        """Each worker writes a whole copy of its own."""
        return bool(self.access & WRITE) and not self.part.rows

    @property
    def is_kept(self) -> bool:
        """Each worker uploads it once, for all its shards."""
        return not (self.part.rows or self.access & WRITE or self.array)

    @property
    def is_in_place(self) -> bool:
        return bool(self.access & WRITE) and (self.array is not None or self.source == self.target)

    def arriving(self, row: int, before: int) -> list[Arriving]:
        return [(row, self.counter, before)] if self.counter else []


@dataclass
class ShardJob:
    job: Job
    launch: Launch
    arrays: list[tuple[Array, int]]
    reaches: dict[Array, Reach]


class Description:
    def __init__(self, job: Job, launch: Launch, kernel: Kernel, split: Split, task: Task) -> None:
        """`task` holds the resident arrays: the job's own, or its plan's."""
        self.job, self.launch, self.kernel, self.split = job, launch, kernel, split
        self.user = task.user
        self.slices = launch.grid[split.axis] if prod(launch.grid) else 0
        self._extras = extras = job.extras or Extras()
        arrays = {array.id: array for array, _ in task.arrays}
        self.arrays = [(arrays[number], access) for _, number, access in job.resident]
        self.memory = job.memory + launch.heap + sum(a.charge for a in dict(self.arrays))
        rows = list(ARRAY.iter_unpack(job.arrays))
        self._tables = [(rows[row], offsets) for row, offsets in extras.tables]
        self.has_extras = bool(extras.tables or extras.textures)
        counters = {rows[row][0]: counter for row, counter, _ in extras.arriving}
        places = {at: (source, target, guard) for at, _, source, target, guard, _ in rows}
        self.operands = []
        for part in split.parts:
            if (at := part.pointers[0]) in places:
                source, target, guard = places[at]
                access = READ * (source > 0) | WRITE * (target > 0)
                operand = Operand(part, access, None, source, target, counters.get(at, 0), guard)
            else:
                uses = [use for use in job.resident if use[0] in part.pointers]
                operand = Operand(part, 0, array := arrays[uses[0][1]], guard=array.guard)
                for *_, access in uses:
                    operand.access |= access
                if array.size != part.size:
                    raise ValueError(part.name)
            self.operands.append(operand)

    def halo_writers(self) -> list[Operand]:
        """The written arrays that have a halo."""
        return [o for o in self.operands if o.access & WRITE and o.part.rows and o.part.rows.halo]

    def merge_halo_writers(self) -> bool:
        """Treat them as undeclared, if all of them can be."""
        writers = self.halo_writers()
        if not writers or not all(operand.part.merge for operand in writers):
            return False
        for operand in writers:
            operand.part = replace(operand.part, rows=None)
        return True

    def bytes_a_slice(self, resident: bool) -> int:
        rows = (o.part.rows for o in self.operands if (o.array is not None) == resident)
        return sum(each.stride for each in rows if each)

    def crossing(self, worker: Worker, slices: int) -> float:
        """Seconds for the rows of that many slices to reach its machine, and to come back."""
        return worker.byte_seconds and worker.byte_seconds * slices * self.bytes_a_slice(False)

    def bytes_on_each(self) -> int:
        """What every worker needs, however small its share. Merging takes two more copies."""
        sizes = (
            2 * o.part.rows.halo
            if o.part.rows
            else aligned(o.part.size + o.guard) * (1 + 2 * o.is_private)
            for o in self.operands
        )
        return sum(sizes) + self.launch.heap

    def room_on(self, worker: Worker) -> int:
        """The bytes that are left there for its rows."""
        return worker.memory_for(self.user) - self.bytes_on_each()

    def kept(self, number: int) -> Fixed | None:
        kept = [operand for operand in self.operands if operand.is_kept]
        rows = b"".join(array_row(o.part.pointers[0], o.part.size, o.source, 0) for o in kept)
        arriving = tuple(a for row, o in enumerate(kept) for a in o.arriving(row, 0))
        return (
            Fixed(number, rows, sum(aligned(o.part.size) for o in kept), arriving) if kept else None
        )

    def shard(
        self, launch: Launch, slices: Range, privates: dict[Operand, Array] | None, is_checked: bool
    ) -> ShardJob:
        """Without `privates` it is a trial, which changes nothing."""
        axis, extras = self.split.axis, Extras(textures=self._extras.textures)
        x, y, z = (slices[1] - slices[0] if i == axis else n for i, n in enumerate(launch.grid))
        job = Job(0, 0, self.job.parameters, b"", 0, (), extras)
        made = ShardJob(job, replace(launch, grid=(x, y, z)), [], {})
        windows = [
            self._window(made, extras, operand, slices, privates)
            for operand in self.operands
            if not operand.is_kept
        ]
        for row, offsets in self._tables:
            extras.tables.append((_add_row(job, *row[:4]), offsets))
        kept = enumerate((o for o in self.operands if o.is_kept), len(job.arrays) // ARRAY.size)
        extras.aliases = [(at, row) for row, operand in kept for at in operand.part.pointers[1:]]
        extras.shard = Shard(axis, slices[0], launch.grid, windows, is_checked)
        if privates is not None and any(o.part.rows and o.is_in_place for o in self.operands):
            extras.stretches = self._extras.stretches
        return made

    def _window(
        self,
        made: ShardJob,
        extras: Extras,
        operand: Operand,
        slices: Range,
        privates: dict[Operand, Array] | None,
    ) -> Window:
        part, array, writes = operand.part, operand.array, bool(operand.access & WRITE)
        own = used = 0, part.size
        if rows := part.rows:
            start, end = (min(rows.first + index * rows.stride, part.size) for index in slices)
            own = start if slices[0] else 0, end if slices[1] < self.slices else part.size
            used = max(own[0] - rows.halo, 0), min(own[1] + rows.halo, part.size)
        is_trial = privates is None and writes
        if privates and operand in privates:
            array = privates[operand]
        elif is_trial and operand.access == WRITE:
            array = None
        if is_trial or not array:  # vector loads need the pointer's alignment kept
            used = used[0] & -ALIGNMENT, used[1]

        if array:
            made.arrays.append((array, READ | WRITE if writes and not is_trial else READ))
            made.reaches[array] = Reach(used, own)
            made.job.memory += aligned(used[1] - used[0]) * is_trial
            return Window(part, *used, own, array.id, is_trial, writes)
        source = operand.source and operand.source + used[0]
        target = 0 if is_trial else operand.target and operand.target + used[0]
        guard = operand.guard * (writes and used[1] == part.size)
        row = _add_row(made.job, part.pointers[0], used[1] - used[0], source, target, guard)
        extras.arriving += operand.arriving(row, used[0])
        return Window(part, *used, own)


def _add_row(job: Job, at: int, size: int, source: int, target: int, guard: int = 0) -> int:
    job.arrays += array_row(at, size, source, target, guard)
    job.memory += aligned(size + guard)
    return len(job.arrays) // ARRAY.size - 1
