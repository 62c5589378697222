"""Which worker gets a queue's next job."""

from collections import deque
from functools import partial

from gpusched.scheduler.costs import MOVE_BYTES_A_SECOND, MOVE_SECONDS
from gpusched.scheduler.fairness import SLOW_SECONDS, gives_way
from gpusched.scheduler.moves import bytes_to_move
from gpusched.scheduler.state import (
    Client,
    Context,
    Crew,
    State,
    Task,
    User,
    Worker,
)

UNTIMED_SECONDS = 0.01
_LONG_SECONDS = 0.01  # past this, the gap between two jobs no longer matters
_CROSSINGS = 100  # nor past this many crossings to another machine
_BUSY_SECONDS = 200e-6  # the least that waiting behind another job costs
_CANDIDATES = 8  # open workers compared for one choice
# Workers that are getting ready for a job that was passed over, and against whom if not all.
Reserved = set[tuple[Worker, User | None]]


def is_reserved(reserved: Reserved, worker: Worker, user: User) -> bool:
    return bool(reserved) and ((worker, None) in reserved or (worker, user) in reserved)


def may_ever_run(task: Task, worker: Worker) -> bool:
    devices, loads = task.launch.devices, task.kernel.loads
    return (devices is None or worker.id in devices) and (loads is None or worker.target in loads)


def is_free_for(context: Context, task: Task) -> bool:
    """A suspect has its context to itself."""
    if context.closing or context.is_retiring:
        return False
    return not context.runs or not (
        task.suspect or next(iter(context.runs.values())).tasks[0].suspect
    )


def is_far_ahead(follower: Task, worker: Worker) -> bool:
    """One follower keeps a slow chain going. More would take the window from other chains."""
    for earlier in follower.earlier or ():
        is_slow = (earlier.speeds.on(worker.id) or UNTIMED_SECONDS) > SLOW_SECONDS
        if earlier.run and earlier.blockers and is_slow:
            return True
    return False


def choose(state: State, client: Client, queue: deque[Task], reserved: Reserved) -> list[Worker]:
    """The workers that should take the queue's first job now, by when they would finish it."""
    task, speeds = queue[0], queue[0].speeds
    if isinstance(client, Crew) and len(devices := task.launch.devices or ()) == 1:
        if not (worker := state.workers.get(devices[0])):  # its crew has chosen
            return []
        context = worker.context_for(client.user, task.launch)
        is_free = worker in state.open and (context is None or is_free_for(context, task))
        is_free = is_free and not is_reserved(reserved, worker, client.user)
        return [worker] if is_free and not gives_way(state, task, worker) else []
    able: list[Worker] = []
    holders: list[Worker] = []
    for worker in state.open:
        if not is_reserved(reserved, worker, client.user) and suits(task, worker):
            able.append(worker)
            if len(able) == _CANDIDATES:
                break
    for array, _ in task.arrays:
        stores = {copy.store: None for copy in array.copies}
        holders += [s for s in stores if isinstance(s, Worker) and suits(task, s)]
    if holders:
        able = [
            w
            for w in dict.fromkeys(able + holders)
            if w in state.open and not is_reserved(reserved, w, client.user)
        ]
    if (avoided := task.avoids) and has_other_card(state, task, avoided):
        able = [
            w for w in state.open if not is_reserved(reserved, w, client.user) and suits(task, w)
        ]
        return [w for w in able if not w.is_card_of(avoided) and _accepts(state, client, task, w)]
    candidates = [worker for worker in able if _accepts(state, client, task, worker)]
    if task.replaces_array:  # spread new arrays, so that independent chains start apart
        return sorted(candidates, key=lambda w: (w not in holders, w.used / max(w.memory, 1)))
    if not candidates or len(state.workers) == 1:
        return candidates
    finish = partial(_seconds_to_finish, state, task)
    if len(candidates) > 1:
        candidates.sort(key=finish)

    # A slower worker takes a job only if the others could not empty the queue before it is done.
    best, own = candidates[0], finish(candidates[0])
    others = speeds.rate - (1 / speeds.seconds[best.id] if best.id in speeds.seconds else 0)
    rest = (len(queue) - 1) * (
        1 / others if others > 1e-9 else speeds.on(best.id) or UNTIMED_SECONDS
    )
    if own > rest:
        fastest = state.workers.get(-1 if speeds.fastest is None else speeds.fastest)
        for rival in filter(None, (fastest, *holders)):
            is_sooner = rival.runs and suits(task, rival) and own > finish(rival) + rest
            if is_sooner and not gives_way(state, task, rival):
                state.holding = True
                return []
    return candidates


def suits(task: Task, worker: Worker) -> bool:
    return (
        worker.takes_jobs
        and task.memory <= worker.memory_for(task.user)
        and may_ever_run(task, worker)
    )


def has_other_card(state: State, task: Task, worker: Worker) -> bool:
    return any(suits(task, w) and not w.is_card_of(worker) for w in state.workers.values())


def _seconds_to_finish(state: State, task: Task, worker: Worker) -> float:
    # Work that is overdue may well take as long again.
    seconds = max(abs(worker.due - state.now), _BUSY_SECONDS) if worker.runs else 0.0
    if task.arrays and (size := bytes_to_move(task, worker)):
        stores = (copy.store for array, _ in task.arrays for copy in array.copies)
        others = (store for store in stores if isinstance(store, Worker) and store is not worker)
        seconds += MOVE_SECONDS + size / MOVE_BYTES_A_SECOND + worker.crossing(size)
        seconds += max((other.crossing(size) for other in others), default=0.0)
    return (
        seconds + worker.crossing(task.job.memory) + (task.speeds.on(worker.id) or UNTIMED_SECONDS)
    )


def _accepts(state: State, client: Client, task: Task, worker: Worker) -> bool:
    context, user = worker.context_for(client.user, task.launch), client.user
    is_contested = worker.runs > (len(context.runs) if context else 0) or user.has_priorities
    if is_contested and gives_way(state, task, worker):
        return False
    if context is None or not is_free_for(context, task):
        return context is None
    # A long job waits here, where it can still go to whichever worker comes free first.
    speeds = task.speeds
    seconds = speeds.on(worker.id)
    if seconds is None or (seconds > _LONG_SECONDS and speeds.mostly_computes):
        alike = sum(run.tasks[0].speeds is speeds for run in context.runs.values())
        is_far = seconds is not None and seconds < _CROSSINGS * worker.crossing(task.job.memory)
        is_only = len(state.workers) == 1 and not state.may_grow
        return alike < (2 if is_only or is_far else 1)
    return True
