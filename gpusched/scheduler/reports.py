"""Describes the scheduler's state for people. It changes nothing."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, repeat, zip_longest
from typing import Any

from gpusched.protocol.reports import Explanation, Fault, JobSummary, UserLoad
from gpusched.scheduler import contexts, placement
from gpusched.scheduler.state import BLOCKED, RUNNING, Client, Run, State, Task, User
from gpusched.units import size_text


def label(client: int, task: Task) -> str:
    return f"{client}.{task.job.id}"


def runs(state: State) -> Iterator[Run]:
    return (run for context in state.contexts.values() for run in context.runs.values())


def user_loads(state: State) -> list[UserLoad]:
    running = Counter[User]()
    for run in runs(state):
        running[run.client.user] += len(run.tasks) * (type(run.client) is Client)
    for client in state.clients.values():
        running[client.user] += len(client.crews)
    return [
        UserLoad(
            name,
            user.quota.weight,
            user.clients,
            user.jobs - running[user],
            running[user],
            sum(worker.used_by[user] for worker in state.workers.values()),
            user.seconds,
        )
        for name, user in sorted(state.users.items())
    ]


def backlog(state: State) -> int:
    """About how many jobs wait that any further device could take."""
    queues = (pair for user in state.users.values() for pair in user.queues.items())
    return sum(len(queue) for key, queue in queues if key[1] in (None, "split") and not key[2])


def clients_of(state: State, user: str | None) -> list[Client]:
    return [client for client in state.clients.values() if user in (None, client.user.name)]


def jobs(state: State, user: str | None, most: int) -> list[JobSummary]:
    """The running ones first, then the clients' oldest, by turns."""
    clients = clients_of(state, user)
    shown = set(clients)
    running = ((r.client, task) for r in runs(state) if r.client in shown for task in r.tasks)
    queues = (zip(repeat(client), client.tasks.values()) for client in clients if client.tasks)
    oldest = islice(filter(None, chain.from_iterable(zip_longest(*queues))), most)
    return [_summary(state, *pair) for pair in islice(dict.fromkeys(chain(running, oldest)), most)]


def named(state: State, user: str | None, name: str) -> list[tuple[Client, list[Task]]]:
    found = (
        (client, [task for task in client.tasks.values() if name and task.launch.name == name])
        for client in clients_of(state, user)
    )
    return [(client, tasks) for client, tasks in found if tasks]


def with_id(state: State, user: str | None, job: str) -> list[tuple[Client, list[Task]]]:
    """A name such as "0.5" may be an id too, so callers choose which goes first."""
    client_id, _, job_id = job.partition(".")
    if not (len(job) < 40 and client_id.isdecimal() and job_id.isdecimal()):
        return []
    clients = (client for client in clients_of(state, user) if client.id == int(client_id))
    return [(client, [task]) for client in clients if (task := client.tasks.get(int(job_id)))]


def explain(state: State, user: str | None, job: str) -> Explanation | None:
    first, second = (named, with_id) if user else (with_id, named)  # nobody's name hides an id
    for client, tasks in first(state, user, job) or second(state, user, job):
        for task in tasks:
            summary = _summary(state, client, task)
            return Explanation(summary, _reason(state, client, task, summary), _story(state, task))
    for client_id, task, problem, ended in reversed(state.failed):
        if job in (label(client_id, task), task.launch.name) and user in (None, task.user.name):
            summary = _described(state, client_id, task, "failed", [])
            story = [*_story(state, task), (state.now - ended, "It failed.")]
            if job == task.launch.name:
                story.append((0.0, "No later job of that name has failed, or is unfinished."))
            return Explanation(summary, f"{problem.kind}: {problem.message}", story)
    return None


def faults(state: State, user: str | None, most: int) -> list[Fault]:
    fates = (fate for fate in reversed(state.failed) if user in (None, fate.task.user.name))
    return [
        Fault(
            state.now - ended,
            f"Job {label(client, task)} of {task.user.name}",
            problem.kind,
            problem.message[:1000],
        )
        for client, task, problem, ended in islice(fates, most)
    ]


def _summary(state: State, client: Client, task: Task) -> JobSummary:
    crew = client.crews.get(task)
    parts = crew.tasks.values() if crew else [task]
    devices = sorted({part.run.context.worker.id for part in parts if part.run})
    return _described(state, client.id, task, task.stage.value, devices)


def _described(state: State, client: int, task: Task, stage: Any, devices: list[int]) -> JobSummary:
    launch, age, slices = task.launch, state.now - task.submitted, task.slices
    detail = f"{slices.done:,} of {slices.done + slices.left:,} repeats" if slices else ""
    names = label(client, task), task.user.name, launch.name, task.kernel.name
    return JobSummary(*names, stage, age, launch.priority, devices, detail)


def _story(state: State, task: Task) -> list[tuple[float, str]]:
    story = [(task.submitted, "It was submitted."), *(task.story or ())]
    if task.run:
        story.append((task.run.started, f"It was sent to device {task.run.context.worker.id}."))
    return [(state.now - when, happening) for when, happening in story]


def _reason(state: State, client: Client, task: Task, summary: JobSummary) -> str:
    earlier = [label(client.id, t) for t in task.earlier or () if client.tasks.get(t.job.id) is t]
    if task.stage is BLOCKED or (task.stage is RUNNING and earlier):
        return f"It waits for earlier jobs on its arrays: {', '.join(earlier[:5]) or 'ending'}."
    if (crew := client.crews.get(task)) and crew.tasks and not summary.devices:
        return _reason(state, crew, next(iter(crew.tasks.values())), summary)
    if task.stage is RUNNING:
        return f"It is on device {', '.join(map(str, summary.devices)) or 'none just now'}."
    user = client.user
    able = [w for w in state.workers.values() if placement.may_ever_run(task, w) and w.takes_jobs]
    if not able:
        return "Every device that can run it is drained, quarantined, lost or starting."
    if user.suspects and not task.suspect:
        return "It waits while jobs that were in a crash run again, one at a time."
    if not any(worker.context_for(user, task.launch) for worker in able):
        if contexts.is_penalised(state, user):
            return f"It waits because {user.name} has ruined {user.offences} contexts lately."
        if all(len(worker.contexts) >= worker.max_contexts for worker in able):
            return "It waits for another user's context to make way."
    ahead = next(index for index, other in enumerate(client.tasks.values()) if other is task)
    if task.memory > (room := max(worker.room_for(user) for worker in able)) and not task.is_split:
        return (
            f"It needs {size_text(task.memory)} on a device, and {size_text(room)} is free for it."
        )
    rivals = sum(other.is_waiting for other in state.users.values() if other is not user)
    return (
        f"The devices are busy. Its client has {ahead:,} older jobs, and {rivals} other users wait."
    )
