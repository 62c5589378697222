"""Takes back what a context reports of a run."""

from gpusched.protocol.jobs import MAX_STDOUT, Measured
from gpusched.protocol.messages import Problem, Progressed, Ran
from gpusched.scheduler import contexts, endings, moves, order, storage
from gpusched.scheduler.costs import Speeds
from gpusched.scheduler.events import ToClient
from gpusched.scheduler.state import Context, Run, Slices, State


def on_ran(state: State, context: Context, ran: Ran) -> None:
    if move := context.moves.pop(ran.run, None):
        moves.on_ended(state, move, ran.problem)
    elif run := context.runs.pop(ran.run, None):
        settle(state, run)
        if ran.measured:
            _on_success(state, run, ran.measured)
        elif ran.problem:
            _on_problem(state, run, ran.problem, ran.had_effects)
        else:
            endings.run_again(state, run.client, run.tasks)
        contexts.close_if_abandoned(state, context)


def settle(state: State, run: Run) -> None:
    worker = run.context.worker
    for copy in run.copies.values():
        storage.stop_using(state, copy)
    worker.used -= run.memory
    worker.passing -= run.memory
    worker.runs -= 1
    worker.backlog = worker.backlog - run.seconds if worker.runs else 0.0
    worker.due = state.now + worker.backlog
    state.review(worker)


def _on_success(state: State, run: Run, measured: Measured) -> None:
    worker, position = run.context.worker.id, 0
    samples: dict[Speeds, list[float]] = {}
    for count, seconds in measured.kernels:
        samples.setdefault(run.tasks[position].speeds, []).append(seconds)
        position += count
    for speeds, times in samples.items():
        kernel = sum(times) / len(times) / max(run.repeat, 1)
        speeds.learn(worker, kernel, measured.upload + measured.download)
    if slices := run.tasks[0].slices:
        _on_slice(state, run, slices, measured)
    else:
        endings.finish(state, run.client, run.tasks, worker, measured)


def _on_slice(state: State, run: Run, slices: Slices, measured: Measured) -> None:
    (task,), client = run.tasks, run.client
    slices.left -= run.repeat
    slices.done += run.repeat
    slices.seconds += measured.kernels[0][1]
    slices.stdout += measured.stdout[: MAX_STDOUT - len(slices.stdout)]
    endings.note_writes(state, task, run)
    if client.present:
        state.actions.append(ToClient(client.id, Progressed(task.job.id, slices.done)))
    if not slices.left:
        whole = Measured(measured.ended, 0.0, 0.0, [(1, slices.seconds)], slices.stdout)
        endings.finish(state, client, [task], run.context.worker.id, whole)
    elif task.failure:
        endings.run_again(state, client, [task])
    else:  # behind the client's other jobs
        order.on_stopped(task)
        task.suspect, task.is_split = False, task.kernel.has_splits
        state.enqueue(client, task)


def _on_problem(state: State, run: Run, problem: Problem, had_effects: bool) -> None:
    if len(run.tasks) > 1 and not had_effects:  # alone, each will show whether it was the cause
        for task in run.tasks:
            task.suspect = True
        endings.run_again(state, run.client, run.tasks)
        return
    for task in run.tasks:
        if had_effects or task.replaces_array:
            endings.spoil(task, problem.message)
        endings.fail(state, run.client, task, problem)
