"""Which worker gets a queue's next job, and how many jobs go with it."""

from collections import deque
from itertools import islice

from gpusched.scheduler.costs import Speeds
from gpusched.scheduler.state import Client, Stage, State, Task, Worker

UNTIMED_SECONDS = 0.01
_LONG_SECONDS = 0.01  # past this, the gap between two jobs no longer matters
_BUSY_SECONDS = 200e-6  # the least that waiting behind another job costs
_CANDIDATES = 8  # open workers compared for one choice
_TINY_SECONDS = 100e-6
_BATCH_SECONDS, _BATCH_JOBS, _BATCH_BYTES = 0.002, 128, 8 << 20


def may_ever_run(client: Client, task: Task, worker: Worker) -> bool:
    launch = task.launch
    allowed = launch.devices is None or worker.id in launch.devices
    return allowed and worker.target in client.kernels[launch.kernel].binaries


def memory_needed(task: Task) -> int:
    launch = task.launch
    return task.job.memory + launch.heap + (launch.fixed.memory if launch.fixed else 0)


def choose(
    state: State, client: Client, queue: deque[Task], speeds: Speeds, reserved: set[Worker]
) -> list[Worker]:
    """The workers that should take the queue's first job now, by when they would finish it."""
    task = queue[0]
    needed = memory_needed(task)

    def suits(worker: Worker) -> bool:
        return worker.up and needed <= worker.memory and may_ever_run(client, task, worker)

    def finish(worker: Worker) -> float:
        # Work that is overdue may well take as long again.
        wait = max(abs(worker.due - state.now), _BUSY_SECONDS) if worker.runs else 0.0
        return wait + (speeds.on(worker.id) or UNTIMED_SECONDS)

    able = (w for w in state.open if w not in reserved and suits(w))
    candidates = [w for w in islice(able, _CANDIDATES) if _accepts(state, client, task, speeds, w)]
    if len(state.workers) == 1:
        return candidates
    fastest = state.workers.get(-1 if speeds.fastest is None else speeds.fastest)
    candidates.sort(key=finish)
    if not candidates or fastest is None or not fastest.runs or not suits(fastest):
        return candidates
    # A slow worker takes a job only if the others could not empty the queue before it is done.
    best = candidates[0]
    others = speeds.rate - 1 / speeds.seconds[best.id] if best.id in speeds.seconds else speeds.rate
    if best is not fastest and finish(best) > finish(fastest) + (len(queue) - 1) / max(
        others, 1e-9
    ):
        state.holding = True
        return []
    return candidates


def _accepts(state: State, client: Client, task: Task, speeds: Speeds, worker: Worker) -> bool:
    context = worker.contexts.get((client.user, task.launch.heap))
    if context is None:
        return True
    if context.closing:
        return False
    runs = context.runs.values()
    if not runs:
        return True
    if task.suspect or next(iter(runs)).tasks[0].suspect:
        return False
    # A long job waits here, where it can still go to whichever worker comes free first.
    seconds = speeds.on(worker.id)
    if seconds is None or (seconds > _LONG_SECONDS and speeds.mostly_computes):
        alike = sum(run.speeds is speeds for run in runs)
        return alike < (2 if len(state.workers) == 1 else 1)
    return True


def take_batch(queue: deque[Task], speeds: Speeds, worker: Worker) -> list[Task]:
    """The first job, and those like it that are waiting anyway, where they are tiny."""
    first = queue.popleft()
    batch, launch, memory = [first], first.launch, first.job.memory
    seconds = speeds.seconds.get(worker.id)
    if not queue or seconds is None or seconds > _TINY_SECONDS or first.suspect:
        return batch
    size = memory.bit_length()
    limit = min(
        _BATCH_JOBS,
        int(_BATCH_SECONDS / seconds),
        min(_BATCH_BYTES, worker.memory - worker.used - memory_needed(first)) >> size,
    )
    for task in islice(queue, max(limit - 1, 0)):
        if task.launch is not launch and task.launch != launch:
            break
        if task.stage is not Stage.QUEUED or task.suspect or task.job.memory.bit_length() != size:
            break
        batch.append(task)
    for _ in range(len(batch) - 1):
        queue.popleft()
    return batch
