"""Contexts: opened for a user's first job on a worker, and what becomes of their jobs if lost."""

from gpusched.errors import DataLost, KernelFault, Unavailable
from gpusched.protocol.messages import Problem, ReleaseFixed
from gpusched.scheduler import jobs
from gpusched.scheduler.events import CloseContext, ContextLost, OpenContext, ToContext
from gpusched.scheduler.state import Client, Context, Run, State, Task, Worker

_MAX_ATTEMPTS = 4


def context_for(state: State, worker: Worker, user: int, heap: int) -> Context:
    if context := worker.contexts.get((user, heap)):
        return context
    for other in worker.contexts.values():
        if other.user == user and heap and other.heap and not other.runs:
            close(state, other)
    context = Context(next(state.ids), worker, user, heap)
    worker.contexts[user, heap] = state.contexts[context.id] = context
    worker.used += heap
    state.actions.append(OpenContext(context.id, worker.id, user))
    return context


def close(state: State, context: Context) -> None:
    if not context.closing:
        context.closing = True
        state.actions.append(CloseContext(context.id))


def close_if_abandoned(state: State, context: Context) -> None:
    """Nobody waits for what it runs, and only a kill stops a kernel."""
    if context.runs and not any(run.client.present for run in context.runs.values()):
        close(state, context)


def release_fixed(state: State, context: Context, fixed: int) -> None:
    context.worker.used -= context.fixed.pop(fixed)[1]
    state.actions.append(ToContext(context.id, ReleaseFixed(fixed)))


def make_room(state: State, worker: Worker, keep: Context | None, keep_fixed: int | None) -> None:
    """Give up what the worker holds for no running job."""
    for context in worker.contexts.values():
        busy = {f.id for run in context.runs.values() if (f := run.tasks[0].launch.fixed)}
        for fixed in context.fixed.keys() - busy - {keep_fixed if context is keep else None}:
            release_fixed(state, context, fixed)
        if context.heap and not context.runs and context is not keep:
            close(state, context)


def settle(state: State, worker: Worker, run: Run) -> None:
    worker.used -= run.memory
    worker.runs -= 1
    worker.backlog = worker.backlog - run.seconds if worker.runs else 0.0
    worker.due = state.now + worker.backlog
    state.review(worker)


def on_lost(state: State, event: ContextLost) -> None:
    """A fault surfaces late, so each job in flight is a suspect until it has run alone."""
    if not (context := state.contexts.pop(event.context, None)):
        return
    worker = context.worker
    del worker.contexts[context.user, context.heap]
    worker.used -= context.heap + sum(size for _, size in context.fixed.values())
    alone = sum(len(run.tasks) for run in context.runs.values()) == 1
    for run in reversed(context.runs.values()):
        settle(state, worker, run)
        again = []
        for task in run.tasks:
            if error := _verdict(run.client, task, event, alone):
                jobs.fail(state, run.client, [task], Problem.of(error))
            else:
                task.suspect |= event.faulted
                again.append(task)
        jobs.requeue(state, run.client, again)


def _verdict(client: Client, task: Task, event: ContextLost, alone: bool) -> Exception | None:
    name = jobs.title(client, task.launch)
    if event.faulted and alone:
        return KernelFault(f"{name} crashed: {event.reason}")
    if task.job.extras and task.job.extras.reads_what_it_writes:
        return DataLost(
            f"{name} was updating a client.empty array when its context ended, so the array may "
            f"be half written. Fill it again. The cause: {event.reason}"
        )
    if task.attempt >= _MAX_ATTEMPTS or not client.present:
        return Unavailable(f"{name} lost its context {task.attempt} times, last: {event.reason}")
    return None
