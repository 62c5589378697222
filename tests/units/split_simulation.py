"""The real scheduler, with imaginary devices that hold real bytes and run a stencil on them."""

import struct
from collections import defaultdict
from math import prod

import numpy as np

from benchmarks.simulation import BINARY, Simulation
from gpusched.protocol import messages
from gpusched.protocol.jobs import (
    ARRAY,
    READ,
    TRANSFER,
    WRITE,
    Extras,
    Job,
    Launch,
    Measured,
    array_row,
)
from gpusched.protocol.splits import Helper, Part, Rows, Split
from gpusched.scheduler import events

STENCIL, SHARD, MERGE = 1, 2, 3
BLOCK = 64  # bytes, one a thread
JUNK = 0xAB


def stencil(source, target, start, end, halo):
    """`source` and `target` are whole arrays."""
    padded = np.pad(source, halo)
    target[start:end] += padded[start:end] * 3 + padded[start + 2 * halo : end + 2 * halo] + 1


class SplitSimulation(Simulation):
    """`seconds` are a block's, on each worker."""

    def __init__(self, seconds, **keywords):
        super().__init__(seconds, **keywords)
        self.slabs = defaultdict(dict)
        self.host = {}
        self.join(0)
        for kernel in (SHARD, MERGE):
            self.tell(events.KernelBuilt(0, kernel, {"sm": BINARY}))
        self.state.clients[0].kernels[SHARD].runs_alone = True

    def step(self, source, target, size, halo, declared=None, shards=0):
        """`declared` says for each of the two arrays whether it is by rows. None does not split."""
        resident = (0, source, READ), (8, target, READ | WRITE)
        job = Job(next(self._numbers), 0, struct.pack("<QQ", size, halo), b"", 0, resident)
        if declared:
            rows = [
                Rows(BLOCK, 0, h, 1) if d else None
                for h, d in zip((halo, 0), declared, strict=True)
            ]
            parts = Part("a", (0,), size, rows[0]), Part("b", (8,), size, rows[1], Helper(MERGE, 1))
            key = repr((size, halo, declared)).encode()[-32:]
            job.extras = Extras(split=Split(0, SHARD, SHARD, key, parts, shards))
        return self._send(Launch(STENCIL, (-(-size // BLOCK), 1, 1), (BLOCK, 1, 1)), job)

    def transfer(self, array, size, start, end, values=None):
        """Gives the job, and the host's buffer."""
        place = next(self._numbers) << 40
        buffer = self.host[place] = np.zeros(end - start, np.uint8) if values is None else values
        places = (0, place) if values is None else (place, 0)
        access = READ if values is None else WRITE if end - start == size else READ | WRITE
        row = array_row(start, end - start, *places)
        job = Job(next(self._numbers), 0, b"", row, 0, ((0, array, access),))
        return self._send(Launch(TRANSFER), job), buffer

    def _send(self, launch, job):
        number = job.id
        self.tell(events.ClientSent(0, messages.Submit([launch], [job])))
        return number

    def duration(self, worker, work):
        if isinstance(work, messages.Move) or work.launches[0].kernel in (TRANSFER, MERGE):
            return 1e-5
        return self.seconds[worker] * sum(prod(work.launches[job.launch].grid) for job in work.jobs)

    def _bytes(self, home):
        slab = self.slabs[home.slab]
        end = home.offset + home.size
        if len(held := slab.get("bytes", ())) < end:
            slab["bytes"] = np.concatenate([held, np.full(end - len(held), JUNK)]).astype(np.uint8)
        return slab["bytes"][home.offset : end]

    def _move(self, context, move):
        self._bytes(move.target)[:] = self._bytes(move.source).copy() if move.source else 0
        self.moved += move.target.size if move.source else 0
        self.tell(events.RunEnded(context, messages.Ran(move.run, Measured(self.now, 0, 0, []))))

    def _run(self, context, run):
        for home in run.homes.values():
            self._bytes(home)
        for job in run.jobs:
            kernel = run.launches[job.launch].kernel
            if kernel == TRANSFER:
                self._copy(job, run.homes[job.resident[0][1]])
            elif kernel == MERGE:
                into, other, *original = (self._bytes(run.homes[use[1]]) for use in job.resident)
                np.copyto(into, other, where=other != (original[0] if original else 0))
            else:
                self._stencil(job, run)
        seconds = self.duration(self._contexts[context][0], run) / len(run.jobs)
        measured = Measured(self.now, 0, 0, [(len(run.jobs), seconds)])
        self.tell(events.RunEnded(context, messages.Ran(run.run, measured)))

    def _copy(self, job, home):
        start, size, source, target, *_ = ARRAY.unpack(job.arrays)
        offset = (source or target) % (1 << 40)
        host = self.host[(source or target) - offset][offset : offset + size]
        resident = self._bytes(home)[start - home.start :][:size]
        np.copyto(*((resident, host) if source else (host, resident)))

    def _stencil(self, job, run):
        size, halo = struct.unpack("<QQ", job.parameters)
        shard = job.extras and job.extras.shard
        numbers = [w.resident for w in shard.windows] if shard else [use[1] for use in job.resident]
        homes, wholes = (
            [run.homes[number] for number in numbers],
            np.full((2, size), JUNK, np.uint8),
        )
        for home, whole in zip(homes, wholes, strict=True):
            whole[home.start : home.start + home.size] = self._bytes(home)
        start = shard.first * BLOCK if shard else 0
        stencil(*wholes, start, min(start + run.launches[job.launch].grid[0] * BLOCK, size), halo)
        if not (shard and shard.windows[1].is_trial):
            self._bytes(homes[1])[:] = wholes[1][homes[1].start : homes[1].start + homes[1].size]
