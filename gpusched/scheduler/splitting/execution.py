"""One split job, from its trials to the joining of its results."""

from collections import defaultdict
from itertools import chain, zip_longest
from math import isnan

from msgspec.structs import replace

from gpusched.errors import DataLost, HaloWritten, JobTimeout, OutOfMemory, Unavailable
from gpusched.protocol.jobs import WRITE
from gpusched.protocol.messages import Problem
from gpusched.protocol.splits import ShardTimes
from gpusched.ranges import Range
from gpusched.scheduler import blame, storage
from gpusched.scheduler.costs import Speeds
from gpusched.scheduler.runs import has_own_timeout
from gpusched.scheduler.splitting import crews
from gpusched.scheduler.splitting.choice import Choice
from gpusched.scheduler.splitting.crews import Halt, Steps, Tally
from gpusched.scheduler.splitting.description import Description, Operand
from gpusched.scheduler.splitting.privates import Privates
from gpusched.scheduler.splitting.shares import Dealer, Share
from gpusched.scheduler.state import Array, Crew, State, Worker

_TRIALS_A_SHARE = 8  # so that a trial's copy fits beside the share
_PASSING = (DataLost.__name__, Unavailable.__name__)  # a private copy went with its context


def run_split(
    state: State, crew: Crew, job: Description, choice: Choice, workers: list[Worker], tally: Tally
) -> Steps[None]:
    """It starts again for as long as the user's arrays are untouched."""
    for attempts_left in reversed(range(blame.MAX_ATTEMPTS)):
        attempt = _Attempt(state, crew, job, choice, workers)
        try:
            return (yield from attempt.run(tally))
        except Halt as halt:
            problem = halt.problem
        finally:
            attempt.privates.release()
        is_halo = problem.kind == HaloWritten.__name__
        is_mendable = job.merge_halo_writers() if is_halo else problem.kind in _PASSING
        choice.pace.writes_halo |= is_halo and is_mendable
        workers = [worker for worker in workers if worker.id in state.workers]
        if crew.task.failure:
            raise Halt(problem)
        is_intact = not (attempt.has_effects or any(array.lost for array, _ in job.arrays))
        if is_intact and problem.kind in _PASSING and not attempts_left:
            error = Unavailable(f"{job.kernel.name} lost a context {blame.MAX_ATTEMPTS} times.")
            raise Halt(Problem.of(error))
        if not (is_intact and is_mendable and attempts_left and workers):
            is_own = has_own_timeout(job.launch, job.user)
            raise Halt(
                _timeout_of(job) if is_own and problem.kind == JobTimeout.__name__ else problem
            )
        yield from crews.stand_down(state, crew)
        choice.forget_cut()
    return None


def _timeout_of(job: Description) -> Problem:
    return Problem.of(blame.timeout_error(job.kernel.name, job.launch.timeout))


class _Attempt:
    def __init__(
        self, state: State, crew: Crew, job: Description, choice: Choice, workers: list[Worker]
    ) -> None:
        self._state, self._crew, self._job, self._choice = state, crew, job, choice
        self._dealer: Dealer = choice.dealer(workers)
        self._is_checked, self.has_effects = choice.needs_check, False
        kernel = job.split.checked if self._is_checked else job.split.kernel
        self._launch = replace(job.launch, kernel=kernel, fixed=job.kept(next(state.ids)))
        self._spent: dict[int, float] = defaultdict(float)  # in kernels, by worker
        self.privates = Privates(state, crew, job)

    def run(self, tally: Tally) -> Steps[None]:
        state, crew, job, started = self._state, self._crew, self._job, self._state.now
        in_place = [operand for operand in job.operands if operand.is_in_place]
        if any(operand.part.rows for operand in in_place):
            self._check_room(in_place)
            if self._is_checked:
                yield from self._try_out()
            self._begin_effects([operand for operand in in_place if operand.part.rows])
        if any(operand.target and operand.part.rows for operand in job.operands):
            crew.task.tear()
        shards, printed = yield from self._run_shards()
        self.privates.join()
        yield from crews.all_news(crew)
        self.has_effects |= bool(in_place)
        crew.has_effects |= bool(in_place)
        crew.task.tear()
        self.privates.hand_over()
        downloads = yield from crews.all_news(crew)
        yield from crews.stand_down(state, crew)

        tally.add(shards, printed)
        tally.download += sum(news.measured.download for news in downloads)
        self._learn(state.now - started)

    def _check_room(self, written: list[Operand]) -> None:
        """Running out midway would leave them half written."""
        state, size = self._state, sum(each.part.size for each in written if each.array)
        workers = (state.workers.get(s.worker) for s in self._dealer.shares if s.start < s.end)
        room = sum(worker.memory_for(self._job.user) for worker in workers if worker)
        if size > max(room, state.host.memory):
            error = OutOfMemory(
                f"{self._job.kernel.name} writes {size:,} bytes of resident arrays. Its devices "
                f"hold {room:,}, and the host {state.host.memory:,} (spill_memory)."
            )
            raise Halt(Problem.of(error))

    def _try_out(self) -> Steps[None]:
        """On copies, so that a wrong declaration is found before it costs data."""
        rounds = list(zip_longest(*map(self._trials_of, self._dealer.shares)))
        for trials in rounds if self._launch.timeout else [chain(*rounds)]:
            for share, slices in filter(None, trials):
                self._add(share, slices, None)
            for news in (yield from crews.all_news(self._crew)):
                self._count_time(crews.times_of(news, 0, 0))
        self._spent.clear()

    def _trials_of(self, share: Share) -> list[tuple[Share, Range]]:
        """Any block may rightly write a halo, which needs another way to split, so then all run."""
        own, slices = range(share.start, share.end), self._job.slices
        if not self._job.halo_writers():
            return [(share, (i, i + 1)) for i in sorted({0, slices // 2, slices - 1}) if i in own]
        # Whole waves, or they would take longer than the job, and might pass its timeout.
        waves = max(len(own) // _TRIALS_A_SHARE // share.least, 1)
        job, worker = self._job, self._state.workers.get(share.worker)
        room = job.room_on(worker) if worker else 0
        fitting = room // 3 // max(job.bytes_a_slice(True) + job.bytes_a_slice(False), 1)
        size = max(min(waves * share.least, share.most, fitting), 1)
        return [(share, (first, min(first + size, share.end))) for first in own[::size]]

    def _count_time(self, times: ShardTimes) -> None:
        if self._launch.timeout and not isnan(times.kernel):
            self._spent[times.device] += times.kernel
            if self._spent[times.device] >= self._launch.timeout:
                raise Halt(_timeout_of(self._job))

    def _begin_effects(self, written: list[Operand]) -> None:
        self.has_effects = self._crew.has_effects = True
        for operand in written:
            if operand.array and operand.access == WRITE:
                storage.clear(operand.array)

    def _run_shards(self) -> Steps[tuple[list[ShardTimes], str]]:
        state, dealer, done = self._state, self._dealer, list[tuple[ShardTimes, str]]()
        while not dealer.is_done:
            for share in dealer.by_speed():
                while slices := dealer.deal(share, state.now):
                    share.under_way[self._add(share, slices, self.privates.of(share.worker))] = (
                        slices
                    )
            news = yield from crews.next_news(self._crew)
            times = crews.times_of(news, 0, 0)
            # The stages overlap. A worker's first upload also brings the arrays that it keeps.
            is_first = self._launch.fixed and not any(t.device == news.device for t, _ in done)
            seconds = max(times.kernel, times.download, 0.0 if is_first else times.upload)
            if worker := state.workers.get(news.device):
                seconds = max(seconds, self._job.crossing(worker, dealer.size_of(news.jobs[0])))
            self._count_time(times)
            if slices := dealer.finish(news.jobs[0], seconds, state.now):
                done.append((crews.times_of(news, *slices), news.measured.stdout))
        done.sort(key=lambda each: each[0].first)
        return [times for times, _ in done], "".join(stdout for _, stdout in done)

    def _add(self, share: Share, slices: Range, privates: dict[Operand, Array] | None) -> int:
        worker = self._state.workers.get(share.worker)
        devices = (share.worker,) if worker and worker.takes_jobs else self._job.launch.devices
        timeout = self._launch.timeout and self._launch.timeout - self._spent[share.worker]
        launch = replace(self._launch, devices=devices, timeout=timeout)
        made, speeds = self._job.shard(launch, slices, privates, self._is_checked), Speeds()
        if share.seconds:
            speeds.learn(share.worker, share.seconds * (slices[1] - slices[0]), 0.0)
        return crews.add(
            self._state, self._crew, made.job, made.launch, made.arrays, made.reaches, speeds
        )

    def _learn(self, elapsed: float) -> None:
        pace, slices = self._choice.pace, self._job.slices
        shares = [share for share in self._dealer.shares if share.done]
        is_typical = pace.seconds and not self._is_checked and len(self._crew.owner.crews) == 1
        overhead = (elapsed - max(share.spent for share in shares)) / len(shares)
        seconds = {share.worker: share.spent / share.done * slices for share in shares}
        pace.learn(seconds, overhead if is_typical else None)
        pace.is_verified |= self._is_checked
