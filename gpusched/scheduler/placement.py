"""Which worker gets a queue's next job."""

from collections import deque
from itertools import islice

from gpusched.scheduler.state import MIN_RUNS, WINDOW_SECONDS, Client, Context, State, Task, Worker

UNTIMED_SECONDS = 0.01
_LONG_SECONDS = 0.01  # past this, the gap between two jobs no longer matters
_BUSY_SECONDS = 200e-6  # the least that waiting behind another job costs
_MOVE_SECONDS, _MOVE_BYTES_A_SECOND = 500e-6, 10e9
_CANDIDATES = 8  # open workers compared for one choice


def may_ever_run(task: Task, worker: Worker) -> bool:
    devices, loads = task.launch.devices, task.kernel.loads
    return (devices is None or worker.id in devices) and (loads is None or worker.target in loads)


def is_free_for(context: Context, task: Task) -> bool:
    """A suspect has its context to itself."""
    if context.closing:
        return False
    return not context.runs or not (
        task.suspect or next(iter(context.runs.values())).tasks[0].suspect
    )


def is_far_ahead(follower: Task, worker: Worker) -> bool:
    """One follower keeps a slow chain going. More would take the window from other chains."""
    for earlier in follower.earlier or ():
        is_slow = (earlier.speeds.on(worker.id) or UNTIMED_SECONDS) > WINDOW_SECONDS / MIN_RUNS
        if earlier.run and earlier.blockers and is_slow:
            return True
    return False


def choose(state: State, client: Client, queue: deque[Task], reserved: set[Worker]) -> list[Worker]:
    """The workers that should take the queue's first job now, by when they would finish it."""
    task = queue[0]
    speeds = task.speeds

    def suits(worker: Worker) -> bool:
        return worker.up and task.memory <= worker.memory and may_ever_run(task, worker)

    def finish(worker: Worker) -> float:
        # Work that is overdue may well take as long again.
        wait = max(abs(worker.due - state.now), _BUSY_SECONDS) if worker.runs else 0.0
        return wait + (speeds.on(worker.id) or UNTIMED_SECONDS) + _move_seconds(task, worker)

    able = [*islice((w for w in state.open if w not in reserved and suits(w)), _CANDIDATES)]
    if len(state.workers) == 1:
        return [worker for worker in able if _accepts(state, client, task, worker)]
    holders = [
        s for array, _ in task.arrays for s in array.copies if isinstance(s, Worker) and suits(s)
    ]
    able += [
        w for w in dict.fromkeys(holders) if w in state.open and w not in reserved and w not in able
    ]
    candidates = [worker for worker in able if _accepts(state, client, task, worker)]
    if task.replaces_array:  # spread new arrays, so that independent chains start apart
        return sorted(candidates, key=lambda w: (w not in holders, w.used / max(w.memory, 1)))
    candidates.sort(key=finish)

    # A slower worker takes a job only if the others could not empty the queue before it is done.
    fastest = state.workers.get(-1 if speeds.fastest is None else speeds.fastest)
    rivals = [worker for worker in (fastest, *holders) if worker and worker.runs and suits(worker)]
    if (
        not candidates
        or not rivals
        or (best := candidates[0]) is (rival := min(rivals, key=finish))
    ):
        return candidates
    others = speeds.rate - (1 / speeds.seconds[best.id] if best.id in speeds.seconds else 0)
    each = 1 / others if others > 1e-9 else speeds.on(rival.id) or UNTIMED_SECONDS
    if finish(best) > finish(rival) + (len(queue) - 1) * each:
        state.holding = True
        return []
    return candidates


def _move_seconds(task: Task, worker: Worker) -> float:
    absent = (array for array, _ in task.arrays if worker not in array.copies and not array.is_zero)
    return sum(_MOVE_SECONDS + array.size / _MOVE_BYTES_A_SECOND for array in absent)


def _accepts(state: State, client: Client, task: Task, worker: Worker) -> bool:
    context = worker.contexts.get((client.user, task.launch.heap))
    if context is None or not is_free_for(context, task):
        return context is None
    # A long job waits here, where it can still go to whichever worker comes free first.
    speeds = task.speeds
    seconds = speeds.on(worker.id)
    if seconds is None or (seconds > _LONG_SECONDS and speeds.mostly_computes):
        alike = sum(run.tasks[0].speeds is speeds for run in context.runs.values())
        return alike < (2 if len(state.workers) == 1 else 1)
    return True
