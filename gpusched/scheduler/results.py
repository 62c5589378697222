"""Takes back what a context reports of a run."""

from msgspec.structs import replace

from gpusched.errors import Crowded, DataLost
from gpusched.protocol.jobs import MAX_STDOUT, READ, WRITE, Measured
from gpusched.protocol.messages import Problem, Progressed, Ran
from gpusched.scheduler import contexts, endings, fairness, moves, order, retiring, storage
from gpusched.scheduler.costs import Speeds
from gpusched.scheduler.events import Accuse, ToClient
from gpusched.scheduler.state import Context, Run, Slices, State, Task


def on_ran(state: State, context: Context, ran: Ran) -> None:
    if not ran.measured:
        context.doubted = next(state.ids)
    elif work := context.runs.get(ran.run) or context.moves.get(ran.run):
        state.timed.append((work, ran.measured))
    if move := context.moves.pop(ran.run, None):
        moves.on_ended(state, move, ran.problem)
    elif run := context.runs.pop(ran.run, None):
        settle(state, run, ran.measured)
        if ran.measured and (ran.overruns or any(task.failure for task in run.tasks)):
            _on_mixed(state, run, ran.measured, ran.overruns)
        elif ran.measured:
            _on_success(state, run, ran.measured)
        elif ran.problem and ran.problem.kind == Crowded.__name__ and not ran.had_effects:
            for task in run.tasks:
                task.note(state.now, f"It found no memory on device {context.worker.id}.")
            endings.run_again(state, run.client, run.tasks)
            moves.on_crowded(state, run.client, run.tasks, context)
        elif ran.problem:
            _on_problem(state, run, ran.problem, ran.had_effects)
        else:
            endings.run_again(state, run.client, run.tasks)
        contexts.close_if_abandoned(state, context)
    if context.is_retiring or context.worker.is_drained:
        retiring.review(state, context.worker)


def settle(state: State, run: Run, measured: Measured | None = None) -> None:
    """Its user was charged the predicted time. Without timings, it counts for its whole life."""
    worker, seconds = run.context.worker, state.now - run.started
    if measured:
        seconds = (measured.upload + measured.download) * len(run.tasks)
        seconds += sum([count * each for count, each in measured.kernels])
    fairness.correct(state, run, seconds)
    run.context.last_used = state.now
    for copy in run.copies.values():
        storage.stop_using(state, copy)
    worker.charge(run.client.user, -run.memory)
    worker.passing -= run.memory
    worker.runs -= 1
    worker.backlog = worker.backlog - run.seconds if worker.runs else 0.0
    worker.due = state.now + worker.backlog
    state.review(worker)


def _on_success(state: State, run: Run, measured: Measured) -> None:
    worker, position = run.context.worker.id, 0
    run.context.worker.losses = 0
    if (first := run.tasks[0]).accusation and first.avoids:
        if first.avoids.up and not first.avoids.is_card_of(run.context.worker):
            state.actions.append(Accuse(first.avoids.id, first.accusation))
        first.avoids, first.accusation = None, ""
    samples: dict[Speeds, list[float]] = {}
    for count, seconds in measured.kernels:
        samples.setdefault(run.tasks[position].speeds, []).append(seconds)
        position += count
    for speeds, times in samples.items():
        kernel = sum(times) / len(times) / max(run.repeat, 1)
        speeds.learn(worker, kernel, measured.upload + measured.download, len(run.tasks))
    if slices := run.tasks[0].slices:
        _on_slice(state, run, slices, measured)
    else:
        endings.finish(state, run.client, run.tasks, worker, measured)


def _on_mixed(state: State, run: Run, measured: Measured, overruns: dict[int, Problem]) -> None:
    """It ran to its end, but some job wrote past an array, or followed one that did."""
    tasks, client = run.tasks, run.client
    if not overruns and all(not t.failure or t.failure.job == t.job.id for t in tasks):
        return _on_success(state, run, measured)  # a cancel came too late
    # An overrun may be longer than its guard, and a batch's own arrays lie side by side.
    has_spread = len(tasks) > 1 and any(tasks[index].downloads for index in overruns)
    seconds, again = (each for count, each in measured.kernels for _ in range(count)), []
    for index, (task, own) in enumerate(zip(tasks, seconds, strict=False)):
        followed = task.failure if task.failure and task.failure.job != task.job.id else None
        problem = followed.problem if followed else overruns.get(index)
        if has_spread and task.job.arrays and not followed:
            if _can_repeat(task):  # alone, each will show whether it was the cause
                task.suspect = True
                again.append(task)
                continue
            if index != (first := min(overruns)):  # that one may have reached its guard, too
                problem = _reached(task, overruns[first])
        if problem:
            endings.spoil(task, problem.message)
            order.on_stopped(task)
            if followed:
                endings.pass_on(state, client, task, followed)
            else:
                endings.fail(state, client, task, problem)
        else:
            alone = replace(measured, kernels=[(1, own)])
            endings.finish(state, client, [task], run.context.worker.id, alone)
    return endings.run_again(state, client, again)


def _can_repeat(task: Task) -> bool:
    """What it reads is as it was: neither it nor a job that followed it has written that."""
    return not (
        any(access & WRITE for _, access in task.arrays)
        or READ | WRITE in task.shared_accesses
        or any(later.run for later, _ in task.later or ())
    )


def _reached(task: Task, overrun: Problem) -> Problem:
    error = DataLost(
        f"{endings.title(task)} ran beside a job that may have written over its arrays, and "
        f"cannot run again, because arrays have changed in place. The cause: {overrun.message}"
    )
    return Problem.of(error)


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
        task.suspect, task.is_split = False, task.kernel.is_stepwise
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
