"""Contexts: opened for a user's first job on a worker, and closed when they serve nobody."""

from gpusched.protocol.messages import ReleaseFixed
from gpusched.scheduler.events import CloseContext, OpenContext, ToContext
from gpusched.scheduler.state import Client, Context, State, Worker


def context_for(state: State, worker: Worker, user: int, heap: int) -> Context:
    if context := worker.contexts.get((user, heap)):
        return context
    for other in worker.contexts.values():
        if other.user == user and heap and other.heap and not (other.runs or other.moves):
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


def release_all_fixed(state: State, client: Client) -> None:
    for context in state.contexts.values():
        for fixed in [number for number, (owner, _) in context.fixed.items() if owner is client]:
            release_fixed(state, context, fixed)


def make_room(state: State, worker: Worker, keep: Context | None, keep_fixed: int | None) -> None:
    """Give up the heaps and the fixed arrays that no running job uses."""
    for context in worker.contexts.values():
        busy = {f.id for run in context.runs.values() if (f := run.tasks[0].launch.fixed)}
        for fixed in context.fixed.keys() - busy - {keep_fixed if context is keep else None}:
            release_fixed(state, context, fixed)
        if context.heap and not (context.runs or context.moves) and context is not keep:
            close(state, context)
