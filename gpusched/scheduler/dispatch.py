"""Serves the queues in turn, a run each, until no worker can take more."""

from collections import deque

from gpusched.protocol.jobs import TRANSFER
from gpusched.scheduler import contexts, endings, moves, placement, storage
from gpusched.scheduler.runs import may_follow, start_run
from gpusched.scheduler.splitting import turns
from gpusched.scheduler.state import QUEUED, Client, Context, Crew, QueueKey, State, Task, Worker


def dispatch(state: State) -> None:
    state.holding = False
    reserved: set[Worker] = set()  # getting ready for a job that was passed over
    passed: dict[QueueKey, None] = {}
    queues = state.queues
    while state.open and len(queues) > len(passed):
        key = next(key for key in queues if key not in passed) if passed else next(iter(queues))
        (client, place, _), queue = key, queues[key]
        if place == "split":
            is_served = bool(queue) and turns.serve(state, client, queue)
        elif isinstance(place, Context):
            is_served = _serve_followers(state, client, queue, place, reserved)
        else:
            is_served = _serve(state, client, queue, reserved)
        if not queue:
            del queues[key]
        elif is_served:
            queues.move_to_end(key)
        else:
            passed[key] = None


def _serve(state: State, client: Client, queue: deque[Task], reserved: set[Worker]) -> bool:
    """Whether the queue has moved."""
    while queue and queue[0].stage is not QUEUED:
        queue.popleft()
    if not queue:
        return False
    task = queue[0]
    if task.arrays and (problem := moves.why_unreadable(task)):
        endings.fail(state, client, task, problem)
        return True
    is_transfer = task.launch.kernel == TRANSFER and task.arrays and not isinstance(client, Crew)
    if is_transfer and not task.suspect and storage.is_sharded(task.arrays[0][0]):
        task.is_split = True
        state.enqueue(client, queue.popleft())
        return True
    if state.suspects.get(client.user) and not task.suspect:
        return False  # the user's contexts must empty for the suspects
    workers = placement.choose(state, client, queue, reserved)
    for worker in workers[: 1 if task.arrays else None]:
        if state.offences and _is_held_back(state, client, task, worker):
            continue
        if _make_room(state, client, task, worker):
            context = contexts.context_for(state, worker, client.user, task.launch)
            if task.arrays:
                moves.fetch(state, client, task, context)
            if task.stage is QUEUED and moves.is_at_hand(task, context):
                start_run(state, client, queue, context)
        if task.stage is not QUEUED:
            return True
    if workers and not _is_held_back(state, client, task, workers[0]):
        reserved.add(workers[0])
    return False


def _is_held_back(state: State, client: Client, task: Task, worker: Worker) -> bool:
    if worker.context_for(client.user, task.launch) or not contexts.must_wait_for_one(
        state, client.user
    ):
        return False
    state.holding = True
    return True


def _serve_followers(
    state: State, client: Client, queue: deque[Task], context: Context, reserved: set[Worker]
) -> bool:
    """One that cannot follow is dropped here, and is queued once it is no longer blocked."""
    worker = context.worker
    while queue and not (
        may_follow(queue[0], context) and _shortfall(client, queue[0], worker) <= 0
    ):
        queue.popleft()
    if (
        not queue
        or worker not in state.open
        or worker in reserved
        or state.suspects.get(client.user)
    ):
        return False
    if not placement.is_free_for(context, queue[0]) or placement.is_far_ahead(queue[0], worker):
        return False
    moves.fetch(state, client, queue[0], context)
    start_run(state, client, queue, context)
    return True


def _shortfall(client: Client, task: Task, worker: Worker) -> int:
    launch = task.launch
    context = worker.context_for(client.user, launch)
    needed = task.job.memory + (0 if context else launch.heap)
    if launch.fixed and not (context and launch.fixed.id in context.fixed):
        needed += launch.fixed.memory
    if task.arrays:
        needed += moves.missing_room(task, worker)
    return worker.used + needed - worker.memory


def _make_room(state: State, client: Client, task: Task, worker: Worker) -> bool:
    if _shortfall(client, task, worker) <= 0:
        return True
    launch = task.launch
    context = worker.context_for(client.user, launch)
    contexts.make_room(state, worker, context, launch.fixed.id if launch.fixed else None)
    moves.evict(state, worker, _shortfall(client, task, worker) - worker.passing, client, task)
    return task.stage is QUEUED and _shortfall(client, task, worker) <= 0
