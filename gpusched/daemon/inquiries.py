"""Answers the commands that look at the daemon or steer it, by the caller's rights."""

from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpusched.daemon.loop import log
from gpusched.errors import Denied, Unavailable
from gpusched.protocol import messages
from gpusched.protocol.devices import DeviceStatus
from gpusched.protocol.reports import Activity, DeviceLoad, Fault, Sensors, Stats, Status, Tallies
from gpusched.scheduler import events, reports

if TYPE_CHECKING:
    from gpusched.daemon.server import Daemon

_SHOWN = 20  # jobs, and faults
_BOUNDS = range(-18, 13, 2)  # powers of two: from 4 µs to an hour


def statuses(daemon: "Daemon") -> list[DeviceStatus]:
    found = []
    for worker in daemon.fleet.workers:
        status = worker.status
        if worker.health.is_drained and status.state == "ready":
            status = replace(status, state="drained" if daemon.is_empty(worker) else "draining")
        found.append(status)
    return found


def status_of(daemon: "Daemon") -> Status:
    loads = []
    for index, status in enumerate(statuses(daemon)):
        ledger = daemon.state.workers.get(index)
        held = list(ledger.contexts.values()) if ledger else []
        running = sum(len(run.tasks) for context in held for run in context.runs.values())
        loads.append(DeviceLoad(status, ledger.used if ledger else 0, len(held), running))
    return Status(loads, reports.user_loads(daemon.state), daemon.is_stopping)


def tallies_of(daemon: "Daemon") -> Tallies:
    daemon.history.catch_up()
    return Tallies(
        status_of(daemon),
        dict(daemon.state.outcomes),
        {stage: (h.up_to(_BOUNDS), h.total) for stage, h in daemon.history.stages.items()},
        [dict(worker.health.incidents) for worker in daemon.fleet.workers],
        daemon.segments.pinned.total(),
        daemon.state.host.used,
    )


def activity_of(daemon: "Daemon", visible: str | None, sensors: list[Sensors | None]) -> Activity:
    state = daemon.state
    state.now = now = monotonic()
    faults = reports.faults(state, visible, _SHOWN) + [
        Fault(now - when, f"Device {device}", kind, text)
        for when, device, kind, text in daemon.fleet.incidents
    ]
    faults.sort(key=lambda fault: fault.ago)
    jobs = reports.jobs(state, visible, _SHOWN)
    return Activity(now, status_of(daemon), sensors, jobs, faults[:_SHOWN])


def answer(
    daemon: "Daemon",
    user: str,
    inquiry: messages.Inquiry,
    send: Callable[[messages.Answer], object],
) -> None:
    state, is_admin, request = daemon.state, daemon.admission.is_admin(user), inquiry.request
    visible, state.now, history = None if is_admin else user, monotonic(), daemon.history
    history.catch_up()
    match inquiry:
        case messages.AskStatus():
            send(messages.StatusIs(request, status_of(daemon)))
        case messages.AskStats():
            seconds = {name: each.seconds for name, each in sorted(state.users.items())}
            send(messages.StatsAre(request, Stats(history.kernels(visible), seconds)))
        case messages.AskActivity():
            daemon.fleet.sensing.read(
                lambda read: send(messages.ActivityIs(request, activity_of(daemon, visible, read)))
            )
        case messages.AskSpans():
            send(messages.SpansAre(request, history.spans(visible, inquiry.after), history.latest))
        case messages.ListJobs():
            send(messages.JobsAre(request, reports.jobs(state, visible, inquiry.most)))
        case messages.Explain():
            if is_admin and reports.named(state, user, inquiry.job):
                visible = user  # an admin's own names go first
            send(messages.Explained(request, reports.explain(state, visible, inquiry.job)))
        case messages.CancelNamed():
            send(messages.Acknowledged(request, _cancel(daemon, user, is_admin, inquiry)))
        case _:
            _steer(daemon, user, is_admin, inquiry)
            send(messages.Acknowledged(request))


def _steer(
    daemon: "Daemon", user: str, is_admin: bool, order: messages.Drain | messages.Condemn
) -> None:
    fleet, device = daemon.fleet, order.device
    if not is_admin:
        raise Denied(
            "Only an admin may drain, quarantine or resume a device. See admins in config.toml."
        )
    if device >= len(fleet.workers):
        raise Unavailable(f"There is no device {device}. They are 0 to {len(fleet.workers) - 1}.")
    if fleet.workers[device].status.state == "gone":
        raise Unavailable(f"Device {device} has gone. {fleet.workers[device].status.problem}")
    if isinstance(order, messages.Condemn):
        fleet.condemn(device, order.reason)
        return
    log.info("%s %s device %d.", user, "drains" if order.is_drained else "resumes", device)
    fleet.workers[device].drain(order.is_drained)
    if not order.is_drained:
        fleet.pardon(device)


def _cancel(daemon: "Daemon", user: str, is_admin: bool, order: messages.CancelNamed) -> int:
    """A name means the caller's own jobs unless it says whose, since users' names may clash."""
    found = reports.named(daemon.state, order.user or user, order.job)
    # The keeper counts its own by their items.
    uncounted = sum(len(tasks) for client, tasks in found if client.is_keepers)
    found = found or reports.with_id(daemon.state, order.user or None, order.job)
    if not is_admin and (
        order.user not in ("", user) or any(c.user.name != user for c, _ in found)
    ):
        raise Denied("Only an admin may cancel another user's job.")
    for client, tasks in found:
        if client.user.name != user:
            log.info("%s cancels %d of %s's jobs.", user, len(tasks), client.user.name)
        daemon.tell(events.ClientSent(client.id, messages.Cancel(0, [t.job.id for t in tasks])))
    return sum(len(tasks) for _, tasks in found) - uncounted
