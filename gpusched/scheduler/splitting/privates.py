"""The copies that workers write of undeclared and reduced arrays, and how they become one."""

import struct

from gpusched.protocol.jobs import (
    READ,
    TRANSFER,
    WRITE,
    Extras,
    Job,
    Launch,
    aligned,
    array_row,
)
from gpusched.protocol.splits import Helper
from gpusched.scheduler import storage
from gpusched.scheduler.splitting import crews
from gpusched.scheduler.splitting.description import Description, Operand
from gpusched.scheduler.state import Array, Crew, State

_PARAMETERS = struct.Struct("<24xQ")  # of joining.cu's kernels: into, from, original, count
_INTO, _FROM, _ORIGINAL = 0, 8, 16
_BLOCK = 256


class Privates:
    def __init__(self, state: State, crew: Crew, job: Description) -> None:
        self._state, self._crew, self._job = state, crew, job
        self._operands = [operand for operand in job.operands if operand.is_private]
        self._by_worker: dict[int, dict[Operand, Array]] = {}

    def of(self, worker: int) -> dict[Operand, Array]:
        """Each starts as the array is now. Only the first one of a sum does."""
        if worker not in self._by_worker:
            is_first, made = not self._by_worker, self._by_worker.setdefault(worker, {})
            for operand in self._operands:
                number = -next(self._state.ids)
                made[operand] = storage.new_array(
                    self._crew.owner, number, operand.part.size, operand.guard
                )
                if operand.access & READ and (is_first or not operand.part.is_sum):
                    self._fill(made[operand], operand, worker)
        return self._by_worker[worker]

    def join(self) -> None:
        """Into the first worker's, in the order in which they were made."""
        (worker, first), *others = self._by_worker.items()
        for operand, into in first.items():
            part = operand.part
            for _, made in others:
                original = None if part.reduce or not operand.access & READ else operand
                self._run(part.reduce or part.merge, worker, into, made[operand], original)

    def hand_over(self) -> None:
        """Once they have been joined."""
        worker, first = next(iter(self._by_worker.items()))
        for operand, joined in first.items():
            if operand.array:
                storage.adopt(self._state, operand.array, joined)
            else:
                self._transfer(worker, joined, READ, Job(0, 0, b"", b"", 0), 0, operand.target)

    def release(self) -> None:
        while self._by_worker:
            for array in self._by_worker.popitem()[1].values():
                storage.let_go(self._state, array)

    def _fill(self, private: Array, operand: Operand, worker: int) -> None:
        if operand.array:  # merged into zeros, it is copied
            self._run(operand.part.merge, worker, private, operand.array, None)
        else:
            job = Job(0, 0, b"", b"", 0, (), Extras(arriving=operand.arriving(0, 0)))
            self._transfer(worker, private, WRITE, job, operand.source, 0)

    def _transfer(
        self, worker: int, array: Array, access: int, job: Job, source: int, target: int
    ) -> None:
        job.arrays = array_row(0, array.size, source, target)
        job.resident = ((0, array.id, access),)
        launch = Launch(TRANSFER, devices=(worker,), heap=self._job.launch.heap)
        crews.add(self._state, self._crew, job, launch, [(array, access)])

    def _run(
        self,
        helper: Helper | None,
        worker: int,
        into: Array,
        other: Array,
        original: Operand | None,
    ) -> None:
        if helper is None:
            raise ValueError("no kernel to join an array with")
        count = into.size // helper.width
        job = Job(0, 0, _PARAMETERS.pack(count), b"", 0)
        uses = [(_INTO, into, READ | WRITE), (_FROM, other, READ)]
        if original and original.array:
            uses.append((_ORIGINAL, original.array, READ))
        elif original:
            job.arrays = array_row(_ORIGINAL, into.size, original.source, 0)
            job.memory = aligned(into.size)
        job.resident = tuple((at, array.id, access) for at, array, access in uses)
        launch = Launch(
            helper.kernel,
            (-(-count // _BLOCK), 1, 1),
            (_BLOCK, 1, 1),
            devices=(worker,),
            heap=self._job.launch.heap,
            name=f"for {self._job.kernel.name}",
        )
        crews.add(self._state, self._crew, job, launch, [use[1:] for use in uses])
