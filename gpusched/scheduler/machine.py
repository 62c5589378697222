"""The scheduler's one entry point: an event in, actions out."""

from gpusched.protocol import messages
from gpusched.protocol.messages import Problem
from gpusched.scheduler import contexts, events, jobs, runs
from gpusched.scheduler.state import Client, Kernel, Stage, State, Worker


def step(state: State, event: events.Event, now: float) -> list[events.Action]:
    state.now = now
    match event:
        case events.ClientSent():
            _on_message(state, state.clients[event.client], event)
        case events.RunEnded():
            runs.on_ended(state, event)
        case events.ContextLost():
            contexts.on_lost(state, event)
        case events.KernelBuilt():
            name = next(iter(event.binaries.values())).info.name
            state.clients[event.client].kernels[event.kernel] = Kernel(name, event.binaries)
        case events.ClientJoined():
            state.clients[event.client] = Client(event.client, event.user)
        case events.ClientLeft():
            _on_client_left(state, state.clients.pop(event.client))
        case events.WorkerReady():
            worker = state.workers[event.worker] = Worker(event.worker, event.target, event.memory)
            state.review(worker)
        case events.WorkerLost():
            _on_worker_lost(state, event)
    runs.dispatch(state)
    actions, state.actions = state.actions, []
    return actions


def _on_message(state: State, client: Client, event: events.ClientSent) -> None:
    match message := event.message:
        case messages.Submit():
            jobs.admit(state, client, message)
        case messages.Cancel():
            jobs.cancel(state, client, message.jobs)
            state.actions.append(events.ToClient(client.id, messages.Acknowledged(message.request)))
        case messages.ReleaseKernel():
            # A client holds a kernel while it has jobs, so only a faulty one is ignored here.
            if not any(task.launch.kernel == message.kernel for task in client.tasks.values()):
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
    client.present = False
    jobs.cancel(state, client, list(client.tasks))
    for kernel in list(client.kernels):
        _release_kernel(state, client, kernel)
    user_stays = any(other.user == client.user for other in state.clients.values())
    for context in state.contexts.values():
        if context.user == client.user:
            for fixed in [f for f, (owner, _) in context.fixed.items() if owner is client]:
                contexts.release_fixed(state, context, fixed)
            (contexts.close_if_abandoned if user_stays else contexts.close)(state, context)


def _on_worker_lost(state: State, event: events.WorkerLost) -> None:
    if not (worker := state.workers.get(event.worker)):
        return
    worker.up = False
    for context in list(worker.contexts.values()):
        contexts.on_lost(state, events.ContextLost(context.id, False, "its worker died."))
    state.review(worker)
    if event.returning:
        return
    del state.workers[worker.id]
    for client in state.clients.values():
        for task in list(client.tasks.values()):
            waiting = task.stage in (Stage.QUEUED, Stage.BLOCKED)
            if waiting and (error := jobs.why_unplaceable(state, client, task)):
                jobs.fail(state, client, [task], Problem.of(error))
