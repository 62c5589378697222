"""Answers `gpusched status`, `jobs`, `why`, `cancel` and `drain`, by the caller's rights."""

from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpusched.daemon.loop import log
from gpusched.errors import Denied, Unavailable
from gpusched.protocol import messages
from gpusched.protocol.devices import DeviceStatus
from gpusched.protocol.reports import DeviceLoad, Status
from gpusched.scheduler import events, reports

if TYPE_CHECKING:
    from gpusched.daemon.server import Daemon


def statuses(daemon: "Daemon") -> list[DeviceStatus]:
    found = []
    for worker in daemon.fleet.workers:
        status, ledger = worker.status, daemon.state.workers.get(worker.index)
        if worker.health.is_drained and status.state == "ready":
            is_empty = not (worker.contexts or (ledger and ledger.copies))
            status = replace(status, state="drained" if is_empty else "draining")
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


def answer(daemon: "Daemon", user: str, inquiry: messages.Inquiry) -> messages.Answer:
    state, is_admin, request = daemon.state, daemon.admission.is_admin(user), inquiry.request
    visible, state.now = None if is_admin else user, monotonic()
    match inquiry:
        case messages.AskStatus():
            return messages.StatusIs(request, status_of(daemon))
        case messages.ListJobs():
            return messages.JobsAre(request, reports.jobs(state, visible, inquiry.most))
        case messages.Explain():
            return messages.Explained(request, reports.explain(state, visible, inquiry.job))
        case messages.CancelNamed():
            return messages.Acknowledged(request, _cancel(daemon, user, is_admin, inquiry))
    if not is_admin:
        raise Denied("Only an admin may drain or resume a device. See admins in config.toml.")
    if inquiry.device >= len(workers := daemon.fleet.workers):
        raise Unavailable(f"There is no device {inquiry.device}. They are 0 to {len(workers) - 1}.")
    log.info(
        "%s %s device %d.", user, "drains" if inquiry.is_drained else "resumes", inquiry.device
    )
    workers[inquiry.device].drain(inquiry.is_drained)
    return messages.Acknowledged(request)


def _cancel(daemon: "Daemon", user: str, is_admin: bool, order: messages.CancelNamed) -> int:
    """A name means the caller's own jobs unless it says whose, since users' names may clash."""
    is_id = order.job.replace(".", "", 1).isdecimal()
    found = list(reports.find(daemon.state, order.user or (None if is_id else user), order.job))
    if not is_admin and (
        order.user not in ("", user) or any(c.user.name != user for c, _ in found)
    ):
        raise Denied("Only an admin may cancel another user's job.")
    for client, tasks in found:
        daemon.tell(events.ClientSent(client.id, messages.Cancel(0, [t.job.id for t in tasks])))
    return sum(len(tasks) for _, tasks in found)
