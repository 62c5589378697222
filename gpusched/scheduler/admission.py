"""What a client brings: jobs, kernels and plans."""

from gpusched.errors import Denied, Error, OutOfMemory, ProtocolError, Unavailable
from gpusched.protocol import messages
from gpusched.protocol.jobs import ARRAY, TRANSFER
from gpusched.protocol.kernels import Binary
from gpusched.protocol.messages import Problem
from gpusched.quotas import Quota
from gpusched.scheduler import endings, fairness, order, storage
from gpusched.scheduler.costs import Speeds
from gpusched.scheduler.events import ToClient
from gpusched.scheduler.placement import may_ever_run
from gpusched.scheduler.state import (
    QUEUED,
    Array,
    Client,
    Kernel,
    Slices,
    State,
    Task,
    User,
)
from gpusched.scheduler.stretches import Stretches

MAX_KERNELS, MAX_ARRAYS = 20_000, 1_000_000  # of one client, with its plans


def add_kernel(client: Client, number: int, binaries: dict[str, Binary]) -> None:
    infos = [binary.info for binary in binaries.values()]
    client.kernels[number] = client.kernels.get(number) or Kernel(
        infos[0].name,
        {target: [messages.Load(number, binary)] for target, binary in binaries.items()},
        # Jobs' printed lines could not be told apart, and a shard has the table to itself.
        runs_alone=any(info.prints or info.footprint for info in infos),
    )


def add_plan(state: State, client: Client, plan: messages.DefinePlan) -> messages.Answer:
    parts = [client.kernels.get(number) for number in {launch.kernel for launch in plan.launches}]
    loads = [part.loads for part in parts if part and part.loads and not part.plan]
    if len(loads) < len(parts) or plan.kernel in client.kernels:
        error = ProtocolError("A plan's kernel was not compiled through this client.")
        return messages.Refused.of(error, plan.request)
    if len(client.kernels) > MAX_KERNELS:
        refusal = Denied(f"A client may hold {MAX_KERNELS:,} kernels and plans.")
        return messages.Refused.of(refusal, plan.request)
    number = plan.kernel
    own = messages.LoadPlan(number, plan.launches, plan.steps)
    targets = set(state.targets).intersection(*loads)
    by_target = {t: [*(load for part in loads for load in part[t]), own] for t in targets}
    is_stepwise = any(step.extras and step.extras.split for step in plan.steps)
    is_stepwise |= any(launch.timeout for launch in plan.launches)
    client.kernels[number] = Kernel("The plan", by_target, True, own, is_stepwise)
    return messages.Planned(plan.request, number)


def admit(state: State, client: Client, submit: messages.Submit) -> None:
    tasks, launches = client.tasks, submit.launches
    if error := _refusal(state, client, submit):
        refused = [job.id for job in submit.jobs if job.id not in tasks]
        state.actions.append(ToClient(client.id, messages.Failed(refused, Problem.of(error))))
        return
    kernels = [client.kernels[launch.kernel] for launch in launches]
    queues = [
        state.queue((client, launch.devices, False, launch.priority), is_newcomer=not tasks)
        for launch in launches
    ]
    overheads = [launch.heap + (launch.fixed.memory if launch.fixed else 0) for launch in launches]
    client.user.jobs += len(submit.jobs)
    known_to_fit = [-1] * len(launches)
    known_speeds: dict[tuple[int, int], Speeds] = {}
    for job in submit.jobs:
        index, memory = job.launch, job.memory
        arrays: tuple[tuple[Array, int], ...] = ()
        if job.resident:
            arrays = tuple([(client.arrays[array], access) for _, array, access in job.resident])
            memory += sum([array.charge for array in dict(arrays)])
        launch, kernel = launches[index], kernels[index]
        if (speeds := known_speeds.get((index, memory))) is None:
            speeds = known_speeds[index, memory] = kernel.costs.speeds(launch, memory)
        memory += overheads[index]
        task = tasks[job.id] = Task(
            client.user, state.now, job, launch, kernel, speeds, memory, QUEUED, arrays
        )
        for array, access in arrays:
            array.holders += 1
            order.link(task, array.history, access)
        if job.extras:
            for array_id, start, end, access in job.extras.stretches:
                if not (stretches := client.stretches.get(array_id)):
                    stretches = client.stretches[array_id] = Stretches()
                order.link_stretch(task, stretches, start, end, access)
            if kernel.plan:
                task.slices = Slices(job.extras.repeat)
            task.is_split = kernel.is_stepwise or job.extras.split is not None

        if launch.priority > 0 and task.blockers:
            fairness.hurry_uploads(state, client, task)
        if task.failure:
            endings.pass_on(state, client, task, task.failure)
        elif task.is_split or (memory > known_to_fit[index] and why_unplaceable(state, task)):
            _admit_unfitting(state, client, task)
        else:
            known_to_fit[index] = max(memory, known_to_fit[index])
            if task.blockers:
                order.offer(state, client, task)
            else:
                queues[index].append(task)


def _admit_unfitting(state: State, client: Client, task: Task) -> None:
    """It need not fit a device if it runs in pieces."""
    task.is_split |= task.launch.kernel == TRANSFER and bool(task.arrays and state.workers)
    if not task.is_split and (error := why_unplaceable(state, task)):
        endings.fail(state, client, task, Problem.of(error))
    elif not task.blockers:
        state.enqueue(client, task)


def memory_for(task: Task) -> int:
    launch = task.launch
    resident = sum(storage.charge_for(array, task.reach(array)) for array in dict(task.arrays))
    return task.job.memory + resident + launch.heap + (launch.fixed.memory if launch.fixed else 0)


def _refusal(state: State, client: Client, submit: messages.Submit) -> Error | None:
    for launch in submit.launches:
        if launch.kernel not in client.kernels:
            return ProtocolError("The kernel was not compiled through this client.")
    launches, row = len(submit.launches), ARRAY.size
    ids: set[int] = set()
    for job in submit.jobs:
        if (
            job.launch >= launches
            or len(job.arrays) % row
            or job.id in ids
            or job.id in client.tasks
        ):
            return ProtocolError("A job is malformed, or has the id of another unfinished one.")
        ids.add(job.id)
        for _, array, _ in job.resident:
            if array not in client.arrays:
                return ProtocolError("A job's resident array has been freed.")
    if len(client.tasks) + len(ids) > state.max_jobs:
        return Denied(f"A client may have {state.max_jobs:,} unfinished jobs (max_queued_jobs).")
    user = client.user
    if user.jobs + len(ids) > user.quota.queued_jobs and _is_over_quota(state, client, len(ids)):
        return Denied(
            f"{user.name} may have {user.quota.queued_jobs:,} unfinished jobs (queued_jobs)."
        )
    return None


def _is_over_quota(state: State, client: Client, more: int) -> bool:
    """Detached items give way, since they can wait on disk. A lone client waits by itself."""
    user = client.user
    counted = user.jobs
    if not client.is_keepers:
        counted -= sum(
            len(c.tasks) for c in state.clients.values() if c.is_keepers and c.user is user
        )
    limit = client.credit if counted == len(client.tasks) else user.quota.queued_jobs
    return counted + more - limit > _running_calls(state, user)


def change_quota(state: State, user: User, quota: Quota) -> None:
    user.quota = quota
    credit = state.credit_of(user)
    for client in state.clients.values():
        if client.user is user:
            client.credit = max(client.credit, credit)
            state.actions.append(ToClient(client.id, messages.Credit(credit)))


def _running_calls(state: State, user: User) -> int:
    """Their callers may have seen them end, by their receipts."""
    own = (context for context in state.contexts.values() if context.user is user)
    return sum(run.tasks[0].job.receipt != 0 for each in own for run in each.runs.values())


def why_unplaceable(state: State, task: Task) -> Error | None:
    most = -1
    for worker in state.workers.values():
        if may_ever_run(task, worker):
            if task.memory <= worker.memory_for(task.user) or task.is_split:
                return None
            most = max(most, worker.memory_for(task.user))
    name = endings.title(task)
    if most < 0:
        return Unavailable(f"{name} can run on no working device. See client.devices().")
    quota = " (your device_memory quota)" * (most == task.user.quota.device_memory)
    return OutOfMemory(
        f"{name} needs {task.memory:,} bytes of device memory, and the largest device that can run "
        f"it has {most:,}{quota}. Run it on smaller pieces, or split it by gs.rows."
    )
