"""Whether a job gains from being split, and each worker's share of it."""

from collections.abc import Container
from itertools import pairwise
from math import prod

from msgspec.structs import replace

from gpusched.protocol.jobs import Launch
from gpusched.scheduler import storage
from gpusched.scheduler.costs import MOVE_BYTES_A_SECOND, Cut, Pace
from gpusched.scheduler.splitting.description import Description, Operand
from gpusched.scheduler.splitting.shares import Dealer, Share, in_proportion
from gpusched.scheduler.state import State, Worker

_SHARD_SECONDS, _JOIN_SECONDS = 100e-6, 300e-6  # for each worker, until it has been measured
_WORTH_A_TRIAL = 10  # overheads: a shorter job runs unsplit once, since it may not fill a card
_PIPELINED_BYTES, _SHARD_BYTES = 16 << 20, (4 << 20, 64 << 20)
_DEPTH, _PIPELINE_DEPTH = 2, 4
_TOLERATED_IMBALANCE, _JOBS_TO_REPAY_A_MOVE = 0.08, 20


class Choice:
    def __init__(self, state: State, job: Description) -> None:
        self._state, self._job, costs = state, job, job.kernel.costs
        self.pace: Pace = costs.pace(job.split.key, costs.speeds(job.launch, job.memory))
        if self.pace.writes_halo:
            job.merge_halo_writers()
        self._resident = [o for o in job.operands if o.array and o.part.rows and o.part.size]
        self._cut: Cut | None = None  # that it keeps to
        self._leader: Operand  # whose cut that is

    @property
    def needs_check(self) -> bool:
        is_due = self._job.split.always_check or not self.pace.is_verified
        return is_due and any(operand.part.rows for operand in self._job.operands)

    def workers(self, targets: Container[str]) -> list[Worker]:
        """Empty where it should run unsplit."""
        job, devices, needed = self._job, self._job.launch.devices, self._job.bytes_on_each()
        able = [
            worker
            for _, worker in sorted(self._state.workers.items())
            if worker.target in targets and (devices is None or worker.id in devices)
            if needed < worker.memory_for(self._job.user)
        ]
        able = [worker for worker in able if worker.takes_jobs] or able
        if not (able and job.slices):
            return []
        if job.split.shards:
            return able[: min(job.split.shards, job.slices)]
        fitting = [worker for worker in able if job.memory <= worker.memory_for(self._job.user)]
        chosen = able if self._resident and not fitting else self._fastest(able)
        chosen = self._keep_cut(chosen, able) or chosen
        is_pipelined = job.bytes_a_slice(resident=False) * job.slices >= _PIPELINED_BYTES
        if len(chosen) > 1 or is_pipelined or self.needs_check or not fitting:
            return chosen
        self.pace.note_unsplit()
        return []

    def unsplit(self) -> Launch:
        """For the devices that are not known to be far slower than the best."""
        launch, known = self._job.launch, self.pace.seconds
        able = [
            w
            for w in self._state.workers.values()
            if w.takes_jobs and w.memory_for(self._job.user) >= self._job.memory
        ]
        able = [w for w in able if launch.devices is None or w.id in launch.devices]
        best = min((known[w.id] for w in able if w.id in known), default=0.0)
        fast = tuple(w.id for w in able if known.get(w.id, 0) <= 1.5 * best + self.pace.overhead)
        return replace(launch, devices=fast) if len(fast) < len(able) else launch

    def forget_cut(self) -> None:
        self._cut = None
        self._resident = [operand for operand in self._resident if operand.part.rows]

    def dealer(self, workers: list[Worker]) -> Dealer:
        job, known = self._job, self.pace.seconds
        is_settled = all(worker.id in known for worker in workers)
        is_fixed = bool(self._cut or job.has_extras or (self._resident and is_settled))
        largest = job.slices
        if shards := min(job.split.shards, job.slices):
            largest, is_fixed = -(-job.slices // shards), True
            counts = in_proportion(-(-job.slices // largest), [1.0] * len(workers))
            borders = [min(count * largest, job.slices) for count in counts]
        elif self._cut:
            borders = self._borders_of(self._cut)
        else:
            borders = in_proportion(job.slices, [1 / self._seconds(worker) for worker in workers])
        if is_fixed and len(workers) > 1:
            self._remember(workers, borders)
        shares = [
            self._share(worker, start, end, largest, len(workers))
            for worker, (start, end) in zip(workers, pairwise(borders), strict=True)
        ]
        depth = _PIPELINE_DEPTH if job.bytes_a_slice(resident=False) else _DEPTH
        if job.launch.timeout:
            depth = 1  # so that each shard knows how much time is left
        return Dealer(shares, depth, is_fixed)

    def _share(self, worker: Worker, start: int, end: int, most: int, workers: int) -> Share:
        job, launch = self._job, self._job.launch
        moving, staying = job.bytes_a_slice(resident=False), job.bytes_a_slice(resident=True)
        slice_threads = prod(launch.grid + launch.block) // job.slices
        wave = max(min(worker.threads // slice_threads, -(-job.slices // workers)), 1)
        if moving:
            size = min(max(moving * (end - start) // 8, _SHARD_BYTES[0]), _SHARD_BYTES[1])
            most = min(most, max(size // moving, wave))
        room = job.room_on(worker)
        if moving or staying * (end - start) > 0.85 * room:
            most = min(most, max(room // (_PIPELINE_DEPTH + 1) // max(moving + staying, 1), 1))
        seconds = self.pace.seconds.get(worker.id)
        return Share(worker.id, start, end, seconds and seconds / job.slices, wave, most)

    def _seconds(self, worker: Worker) -> float:
        """An untried worker is taken to be the fastest, so that it gets tried."""
        seconds = self.pace.seconds.get(worker.id) or min(self.pace.seconds.values(), default=1.0)
        return max(seconds, self._job.crossing(worker, self._job.slices))

    def _fastest(self, able: list[Worker]) -> list[Worker]:
        pace, slices = self.pace, self._job.slices
        joins = (o for o in self._job.operands if o.is_private)
        least = _SHARD_SECONDS + sum(
            _JOIN_SECONDS + o.part.size / MOVE_BYTES_A_SECOND for o in joins
        )
        pace.overhead = max(pace.overhead, least)
        ranked = sorted(able, key=lambda w: self._seconds(w) + w.latency)[:slices]
        if not pace.seconds:
            return ranked
        # Either may be too high: shards may not fill a card, and the whole was timed only once.
        each = sum(o.part.size for o in self._job.operands if not (o.part.rows or o.array))
        joined = sum(o.part.size for o in self._job.operands if o.is_private)
        best = min([self._seconds(ranked[0]), *pace.whole.seconds.values()])
        best += min(worker.crossing(each) for worker in ranked)
        count, rate, farthest = 1, 0.0, 0.0
        for number, worker in enumerate(ranked, 1):
            rate += 1 / self._seconds(worker)
            seconds = max(1 / rate, self._seconds(worker) / slices) + number * pace.overhead
            farthest = max(farthest, worker.crossing(each + joined))
            if number > 1 and seconds + farthest < best:
                best, count = seconds + farthest, number
        if (
            not pace.whole.seconds
            and best < _WORTH_A_TRIAL * pace.overhead
            and not self.needs_check
        ):
            count = 1
        return sorted(ranked[:count], key=lambda worker: worker.id)

    def _keep_cut(self, chosen: list[Worker], able: list[Worker]) -> list[Worker] | None:
        """The workers that have the resident rows already, unless moving those would pay."""
        self._cut, by_id = None, {worker.id: worker for worker in able}
        ideal = 1 / sum(1 / self._seconds(worker) for worker in chosen) if self.pace.seconds else 0
        for operand in self._resident:
            array = operand.array
            if not (array and (cut := array.cut) and by_id.keys() >= set(cut.workers)):
                continue
            workers = [by_id[number] for number in cut.workers]
            if cut.maker is not self._job.kernel.costs and ideal < 2 * cut.seconds:
                is_kept = storage.is_sharded(array)
            else:
                is_kept = len(chosen) > 1 and self._is_even_enough(cut, workers, ideal, operand)
            if is_kept:
                self._cut, self._leader = cut, operand
                return workers
        return None

    def _is_even_enough(self, cut: Cut, workers: list[Worker], ideal: float, of: Operand) -> bool:
        self._leader, slices = of, self._job.slices
        sizes = (end - start for start, end in pairwise(self._borders_of(cut)))
        longest = max(
            self._seconds(w) * size / slices for w, size in zip(workers, sizes, strict=True)
        )
        size = self._job.bytes_a_slice(resident=True) * slices
        moving = size / MOVE_BYTES_A_SECOND + max(worker.crossing(size) for worker in workers)
        return longest - ideal <= max(_TOLERATED_IMBALANCE * ideal, moving / _JOBS_TO_REPAY_A_MOVE)

    def _borders_of(self, cut: Cut) -> list[int]:
        part, slices = self._leader.part, self._job.slices
        assert part.rows
        inner = (round((f * part.size - part.rows.first) / part.rows.stride) for f in cut.borders)
        return [0, *(min(max(border, 0), slices) for border in inner), slices]

    def _remember(self, workers: list[Worker], borders: list[int]) -> None:
        numbers, cut = tuple(worker.id for worker in workers), self._cut
        seconds = 1 / sum(1 / self._seconds(w) for w in workers) if self.pace.seconds else 0.0
        maker = (cut.maker, cut.seconds) if cut else (self._job.kernel.costs, seconds)
        for operand in self._resident:
            rows, size = operand.part.rows, operand.part.size
            assert rows
            assert operand.array
            fractions = tuple((rows.first + b * rows.stride) / size for b in borders[1:-1])
            operand.array.cut = Cut(numbers, fractions, *maker)
