"""Brings resident arrays to the worker that needs them, and spills others to make room."""

from gpusched.errors import DataLost, OutOfMemory
from gpusched.protocol import messages
from gpusched.protocol.messages import Problem
from gpusched.scheduler import contexts, endings, storage
from gpusched.scheduler.events import ToContext
from gpusched.scheduler.state import QUEUED, Array, Client, Context, Copy, Move, State, Task, Worker

_GONE = Problem.of(
    DataLost("A resident array was lost with its device. Fill it again with .set().")
)


def why_unreadable(task: Task) -> Problem | None:
    if not task.replaces_array:
        for array, _ in task.arrays:
            if array.lost or not (array.copies or array.is_zero):
                return array.lost or _GONE
    return None


def missing_bytes(task: Task, worker: Worker) -> int:
    return sum([array.charge for array in dict(task.arrays) if worker not in array.copies])


def is_at_hand(task: Task, context: Context) -> bool:
    """Whether its arrays are on the worker, or need no copying to be there."""
    for array, _ in task.arrays:
        copy = array.copies.get(context.worker)
        if copy is None:
            if not (array.is_zero or task.replaces_array):
                return False
        elif (move := copy.arriving) and (move.source or move.context is not context):
            return False
        if array.lost and not task.replaces_array:
            return False
    return True


def fetch(state: State, client: Client, task: Task, context: Context) -> None:
    """Start bringing what is missing. The worker has room for it."""
    worker = context.worker
    for array, _ in task.arrays:
        if worker in array.copies:
            continue
        if task.replaces_array:
            storage.allocate(state, array, worker)
        elif array.is_zero:
            _start(state, context, None, storage.allocate(state, array, worker), client, task)
        elif source := _reachable(state, array, worker):
            _start(state, context, source, storage.allocate(state, array, worker), client, task)
        elif state.host not in array.copies:
            for copy in array.copies.values():
                if not copy.arriving and isinstance(copy.store, Worker) and copy.store.up:
                    _spill(state, copy, copy.store, client, task)
                    break


def _reachable(state: State, array: Array, worker: Worker) -> Copy | None:
    arrived = [copy for copy in array.copies.values() if not copy.arriving]
    on_peers = [c for c in arrived if isinstance(c.store, Worker) and c.store.uuid in worker.peers]
    return next(iter(on_peers or [copy for copy in arrived if copy.store is state.host]), None)


def evict(state: State, worker: Worker, shortfall: int, client: Client, task: Task) -> None:
    """Free this many bytes, now or once spilled, from the arrays that were used longest ago."""
    needed, victims = dict(task.arrays), []
    for copy in worker.copies:
        if shortfall <= 0:
            break
        if copy.array not in needed:
            victims.append(copy)
            shortfall -= copy.array.charge
    for copy in victims:
        array = copy.array
        if copy.users or task.stage is not QUEUED:
            continue
        if storage.has_twin(copy) or array.is_zero or array.lost:
            storage.drop(state, copy)
        elif state.host not in array.copies:
            _spill(state, copy, worker, client, task)


def _spill(state: State, copy: Copy, worker: Worker, client: Client, task: Task) -> None:
    host, array = state.host, copy.array
    if host.used + array.charge > host.memory:
        for spare in list(host.copies):
            if not spare.users and storage.has_twin(spare):
                storage.drop(state, spare)
    if host.used + array.charge <= host.memory:
        context = contexts.context_for(state, worker, array.client.user, 0)
        if not context.closing:
            _start(state, context, copy, storage.allocate(state, array, host), client, task)
    elif not any(context.moves for context in state.contexts.values()):
        error = OutOfMemory(
            f"{endings.title(task)} needs a resident array of {array.charge:,} bytes moved to the "
            f"host, which has {host.memory - host.used:,} left for that (spill_memory_mib). "
            "Free some resident arrays."
        )
        endings.fail(state, client, task, Problem.of(error))


def _start(
    state: State, context: Context, source: Copy | None, target: Copy, client: Client, task: Task
) -> None:
    move = target.arriving = Move(next(state.ids), context, source, target, client, task)
    context.moves[move.id] = move
    for copy in filter(None, (source, target)):
        copy.users += 1
    order = messages.Move(move.id, source.home if source else None, target.home)
    state.actions.append(ToContext(context.id, order))


def settle(state: State, move: Move, has_arrived: bool) -> None:
    move.target.arriving = None
    if not has_arrived and storage.is_current(move.target):
        storage.drop(state, move.target)
    for copy in filter(None, (move.source, move.target)):
        storage.stop_using(state, copy)


def on_ended(state: State, move: Move, problem: Problem | None) -> None:
    settle(state, move, has_arrived=problem is None)
    if problem is None:
        return
    source = move.source.store if move.source else None
    if isinstance(source, Worker) and not move.target.home.on_host:
        move.context.worker.peers.discard(source.uuid)  # from now on, through the host
    else:
        endings.fail_when_stopped(state, move.client, move.task, problem)
