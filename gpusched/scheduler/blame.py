"""What becomes of a lost context's jobs.

A fault surfaces late, so each job that may have been running is a suspect. A lone suspect is
guilty. Several run again, one at a time, where their inputs are still as they were.
"""

from math import nan

from gpusched.errors import DataLost, Error, KernelFault, Unavailable
from gpusched.protocol.jobs import ALL_LAUNCHED, ARRAY, READ, TRANSFER, WRITE, Measured
from gpusched.protocol.messages import Problem
from gpusched.scheduler import endings, moves, results
from gpusched.scheduler.events import ContextLost
from gpusched.scheduler.state import Array, Context, Run, State, Task

_MAX_ATTEMPTS = 4


class Loss:
    def __init__(self, context: Context, event: ContextLost) -> None:
        self.event = event
        self.running: set[Task] = set()
        self.completed: set[Task] = set()  # its kernel or its transfer, but it was never reported
        self.downloading: set[Task] = set()
        self.outdated: set[Task] = set()  # a later job has begun to write what it reads
        overwritten: set[Array] = set()
        for run in reversed(context.runs.values()):
            begun = self.progress(run.id)
            for number, task in reversed(list(enumerate(run.tasks, 1))):
                if begun > len(run.tasks):
                    self.downloading.add(task)
                if number <= begun:
                    (self.running if begun in (number, ALL_LAUNCHED) else self.completed).add(task)
                    if not overwritten.isdisjoint(dict(task.arrays)):
                        self.outdated.add(task)
                    overwritten.update(array for array, access in task.arrays if access & WRITE)
        if (
            event.faulted and not self.running
        ):  # on the CPU device, damage can show after the kernel
            self.running, self.completed = self.completed, set()
        self.is_explained = event.faulted and bool(self.running)

    def progress(self, run: int) -> int:
        return ALL_LAUNCHED if self.event.progress is None else self.event.progress.get(run, 0)

    def has_begun(self, task: Task) -> bool:
        return task in self.running or task in self.completed

    def verdict(self, task: Task) -> Error | None:
        """None where it may run again."""
        name, reason = endings.title(task), self.event.reason
        if self.event.faulted and self.running == {task} and task.launch.kernel != TRANSFER:
            return KernelFault(f"{name} crashed: {reason}")
        writes = any(access & WRITE for _, access in task.arrays) and task.launch.kernel != TRANSFER
        if task in self.outdated or (writes and self.has_begun(task)):
            return DataLost(
                f"{name} was interrupted and cannot run again, because its resident arrays have "
                f"changed. The cause: {reason}"
            )
        stretches = task.job.extras.stretches if task.job.extras else ()
        if task in self.downloading and any(stretch[-1] == READ | WRITE for stretch in stretches):
            return DataLost(
                f"{name} was updating a client.empty array when its context ended, so the array "
                f"may be half written. Fill it again. The cause: {reason}"
            )
        return self.count_attempt(task)

    def count_attempt(self, task: Task) -> Error | None:
        task.attempt += not self.is_explained
        if task.attempt <= _MAX_ATTEMPTS:
            return None
        name, reason = endings.title(task), self.event.reason
        return Unavailable(f"{name} lost its context {_MAX_ATTEMPTS} times, last: {reason}")


def on_lost(state: State, event: ContextLost) -> None:
    if not (context := state.contexts.pop(event.context, None)):
        return
    worker, loss = context.worker, Loss(context, event)
    context.closing = True
    del worker.contexts[context.user, context.heap]
    worker.used -= context.heap + sum(size for _, size in context.fixed.values())
    for move in context.moves.values():
        moves.settle(state, move, has_arrived=loss.progress(move.id) == 2)
    again = [(run, _judge(state, run, loss)) for run in context.runs.values()]
    for run, tasks in reversed(again):
        endings.run_again(state, run.client, tasks)
    for task, client in {move.task: move.client for move in context.moves.values()}.items():
        if error := loss.count_attempt(task):
            endings.fail_when_stopped(state, client, task, Problem.of(error))


def _judge(state: State, run: Run, loss: Loss) -> list[Task]:
    """Gives the jobs that may run again."""
    results.settle(state, run)
    again = []
    for task in run.tasks:
        if task in loss.completed and not task.failure and _has_nothing_to_report(task):
            unknown = Measured(state.now, nan, nan, [(1, nan)])
            endings.finish(state, run.client, [task], run.context.worker.id, unknown)
        elif error := loss.verdict(task):
            if loss.has_begun(task) or task.replaces_array:
                endings.spoil(task, loss.event.reason)
            endings.fail(state, run.client, task, Problem.of(error))
        else:
            task.suspect |= loss.event.faulted and task in loss.running
            again.append(task)
    return again


def _has_nothing_to_report(task: Task) -> bool:
    """All that it gives is in place already. Only its timings went with the context."""
    if task.launch.kernel == TRANSFER:
        return True
    downloads = any(row[-1] for row in ARRAY.iter_unpack(task.job.arrays))
    return bool(task.arrays) and not downloads and not task.kernel.runs_alone
