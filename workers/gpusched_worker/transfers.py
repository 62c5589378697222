"""Runs that only copy: between a client and a resident array, or between an array's homes."""

from time import monotonic

from gpusched.errors import ProtocolError
from gpusched.protocol.jobs import ARRAY, Arriving, Job, Measured
from gpusched.protocol.messages import Move, Run
from gpusched_worker.lanes import Lane
from gpusched_worker.work import LARGE_COPY_BYTES, Resources, Steps, Work


class _Copy(Work):
    def copy(
        self, copies: list[tuple[int, int, int]], gate: str, arriving: Arriving | None = None
    ) -> Steps[Measured]:
        """For each job: a target, a source and a size. From address 0 it fills with zeros."""
        lane, jobs = self.lane, len(copies)
        if is_large := sum([size for *_, size in copies]) >= LARGE_COPY_BYTES:
            lane.queue_at(gate)
        self.note_progress(1)
        started = lane.mark()
        self.has_effects = True
        for progress, (target, source, size) in enumerate(copies, 2):
            if arriving:
                yield from self.upload_as_staged(target, source, size, *arriving[1:])
            elif size and source:
                self.device.copy(target, source, size, self.stream)
            elif size:
                self.device.zero(target, size, self.stream)
            self.note_progress(progress)
        ended = self.shared.computed[self.id] = lane.mark()
        if is_large:
            lane.hold(gate, ended)
        yield from self.until(ended)
        seconds = self.device.elapsed(started, ended)
        if gate == "download":
            return self.measured(ended, (None, None, seconds), 0.0, seconds, [(1, 0.0)])
        return self.measured(ended, (seconds, None, None), seconds / jobs, 0.0, [(jobs, 0.0)])


class Transfer(_Copy):
    """Only small uploads share a run."""

    def __init__(self, shared: Resources, lane: Lane, run: Run) -> None:
        super().__init__(shared, lane, run.run, len(run.jobs))
        self._run = run

    def perform(self) -> Steps[Measured]:
        run, first = self._run, self._run.jobs[0]
        if not first.arrays:
            return Measured(monotonic(), 0.0, 0.0, [(1, 0.0)])
        addresses = yield from self.addresses(run.homes.values())
        starts = dict(zip(run.homes, addresses, strict=True))
        copies = [self._ends_of(job, starts) for job in run.jobs]
        yield from self.follow(run.after)
        _, _, source, target, *_ = ARRAY.unpack(first.arrays)
        if source:
            arriving = first.extras.arriving[:1] if first.extras else []
            return (yield from self.copy(copies, "upload", *arriving))
        if not self.mappings.is_pinned(target):  # the copy blocks, so it must not wait
            yield from self.until(self.lane.mark())
        return (yield from self.copy(copies, "download"))

    def _ends_of(self, job: Job, starts: dict[int, int]) -> tuple[int, int, int]:
        ((_, array, _),) = job.resident
        offset, size, source, target, *_ = ARRAY.unpack(job.arrays)
        if not 0 <= offset - (home := self._run.homes[array]).start <= home.size - size:
            raise ProtocolError("A copy reaches past the end of its resident array.")
        resident = starts[array] + offset - home.start
        host = self.mappings.address(source or target, size)
        return (resident, host, size) if source else (host, resident, size)


class Moving(_Copy):
    def __init__(self, shared: Resources, lane: Lane, move: Move) -> None:
        super().__init__(shared, lane, move.run)
        self._source, self._target = move.source, move.target

    def perform(self) -> Steps[Measured]:
        target, *source = yield from self.addresses([self._target, *filter(None, [self._source])])
        gate = "zero" if not source else "download" if self._target.on_host else "upload"
        return (yield from self.copy([(target, sum(source), self._target.size)], gate))
