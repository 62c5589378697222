"""Whose turn it is: the user with the least *time*, which is GPU seconds over weight."""

from msgspec.structs import replace

from gpusched.protocol.jobs import TRANSFER
from gpusched.scheduler.state import (
    MIN_RUNS,
    QUEUED,
    WINDOW_SECONDS,
    Client,
    Context,
    Run,
    State,
    Task,
    Worker,
)

SLOW_SECONDS = WINDOW_SECONDS / MIN_RUNS  # from here on, one user's jobs may leave a slot free
_HEAD_START = 0.005
_LOADED_SECONDS = 200e-6  # with less to do, a context mostly waits for the host


def charge(state: State, run: Run) -> None:
    """As it starts. Time without a run earns no credit, whether the user was idle or stuck."""
    user, seconds = run.client.user, run.seconds
    _divide_time(state, run.context)
    if len(run.context.runs) == 1:
        run.context.unpaid = 0.0
    start = max(user.time, state.clock - _HEAD_START)
    state.clock, user.time = max(state.clock, start), start + seconds / user.quota.weight


def correct(state: State, run: Run, seconds: float) -> None:
    """As it ends, by what it really took. Timings overlap, so they may show more."""
    user, context = run.client.user, run.context
    _divide_time(state, context)
    seconds = min(seconds, context.unpaid)
    context.unpaid -= seconds
    user.seconds += seconds
    user.time += (seconds - run.seconds) / user.quota.weight
    is_alone = context.worker.runs <= len(context.runs) + 1
    if is_alone and len(state.waiting) <= user.is_waiting:  # using what nobody wanted is no debt
        state.clock = max(state.clock, user.time)


def _divide_time(state: State, changed: Context) -> None:
    """A card gives its contexts turns of equal length, which count in each other's timings."""
    worker = changed.worker
    elapsed, worker.divided = state.now - worker.divided, state.now
    rivals = [c for c in worker.contexts.values() if c is not changed and c.runs]
    loaded = [c for c in (changed, *rivals) if _is_loaded(c)] if rivals else ()
    for context in (changed, *rivals):
        context.unpaid += elapsed * context.share
        context.share = bool(context.runs) / (1 + len(loaded) - (context in loaded))


def _is_loaded(context: Context) -> bool:
    """It has enough to use its turns."""
    return sum([run.seconds for run in context.runs.values()]) > _LOADED_SECONDS


def gives_way(state: State, task: Task, worker: Worker) -> bool:
    """To a slow run of those who come first. Beside it, the job would take half of the device."""
    user, priority = task.user, task.launch.priority
    is_outranked = user.has_priorities and any(key[3] > priority for key in user.queues)
    for context in worker.contexts.values():
        if is_outranked if context.user is user else context.user.time < user.time:
            for run in context.runs.values():
                is_first = context.user is not user or run.tasks[0].launch.priority > priority
                if is_first and _is_slow(run) and state.now < worker.due + run.seconds:
                    state.holding = True  # it may turn out to be overdue
                    return True
    return False


def _is_slow(run: Run) -> bool:
    is_known = run.context.worker.id in run.tasks[0].speeds.seconds
    return is_known and len(run.tasks) == 1 and run.seconds > SLOW_SECONDS


def hurry_uploads(state: State, client: Client, task: Task) -> None:
    """`put` and `set` have no priority of their own, so they take that of a job that waits."""
    for earlier in task.earlier or ():
        if earlier.launch.kernel == TRANSFER and earlier.launch.priority < task.launch.priority:
            earlier.launch = replace(earlier.launch, priority=task.launch.priority)
            if earlier.stage is QUEUED:  # its place in the other queue is skipped
                client.user.suspects -= earlier.suspect
                state.enqueue(client, earlier)
