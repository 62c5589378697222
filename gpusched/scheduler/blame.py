"""What becomes of a lost context's jobs.

A fault surfaces late, so each job that may have been running is a suspect. Several run again, one
at a time, where their inputs are still as they were. A lone suspect is guilty, unless it then
passes on another card, which makes the first card guilty.
"""

from math import nan

from gpusched.errors import DataLost, Error, JobTimeout, KernelFault, Unavailable
from gpusched.protocol.jobs import ALL_LAUNCHED, READ, TRANSFER, WRITE, Measured
from gpusched.protocol.messages import Cause, Problem
from gpusched.scheduler import contexts, endings, moves, placement, results, runs
from gpusched.scheduler.events import ContextLost
from gpusched.scheduler.state import Array, Client, Context, Run, State, Task

MAX_ATTEMPTS = 6
_LOSSES_TO_ACCUSE = 2


def timeout_error(name: str, seconds: float) -> JobTimeout:
    return JobTimeout(
        f"{name} ran for over {seconds:g} s, its timeout, and was stopped. Look for a loop that "
        "never ends, or give it longer."
    )


class Loss:
    def __init__(self, state: State, context: Context, event: ContextLost) -> None:
        self.state, self.worker, self.event = state, context.worker, event
        self.running: set[Task] = set()
        self.completed: set[Task] = set()  # its kernel or its transfer, but it was never reported
        self.downloading: set[Task] = set()
        self.outdated: set[Task] = set()  # a later job has begun to write what it reads
        self.overdue: Task | None = None
        overwritten: set[Array] = set()
        for run in reversed(context.runs.values()):
            begun = self.progress(run.id)
            for number, task in reversed(list(enumerate(run.tasks, 1))):
                if begun > len(run.tasks):
                    self.downloading.add(task)
                if event.overdue == (run.id, number):
                    self.overdue = task
                if number <= begun:
                    (self.running if begun in (number, ALL_LAUNCHED) else self.completed).add(task)
                    if not overwritten.isdisjoint(dict(task.arrays)):
                        self.outdated.add(task)
                    overwritten.update(array for array, access in task.arrays if access & WRITE)
        self.is_fault = event.cause is Cause.KERNEL
        if self.is_fault and not self.running:  # on the CPU device, damage can show later
            self.running, self.completed = self.completed, set()
        self.is_explained = event.cause in (Cause.STOPPED, Cause.CROWDED) or (
            self.is_fault and bool(self.running)
        )

    def progress(self, run: int) -> int:
        return ALL_LAUNCHED if self.event.progress is None else self.event.progress.get(run, 0)

    def has_begun(self, task: Task) -> bool:
        return task in self.running or task in self.completed

    def verdict(self, client: Client, task: Task) -> Error | None:
        """None where it may run again."""
        name, obstacle = endings.title(task), self._why_not_again(task)
        if task is self.overdue and (quota := runs.with_quota(task).timeout) != task.launch.timeout:
            return JobTimeout(f"{name} was stopped after {quota:g} s, your running_time quota.")
        if task is self.overdue:
            return timeout_error(name, task.launch.timeout)
        if self.is_fault and self.running == {task} and task.launch.kernel != TRANSFER:
            is_first = not (obstacle or task.is_convicted or task.launch.debug)
            if not (is_first and self._try_elsewhere(client, task)):
                return KernelFault(f"{name} crashed: {self.event.reason}")
            task.is_convicted, task.accusation = True, self._accusation()
        return obstacle or self.count_attempt(client, task)

    def count_attempt(self, client: Client, task: Task) -> Error | None:
        if not self.is_explained or self.event.cause is Cause.CROWDED:
            endings.send_elsewhere(client, task, self.worker)
        if not self.is_explained:
            task.attempt += 1
            task.accusation = self._accusation() * (self.worker.losses >= _LOSSES_TO_ACCUSE)
        if task.attempt <= MAX_ATTEMPTS:
            return None
        name, reason = endings.title(task), self.event.reason
        return Unavailable(f"{name} lost its context {MAX_ATTEMPTS} times, last: {reason}")

    def _try_elsewhere(self, client: Client, task: Task) -> bool:
        endings.send_elsewhere(client, task, self.worker)
        return placement.has_other_card(self.state, task, self.worker)

    def _accusation(self) -> str:
        # The reason may quote a user's source, and every user sees a device's status.
        deed = "crashed a kernel that" if self.is_fault else "lost contexts whose jobs"
        return f"it {deed} passed on another device."

    def _why_not_again(self, task: Task) -> Error | None:
        name, reason = endings.title(task), self.event.reason
        writes = any(access & WRITE for _, access in task.arrays) and task.launch.kernel != TRANSFER
        if task in self.outdated or (writes and self.has_begun(task)):
            return DataLost(
                f"{name} was interrupted and cannot run again, because its resident arrays have "
                f"changed. The cause: {reason}"
            )
        if task in self.downloading and READ | WRITE in task.shared_accesses:
            return DataLost(f"{name} was updating an array when its context ended: {reason}")
        return None


def on_lost(state: State, event: ContextLost) -> None:
    if not (context := state.contexts.pop(event.context, None)):
        return
    worker, loss = context.worker, Loss(state, context, event)
    worker.losses += not loss.is_explained
    if loss.is_explained and loss.running and not context.closing:
        contexts.note_offence(state, context.user)
    context.closing = True
    del worker.contexts[context.user, context.heap, context.debug]
    worker.charge(context.user, -context.heap - sum(size for _, size in context.fixed.values()))
    for move in context.moves.values():
        moves.settle(state, move, has_arrived=loss.progress(move.id) == 2)
    again = [(run, _judge(state, run, loss)) for run in context.runs.values()]
    for run, tasks in reversed(again):
        endings.run_again(state, run.client, tasks)
    rerun = {task for _, tasks in again for task in tasks}
    for task, client in {move.task: move.client for move in context.moves.values()}.items():
        if task and task not in rerun and (error := loss.count_attempt(client, task)):
            endings.fail_when_stopped(state, client, task, Problem.of(error))


def _judge(state: State, run: Run, loss: Loss) -> list[Task]:
    """Gives the jobs that may run again."""
    results.settle(state, run)
    again = []
    for index, task in enumerate(run.tasks):
        if task in loss.downloading:
            task.tear()
        is_done = task in loss.completed and not task.failure and _has_nothing_to_report(task)
        if is_done and index in loss.event.overruns.get(run.id, ()):
            fault = KernelFault(f"{endings.title(task)} wrote past the end of a resident array.")
            endings.spoil(task, str(fault))
            endings.fail(state, run.client, task, Problem.of(fault))
        elif is_done or run.is_signed:
            unknown = Measured(state.now, nan, nan, [(1, nan)])
            endings.finish(state, run.client, [task], run.context.worker.id, unknown)
        elif error := loss.verdict(run.client, task):
            is_cancelled = task.failure and task.failure.job == task.job.id
            problem = task.failure.problem if task.failure and is_cancelled else Problem.of(error)
            if loss.has_begun(task) or task.replaces_array:
                endings.spoil(task, str(error) if task is loss.overdue else loss.event.reason)
            endings.fail(state, run.client, task, problem)
        else:
            task.note(
                state.now, f"Its context on device {loss.worker.id} ended: {loss.event.reason}"
            )
            task.suspect |= loss.is_fault and task in loss.running
            again.append(task)
    return again


def _has_nothing_to_report(task: Task) -> bool:
    """All that it gives is in place already. Only its timings went with the context."""
    if task.launch.kernel == TRANSFER:
        return True
    return bool(task.arrays) and not task.downloads and not task.kernel.runs_alone
