"""Sends queued jobs to contexts, and takes their results back."""

from collections import deque

from gpusched.protocol import messages
from gpusched.scheduler import contexts, jobs, placement
from gpusched.scheduler.costs import Speeds
from gpusched.scheduler.events import RunEnded, ToClient, ToContext
from gpusched.scheduler.state import Client, Run, Stage, State, Task, Worker


def dispatch(state: State) -> None:
    """Serve the queues in turn, a run each, until no worker can take more."""
    state.holding = False
    reserved: set[Worker] = set()  # emptying for a job that needs their memory
    passed = []
    while state.open and state.queues:
        key, queue = state.queues.popitem(last=False)
        while queue and queue[0].stage is not Stage.QUEUED:
            queue.popleft()
        if queue and not _serve(state, key[0], queue, reserved):
            passed.append((key, queue))
        elif queue:
            state.queues[key] = queue
    for key, queue in reversed(passed):
        state.queues[key] = queue
        state.queues.move_to_end(key, last=False)


def _serve(state: State, client: Client, queue: deque[Task], reserved: set[Worker]) -> bool:
    task = queue[0]
    if state.suspects.get(client.user) and not task.suspect:
        return False  # the user's contexts must empty for the suspects
    speeds = client.kernels[task.launch.kernel].costs.speeds(task.launch, task.job.memory)
    workers = placement.choose(state, client, queue, speeds, reserved)
    for worker in workers:
        if _has_memory(state, client, task, worker):
            _start(state, client, queue, speeds, worker)
            return True
    reserved.update(workers[:1])
    return False


def _has_memory(state: State, client: Client, task: Task, worker: Worker) -> bool:
    needed, fixed = placement.memory_needed(task), task.launch.fixed
    if context := worker.contexts.get((client.user, task.launch.heap)):
        needed -= context.heap + (fixed.memory if fixed and fixed.id in context.fixed else 0)
    if worker.used + needed > worker.memory:
        contexts.make_room(state, worker, context, fixed.id if fixed else None)
    return worker.used + needed <= worker.memory


def _start(
    state: State, client: Client, queue: deque[Task], speeds: Speeds, worker: Worker
) -> None:
    launch = queue[0].launch
    binary = client.kernels[launch.kernel].binaries[worker.target]
    # What a kernel prints can be told apart only if its jobs run one at a time.
    tasks = [queue.popleft()] if binary.info.prints else placement.take_batch(queue, speeds, worker)
    context = contexts.context_for(state, worker, client.user, launch.heap)
    if launch.kernel not in context.kernels:
        context.kernels.add(launch.kernel)
        state.actions.append(ToContext(context.id, messages.Load(launch.kernel, binary)))
    if launch.fixed and launch.fixed.id not in context.fixed:
        context.fixed[launch.fixed.id] = client, launch.fixed.memory
        worker.used += launch.fixed.memory

    memory = 0
    for task in tasks:
        task.stage = Stage.RUNNING
        memory += task.job.memory
    if tasks[0].suspect:
        state.suspects[client.user] -= 1
    seconds = (speeds.on(worker.id) or placement.UNTIMED_SECONDS) * len(tasks)
    run = next(state.ids)
    context.runs[run] = Run(client, tasks, speeds, seconds, memory)
    worker.used += memory
    worker.due = (worker.due if worker.runs else state.now) + seconds
    worker.backlog += seconds
    worker.runs += 1
    state.review(worker)
    state.actions.append(ToContext(context.id, messages.Run(run, launch, [t.job for t in tasks])))


def on_ended(state: State, event: RunEnded) -> None:
    context, ran = state.contexts.get(event.context), event.message
    if context is None or not (run := context.runs.pop(ran.run, None)):
        return
    worker, client = context.worker, run.client
    contexts.settle(state, worker, run)
    if ran.measured:
        run.speeds.learn(worker.id, ran.measured, len(run.tasks))
        jobs.finish(state, client, run.tasks)
        if client.present:
            finished = messages.Finished([t.job.id for t in run.tasks], worker.id, ran.measured)
            state.actions.append(ToClient(client.id, finished))
    elif ran.problem:
        jobs.fail(state, client, run.tasks, ran.problem)
    contexts.close_if_abandoned(state, context)
