"""A job's life outside a run: admitted, queued, queued again, ended."""

from concurrent.futures import CancelledError

from gpusched.errors import Denied, OutOfMemory, ProtocolError, Unavailable
from gpusched.protocol.jobs import Launch
from gpusched.protocol.messages import Failed, Problem, Submit
from gpusched.scheduler.events import ToClient
from gpusched.scheduler.placement import may_ever_run, memory_needed
from gpusched.scheduler.state import Client, Stage, State, Task


def title(client: Client, launch: Launch) -> str:
    kernel = client.kernels.get(launch.kernel)
    name = kernel.name if kernel else "a kernel"
    return f"{name} ({launch.name})" if launch.name else name


def admit(state: State, client: Client, submit: Submit) -> None:
    launch, tasks = submit.launch, client.tasks
    if error := _refusal(state, client, submit):
        refused = [job.id for job in submit.jobs if job.id not in tasks]
        state.actions.append(ToClient(client.id, Failed(refused, Problem.of(error))))
        return
    queue = state.queue_for(client, launch)
    known_to_fit = -1
    for job in submit.jobs:
        task = tasks[job.id] = Task(job, launch, Stage.QUEUED)
        if job.memory > known_to_fit:
            if error := why_unplaceable(state, client, task):
                fail(state, client, [task], Problem.of(error))
                continue
            known_to_fit = job.memory
        if job.extras is None or not _block(client, task, job.extras.after):
            queue.append(task)


def _refusal(state: State, client: Client, submit: Submit) -> Exception | None:
    if submit.launch.kernel not in client.kernels:
        return ProtocolError("The kernel was not compiled through this client.")
    ids = {job.id for job in submit.jobs}
    if len(ids) < len(submit.jobs) or not client.tasks.keys().isdisjoint(ids):
        return ProtocolError("Two unfinished jobs have the same id.")
    if len(client.tasks) + len(ids) > state.max_jobs:
        return Denied(f"A client may have {state.max_jobs:,} unfinished jobs (max_queued_jobs).")
    return None


def _block(client: Client, task: Task, after: list[int]) -> bool:
    for earlier in map(client.tasks.get, after):
        if earlier is not None and earlier is not task:
            earlier.dependents = earlier.dependents or []
            earlier.dependents.append(task)
            task.blockers += 1
            task.stage = Stage.BLOCKED
    return task.blockers > 0


def why_unplaceable(state: State, client: Client, task: Task) -> Exception | None:
    needed, most, name = memory_needed(task), -1, title(client, task.launch)
    if task.launch.kernel not in client.kernels:
        return ProtocolError("The job's kernel was released.")
    for worker in state.workers.values():
        if may_ever_run(client, task, worker):
            if needed <= worker.memory:
                return None
            most = max(most, worker.memory)
    if most < 0:
        return Unavailable(f"No device that can run {name} is working. See client.devices().")
    return OutOfMemory(
        f"{name} needs {needed:,} bytes of device memory, and the largest device that can run it "
        f"has {most:,}. Run it on smaller pieces."
    )


def requeue(state: State, client: Client, tasks: list[Task]) -> None:
    for task in reversed(tasks):
        task.stage = Stage.QUEUED
        task.attempt += 1
        state.suspects[client.user] += task.suspect
        state.queue_for(client, task.launch).appendleft(task)


def cancel(state: State, client: Client, jobs: list[int]) -> None:
    """A job that has gone to a device runs on."""
    named = filter(None, map(client.tasks.get, dict.fromkeys(jobs)))
    waiting = [task for task in named if task.stage is not Stage.RUNNING]
    fail(state, client, waiting, Problem.of(CancelledError("The job was cancelled.")))


def finish(state: State, client: Client, tasks: list[Task]) -> None:
    for task in tasks:
        del client.tasks[task.job.id]
        task.stage = Stage.ENDED
        if task.dependents:
            _unblock(state, client, task.dependents)


def fail(state: State, client: Client, tasks: list[Task], problem: Problem) -> None:
    """Also fails the jobs that would have read what these were to write."""
    inherited = Problem(problem.kind, f"A job that this one follows failed: {problem.message}")
    while tasks:
        for task in tasks:
            if task.suspect and task.stage is Stage.QUEUED:
                state.suspects[client.user] -= 1
            task.stage = Stage.ENDED
            del client.tasks[task.job.id]
        if client.present:
            state.actions.append(ToClient(client.id, Failed([t.job.id for t in tasks], problem)))
        doomed: dict[Task, None] = {}
        for task in tasks:
            if task.job.extras and task.job.extras.writes_in_place:
                doomed |= {d: None for d in task.dependents or () if d.stage is Stage.BLOCKED}
            elif task.dependents:
                _unblock(state, client, task.dependents)
        tasks, problem = list(doomed), inherited


def _unblock(state: State, client: Client, dependents: list[Task]) -> None:
    for task in dependents:
        task.blockers -= 1
        if not task.blockers and task.stage is Stage.BLOCKED:
            task.stage = Stage.QUEUED
            state.queue_for(client, task.launch).append(task)
