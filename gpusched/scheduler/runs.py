"""Forms a run from the head of a queue, and sends it to a context."""

from collections import deque
from math import inf

from msgspec.structs import replace

from gpusched.protocol import messages
from gpusched.protocol.jobs import ARRAY, MAX_BATCH_JOBS, SMALL_BYTES, TRANSFER, WRITE, Launch
from gpusched.scheduler import endings, fairness, moves, order, storage
from gpusched.scheduler.costs import TINY_SECONDS
from gpusched.scheduler.events import ToContext
from gpusched.scheduler.placement import UNTIMED_SECONDS, may_ever_run
from gpusched.scheduler.state import (
    BLOCKED,
    QUEUED,
    RUNNING,
    Client,
    Context,
    Crew,
    Run,
    State,
    Task,
    User,
)

# Tiny jobs that are waiting anyway share a run, with its message, its copies and its events.
_BATCH_SECONDS, _BATCH_BYTES = 0.002, 32 << 20
_SLICE_SECONDS = 0.02


def may_follow(task: Task, context: Context) -> bool:
    if task.stage is not BLOCKED or task.unstarted or task.suspect or context.closing:
        return False
    for earlier in task.earlier or ():
        if (run := earlier.run) and (run.context is not context or run.id <= context.doubted):
            return False
    suits = _suits(task.launch, context) and may_ever_run(task, context.worker)
    return suits and moves.is_at_hand(task, context)


def _suits(launch: Launch, context: Context) -> bool:
    return launch.heap == context.heap and launch.debug == context.debug


def start_run(state: State, client: Client, queue: deque[Task], context: Context) -> None:
    """The first job has its memory and its arrays."""
    worker, first = context.worker, queue.popleft()
    is_following = first.stage is BLOCKED
    run = Run(next(state.ids), client, context, state.now)
    message = messages.Run(run.id, [], [], {}, [])
    indices: dict[int, int] = {}  # of the launches, by their identity
    if (fixed := first.launch.fixed) and fixed.id not in context.fixed:
        context.fixed[fixed.id] = client, fixed.memory
        worker.charge(client.user, fixed.memory)
    if first.suspect:
        client.user.suspects -= 1
    room = min(_BATCH_BYTES, worker.room_for(client.user))

    task, seconds = first, first.speeds.on(worker.id) or UNTIMED_SECONDS
    is_batch = first.speeds.seconds.get(worker.id, 1) <= TINY_SECONDS
    is_batch = is_batch and not first.suspect and _may_share(first, first)
    if type(client) is Crew and first.launch.kernel == TRANSFER:
        is_batch = False  # it counts each piece's time from a report of its own
    most = min(first.speeds.tiny_jobs, MAX_BATCH_JOBS)
    while True:
        job = task.job
        if (index := indices.get(id(task.launch))) is None:
            index = indices[id(task.launch)] = _add_launch(state, context, task, message)
        job.launch = index
        message.jobs.append(job)
        run.tasks.append(task)
        run.seconds += seconds
        run.memory += job.memory
        task.stage, task.run = RUNNING, run
        if task.arrays:
            _use_arrays(state, task, run, message)
        if task.later:
            order.on_started(state, client, task)

        if not (is_batch and queue) or len(run.tasks) >= most or run.seconds > _BATCH_SECONDS:
            break
        task = queue[0]
        seconds = task.speeds.seconds.get(worker.id, 1)
        if seconds > TINY_SECONDS or run.memory + task.job.memory > room:
            break
        if not _may_join(task, first, context, is_following):
            break
        queue.popleft()

    if first.slices:
        fitting = max(int(_SLICE_SECONDS / seconds), 1) if worker.id in first.speeds.seconds else 1
        run.repeat = message.repeat = min(first.slices.left, fitting)
        run.seconds *= run.repeat
        run.is_later_slice = first.slices.done > 0
    elif first.job.receipt and len(run.tasks) == 1 and not message.after:
        message.signs_as = worker.id  # nothing can now turn the run's success into a failure
    context.runs[run.id] = run
    worker.charge(client.user, run.memory)
    fairness.charge(state, run)
    worker.passing += run.memory
    worker.due = (worker.due if worker.runs else state.now) + run.seconds
    worker.backlog += run.seconds
    worker.runs += 1
    state.review(worker)
    state.actions.append(ToContext(context.id, message))
    if type(client) is Crew and client.task.failure:  # a cancelled plan is ending its repeat
        endings.stop(state, run, is_plans=True)


def _may_share(task: Task, first: Task) -> bool:
    """Kernels share a run with kernels, and small uploads with small uploads."""
    if first.launch.kernel != TRANSFER:
        return not task.kernel.runs_alone
    job = task.job
    if task.launch.kernel != TRANSFER or job.extras or len(job.arrays) != ARRAY.size:
        return False
    _, size, source, *_ = ARRAY.unpack(job.arrays)
    return bool(source and size <= SMALL_BYTES and job.resident)


def _may_join(task: Task, first: Task, context: Context, is_following: bool) -> bool:
    if not _may_share(task, first):
        return False
    if (launch := task.launch) is not first.launch:
        is_alike = (launch.fixed, launch.timeout) == (first.launch.fixed, first.launch.timeout)
        is_alike &= launch.priority == first.launch.priority and _suits(launch, context)
        if not is_alike or not may_ever_run(task, context.worker):
            return False
    for array, _ in task.arrays:
        copy = storage.find(array, context.worker, array.whole)
        if copy is None or copy.arriving or array.lost or not copy.valid.covers(0, array.size):
            return False
    return (
        may_follow(task, context)
        if is_following
        else task.stage is QUEUED and not (task.suspect or task.avoids)
    )


def has_own_timeout(launch: Launch, user: User) -> bool:
    """One that ends it before the user's quota does."""
    return 0 < launch.timeout <= (user.quota.running_time or inf)


def with_quota(task: Task) -> Launch:
    launch, most = task.launch, task.user.quota.running_time
    if most and not has_own_timeout(launch, task.user):
        return replace(launch, timeout=float(most))
    return launch


def _add_launch(state: State, context: Context, task: Task, message: messages.Run) -> int:
    """Gives its index in the message. The context gets the kernel first, if it lacks it."""
    launch, loads = with_quota(task), task.kernel.loads
    if launch.kernel not in context.kernels and loads:
        for load in loads[context.worker.target]:
            if load.kernel not in context.kernels:
                context.kernels.add(load.kernel)
                state.actions.append(ToContext(context.id, load))
    if launch not in message.launches:
        message.launches.append(launch)
    return message.launches.index(launch)


def _use_arrays(state: State, task: Task, run: Run, message: messages.Run) -> None:
    worker = run.context.worker
    for array, access in task.arrays:
        if not (copy := run.copies.get(array.id)):
            copy = storage.find(array, worker, task.reach(array))
            assert copy
            run.copies[array.id] = copy
            copy.users += 1
            worker.copies.move_to_end(copy)
            message.homes[array.id] = copy.home
            message.after += [move.id for move in copy.arriving]
        # A shard claims its bytes as it ends, since its neighbours may read them meanwhile.
        if access & WRITE and not task.reaches:
            array.lost = None  # only a job that replaces it gets this far with a lost array
            if len(array.copies) > 1 or access == WRITE:
                storage.claim(state, copy, array.whole)
    for earlier in task.earlier or ():
        if earlier.run and earlier.run is not run and earlier.run.id not in message.after:
            message.after.append(earlier.run.id)
