"""Runs that only copy: between a client and a resident array, or between an array's homes."""

from time import monotonic

from gpusched.errors import ProtocolError
from gpusched.protocol.jobs import ARRAY, Arriving, Measured
from gpusched.protocol.messages import Move, Run
from gpusched_worker.lanes import Lane
from gpusched_worker.work import LARGE_COPY_BYTES, Resources, Steps, Work


class _Copy(Work):
    def copy(
        self, target: int, source: int, size: int, gate: str, arriving: Arriving | None = None
    ) -> Steps[Measured]:
        """From address 0 it fills with zeros."""
        lane, is_large = self.lane, size >= LARGE_COPY_BYTES
        if is_large:
            lane.queue_at(gate)
        self.note_progress(1)
        started = lane.mark()
        self.has_effects = True
        if arriving:
            yield from self.upload_as_staged(target, source, size, *arriving[1:])
        elif size and source:
            self.device.copy(target, source, size, self.stream)
        elif size:
            self.device.zero(target, size, self.stream)
        self.note_progress(2)
        ended = self.shared.computed[self.id] = lane.mark()
        if is_large:
            lane.hold(gate, ended)
        yield from self.until(ended)
        seconds = self.device.elapsed(started, ended)
        if gate == "download":
            return self.measured(ended, (None, None, seconds), 0.0, seconds, [(1, 0.0)])
        return self.measured(ended, (seconds, None, None), seconds, 0.0, [(1, 0.0)])


class Transfer(_Copy):
    def __init__(self, shared: Resources, lane: Lane, run: Run) -> None:
        super().__init__(shared, lane, run.run)
        self._run = run

    def perform(self) -> Steps[Measured]:
        run = self._run
        (job,) = run.jobs
        if not job.arrays:
            return Measured(monotonic(), 0.0, 0.0, [(1, 0.0)])
        (home,), (offset, size, source, target, *_) = run.homes.values(), ARRAY.unpack(job.arrays)
        if not 0 <= offset - home.start <= home.size - size:
            raise ProtocolError("A copy reaches past the end of its resident array.")
        resident = (yield from self.addresses([home]))[0] + offset - home.start
        host = self.mappings.address(source or target, size)
        yield from self.follow(run.after)
        if source:
            arriving = job.extras.arriving[:1] if job.extras else []
            return (yield from self.copy(resident, host, size, "upload", *arriving))
        if not self.mappings.is_pinned(target):  # the copy blocks, so it must not wait
            yield from self.until(self.lane.mark())
        return (yield from self.copy(host, resident, size, "download"))


class Moving(_Copy):
    def __init__(self, shared: Resources, lane: Lane, move: Move) -> None:
        super().__init__(shared, lane, move.run)
        self._source, self._target = move.source, move.target

    def perform(self) -> Steps[Measured]:
        target, *source = yield from self.addresses([self._target, *filter(None, [self._source])])
        gate = "zero" if not source else "download" if self._target.on_host else "upload"
        return (yield from self.copy(target, sum(source), self._target.size, gate))
