"""What happens when a split job's turn comes: it gets a crew, or it is queued to run unsplit."""

from collections import deque

from msgspec.structs import replace

from gpusched.errors import MALFORMED, malformed
from gpusched.protocol.jobs import TRANSFER, Job, Launch
from gpusched.protocol.messages import LoadPlan, Problem, Progressed
from gpusched.scheduler import admission, endings, moves, placement
from gpusched.scheduler.events import ToClient
from gpusched.scheduler.splitting import crews
from gpusched.scheduler.splitting.choice import Choice
from gpusched.scheduler.splitting.crews import Halt, Steps, Tally
from gpusched.scheduler.splitting.description import Description
from gpusched.scheduler.splitting.execution import run_split
from gpusched.scheduler.splitting.transfers import transfer
from gpusched.scheduler.state import QUEUED, Client, Crew, Slices, State, Task, Worker

_CREWS_A_CLIENT = 4  # apart from plans; each may hold memory on every device
_PROGRESS_SECONDS = 0.02
_WORTH_MORE_DEVICES = 0.01  # seconds on the fastest


def serve(state: State, client: Client, queue: deque[Task]) -> bool:
    """Whether the queue has moved."""
    task = queue[0]
    if task.stage is QUEUED and sum(not t.slices for t in client.crews) >= _CREWS_A_CLIENT:
        return False
    queue.popleft()
    if task.stage is not QUEUED:
        return True
    problem = moves.why_unreadable(task)
    try:
        if not problem and not _starts_crew(state, client, task):
            client.user.suspects -= task.suspect
            task.is_split = False
            state.enqueue(client, task)
            if error := admission.why_unplaceable(state, task):
                problem = Problem.of(error)
    except MALFORMED as error:
        problem = Problem.of(malformed(error))
    if problem:
        endings.fail(state, client, task, problem)
    return True


def _starts_crew(state: State, client: Client, task: Task) -> bool:
    if task.launch.kernel == TRANSFER:
        crew = crews.form(state, client, task)
        work: Steps[Tally | None] = transfer(state, crew)
    elif (plan := task.kernel.plan) and task.slices:
        if not task.slices.left or _runs_as_graph(state, client, task, plan):
            return False
        crew = crews.form(state, client, task)
        work = _replay(state, crew, plan, task.slices)
    elif (found := _choose(state, client, task, task.job, task.launch)) and found[2]:
        crew = crews.form(state, client, task)
        work = _run(state, crew, *found)
    else:
        if found:
            task.launch, task.speeds = found[1].unsplit(), found[1].pace.whole
        return False
    crew.steps = crews.see_through(state, crew, work)
    return True


def _choose(
    state: State, client: Client, task: Task, job: Job, launch: Launch
) -> tuple[Description, Choice, list[Worker]] | None:
    if not (job.extras and (split := job.extras.split)):
        return None
    described = Description(job, launch, client.kernels[launch.kernel], split, task)
    choice = Choice(state, described)
    known = [*choice.pace.seconds.values(), *choice.pace.whole.seconds.values()]
    state.splits += min(known, default=0) > _WORTH_MORE_DEVICES
    loads = [client.kernels[number].loads or {} for number in (split.kernel, split.checked)]
    return described, choice, choice.workers(loads[0].keys() & loads[1].keys())


def _run(
    state: State, crew: Crew, job: Description, choice: Choice, workers: list[Worker]
) -> Steps[Tally]:
    yield from run_split(state, crew, job, choice, workers, tally := Tally())
    return tally


def _runs_as_graph(state: State, client: Client, task: Task, plan: LoadPlan) -> bool:
    """Where each step is known to be faster unsplit, and one device can hold all their arrays."""
    found = (_choose(state, client, task, step, plan.launches[step.launch]) for step in plan.steps)
    is_timed = any(launch.timeout for launch in plan.launches)
    is_whole = not is_timed and all(
        not each[2] and each[1].pace.whole.seconds for each in found if each
    )
    return is_whole and any(placement.suits(task, worker) for worker in state.workers.values())


def _replay(state: State, crew: Crew, plan: LoadPlan, slices: Slices) -> Steps[Tally | None]:
    task, owner, told = crew.task, crew.owner, state.now
    tally = Tally(kernel=slices.seconds, stdout=slices.stdout)
    while slices.left:
        has_split = False
        for step in plan.steps:
            has_split |= yield from _step(state, crew, step, plan.launches[step.launch], tally)
            crew.has_effects = True
        crew.has_effects = False
        slices.left, slices.done = slices.left - 1, slices.done + 1
        slices.seconds, slices.stdout = tally.kernel, tally.stdout
        is_over = task.failure or (not has_split and _runs_as_graph(state, owner, task, plan))
        if owner.present and (is_over or not slices.left or state.now > told + _PROGRESS_SECONDS):
            state.actions.append(ToClient(owner.id, Progressed(task.job.id, slices.done)))
            told = state.now
        if is_over and slices.left:
            return None
    return tally


def _step(state: State, crew: Crew, step: Job, launch: Launch, tally: Tally) -> Steps[bool]:
    """Whether it was split."""
    if not crew.present and crew.task.failure:
        raise Halt(crew.task.failure.problem)
    found = _choose(state, crew.owner, crew.task, step, launch)
    if found and found[2]:
        yield from run_split(state, crew, *found, tally)
        return True
    arrays = {array.id: array for array, _ in crew.task.arrays}
    uses = [(arrays[number], access) for _, number, access in step.resident]
    launch, speeds = (found[1].unsplit(), found[1].pace.whole) if found else (launch, None)
    crews.add(state, crew, replace(step, extras=None), launch, uses, None, speeds)
    news = yield from crews.next_news(crew)
    tally.add([crews.times_of(news, 0, 0)], news.measured.stdout)
    tally.shards = []
    return False
