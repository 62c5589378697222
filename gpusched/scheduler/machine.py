"""The scheduler's one entry point: an event in, actions out."""

from gpusched.errors import DataLost, Denied
from gpusched.protocol import messages
from gpusched.protocol.jobs import TRANSFER
from gpusched.protocol.messages import Cause, Problem
from gpusched.scheduler import (
    admission,
    blame,
    contexts,
    endings,
    events,
    results,
    retiring,
    storage,
)
from gpusched.scheduler.dispatch import dispatch
from gpusched.scheduler.splitting import crews
from gpusched.scheduler.state import RUNNING, Client, Crew, Kernel, State, User, Worker

_RESTARTED = Problem.of(
    DataLost(
        "A resident array was lost when the daemon, or its gateway, restarted. Fill it again with "
        ".set()."
    )
)


def step(state: State, event: events.Event, now: float) -> list[events.Action]:
    state.now = now
    match event:
        case events.ClientSent():
            _on_message(state, state.clients[event.client], event.message)
        case events.RunEnded() if context := state.contexts.get(event.context):
            results.on_ran(state, context, event.message)
        case events.RunSigned():
            state.contexts[event.context].runs[event.run].is_signed = True
        case events.ContextLost():
            blame.on_lost(state, event)
        case events.KernelBuilt():
            admission.add_kernel(state.clients[event.client], event.kernel, event.binaries)
        case events.ClientJoined():
            transfer = Kernel("A resident array's copy", None, runs_alone=True)
            user = state.users.setdefault(event.user, User(event.user, event.quota))
            user.clients += 1
            state.clients[event.client] = Client(
                event.client,
                user,
                kernels={TRANSFER: transfer},
                is_keepers=event.is_keepers,
                credit=state.max_jobs if event.is_resuming else state.credit_of(user),
            )
        case events.QuotaChanged():
            admission.change_quota(state, state.users[event.user], event.quota)
            _fail_unplaceable(state)
        case events.WorkerDrained() if worker := state.workers.get(event.worker):
            worker.is_drained = event.is_drained
            _release_crews_from(state, worker)
            retiring.review(state, worker)
        case events.Tick():
            for worker in state.workers.values():
                retiring.review(state, worker)
        case events.ClientLeft():
            _on_client_left(state, state.clients.pop(event.client))
        case events.WorkerReady():
            _on_worker_ready(state, event)
        case events.WorkerLost() if worker := state.workers.get(event.worker):
            _on_worker_lost(state, worker, event)
        case events.WorkerQuarantined() if worker := state.workers.get(event.worker):
            _take_down(state, worker, event.is_memory_bad)
    dispatch(state)
    while state.stirred:
        crews.advance(state)
        dispatch(state)
    actions, state.actions = state.actions, []
    return actions


def _on_message(state: State, client: Client, message: messages.ForScheduler) -> None:
    match message:
        case messages.Submit():
            admission.admit(state, client, message)
        case messages.CreateArray() if len(client.arrays) >= admission.MAX_ARRAYS:
            error = Denied(f"A client may hold {admission.MAX_ARRAYS:,} resident arrays.")
            state.actions.append(events.ToClient(client.id, messages.Refused.of(error)))
        case messages.CreateArray() if message.array not in client.arrays:
            array = storage.new_array(client, message.array, message.size, message.guard)
            array.lost = _RESTARTED if message.is_lost else None
            client.arrays[array.id] = array
        case messages.ReleaseArray():
            client.stretches.pop(message.array, None)
            if released := client.arrays.pop(message.array, None):
                storage.let_go(state, released)
        case messages.DefinePlan():
            answer = admission.add_plan(state, client, message)
            state.actions.append(events.ToClient(client.id, answer))
        case messages.Cancel():
            endings.cancel(state, client, message.jobs, message.stops_running)
            state.actions.append(events.ToClient(client.id, messages.Acknowledged(message.request)))
        case messages.FailureSeen() if failure := client.failures.get(message.cause):
            failure.is_seen = True
        case messages.ReleaseKernel():
            # A client holds a kernel until its jobs have ended, or it has seen their receipts.
            tasks = (task for task in client.tasks.values() if not (task.run and task.job.receipt))
            if not any(task.launch.kernel == message.kernel for task in tasks):
                _release_kernel(state, client, message.kernel)
        case messages.ReleaseFixed():
            for context in state.contexts.values():
                if context.fixed.get(message.fixed, (None,))[0] is client:
                    contexts.release_fixed(state, context, message.fixed)


def _release_kernel(state: State, client: Client, kernel: int) -> None:
    if client.kernels.pop(kernel, None):
        for context in state.contexts.values():
            if kernel in context.kernels:
                context.kernels.remove(kernel)
                state.actions.append(events.ToContext(context.id, messages.ReleaseKernel(kernel)))


def _on_client_left(state: State, client: Client) -> None:
    for leaving in (client, *client.crews.values()):
        leaving.present = False
    endings.cancel(state, client, list(client.tasks))
    for kernel in list(reversed(client.kernels)):
        _release_kernel(state, client, kernel)
    for array in client.arrays.values():
        storage.let_go(state, array)
    for store in (state.host, *state.workers.values()):
        storage.close_empty_slabs(state, store, client)
    client.user.clients -= 1
    contexts.release_all_fixed(state, client)
    for context in state.contexts.values():
        if context.user is client.user:
            (contexts.close_if_abandoned if client.user.clients else contexts.close)(state, context)


def _on_worker_ready(state: State, event: events.WorkerReady) -> None:
    """One that returns keeps its ledger, since its resident arrays have outlived it."""
    worker = state.workers.setdefault(event.worker, Worker(0, id=event.worker))
    worker.memory, worker.target, worker.uuid = event.memory, event.target, event.uuid
    worker.peers, worker.threads = {*event.peers}, event.threads
    worker.latency, worker.byte_seconds = event.latency, event.byte_seconds
    worker.max_contexts, worker.is_drained = event.max_contexts, event.is_drained
    worker.up, worker.losses = True, 0
    state.targets.add(event.target)
    state.review(worker)


def _all_crews(state: State) -> list[Crew]:
    return [crew for client in state.clients.values() for crew in client.crews.values()]


def _release_crews_from(state: State, worker: Worker) -> None:
    state.review(worker)
    for crew in _all_crews(state):
        for task in crew.tasks.values():
            if task.launch.devices == (worker.id,):
                endings.send_elsewhere(crew, task, worker)


def _take_down(state: State, worker: Worker, loses_memory: bool) -> None:
    worker.up = False
    _release_crews_from(state, worker)
    if loses_memory:
        for context in worker.contexts.values():
            contexts.close(state, context)
        for copy in list(worker.copies):
            storage.drop(state, copy)
            storage.note_if_gone(copy.array)


def _on_worker_lost(state: State, worker: Worker, event: events.WorkerLost) -> None:
    worker.up = False
    for context in list(worker.contexts.values()):
        blame.on_lost(state, events.ContextLost(context.id, Cause.UNKNOWN, "its worker died."))
    _take_down(state, worker, event.loses_memory or not event.returning)
    if event.returning:
        return
    del state.workers[worker.id]
    _fail_unplaceable(state)


def _fail_unplaceable(state: State) -> None:
    for client in (*state.clients.values(), *_all_crews(state)):
        for task in list(client.tasks.values()):
            if task.stage is not RUNNING and (error := admission.why_unplaceable(state, task)):
                endings.fail(state, client, task, Problem.of(error))
