"""What a client can ask about the daemon and its jobs, whoever submitted them."""

import contextlib
from pathlib import Path
from time import sleep
from typing import Any

from gpusched.errors import ArgumentError, NoSuchJob, Unavailable
from gpusched.protocol import detached, messages
from gpusched.protocol.detached import Entry
from gpusched.protocol.reports import Activity, Explanation, JobSummary, Stats, Status
from gpusched_client import keeping, tracing
from gpusched_client.geometry import whole_number
from gpusched_client.session import Session
from gpusched_client.sources import PathLike

_MAX_NAME_CHARACTERS = 200


def label(given: Any) -> str:
    """A name or an id as it can be sent, and as `options(name=)` keeps it."""
    if not isinstance(given, str):
        raise ArgumentError(f"A name or an id is text, such as 'd17' or '3.25', not {given!r:.60}.")
    return given[:_MAX_NAME_CHARACTERS].encode(errors="replace").decode()


class Inquiries:
    session: Session

    def status(self) -> Status:
        """The load on each device, and each user's."""
        return self.session.ask(messages.AskStatus, messages.StatusIs).status

    def stats(self) -> Stats:
        """Your kernels' times on each device, or everyone's for an admin, and each user's total."""
        return self.session.ask(messages.AskStats, messages.StatsAre).stats

    def activity(self) -> Activity:
        """What `gpusched top` shows."""
        return self.session.ask(messages.AskActivity, messages.ActivityIs).activity

    def trace(self, path: PathLike = tracing.DEFAULT_PATH, seconds: float | None = None) -> Path:
        """Write a timeline for ui.perfetto.dev: of your latest jobs, or of the next `seconds`."""
        return tracing.write(self.session, Path(path), seconds)

    def jobs(self, most: int = 100) -> list[JobSummary]:
        """Your unfinished jobs, then your detached ones. An admin gets everyone's."""
        most = max(whole_number("most", most, 10_000), 1)
        entries = keeping.ask(self.session, detached.ListAll(most)).entries
        live = self.session.ask(lambda n: messages.ListJobs(n, most), messages.JobsAre).jobs
        by_id = {job.id: job for job in live}
        return live + [_summary(entry, by_id.get(entry.under_way)) for entry in entries]

    def why(self, job: str) -> Explanation:
        """What a job, by its id or name, waits for or failed of, and what has happened to it."""
        job = label(job)
        with contextlib.suppress(NoSuchJob, Unavailable):
            entry = keeping.look(self.session, job)
            if not entry.unfinished and (live := self._explain(job)) and live.job.state != "failed":
                return live
            item = self._explain(entry.under_way) if entry.under_way else None
            if entry.unfinished and item and item.job.state != "failed":
                reason = item.reason
            elif entry.unfinished:
                reason = entry.obstacle or "It waits for its turn, on disk."
            elif entry.problem:
                reason = f"{entry.problem.kind}: {entry.problem.message}"
            else:
                reason = "It has ended, and its results can be fetched."
            summary = _summary(entry, item.job if item else None)
            return Explanation(summary, reason, [(entry.age, "It was stored.")])
        if not (live := self._explain(job)):
            raise NoSuchJob(f"You have no unfinished, lately failed or detached job {job!r}.")
        return live

    def _explain(self, job: str) -> Explanation | None:
        return self.session.ask(lambda n: messages.Explain(n, job), messages.Explained).explanation

    def cancel(self, job: str, user: str = "") -> int:
        """By id, or all of that name. An admin may say whose. Gives how many were stopped."""
        kept, job, user = 0, label(job), label(user)
        own = self.session.welcome.user
        if (
            not user
            and (like := self._explain(job))
            and (like.job.name, like.job.user) == (job, own)
        ):
            user = own  # or an admin's job named "d1" would take another's detached one with it
        try:
            with contextlib.suppress(NoSuchJob):
                kept = keeping.ask(self.session, detached.Order(job, "cancel", user)).count
        finally:  # attached jobs must stop even where the store cannot be written
            live = self.session.ask(
                lambda n: messages.CancelNamed(n, job, user), messages.Acknowledged
            )
        return kept + live.count

    def drain(self, device: int, is_drained: bool = True) -> None:
        """Let its jobs end and move its arrays away, until `resume`. Only an admin may."""
        index = whole_number("device", device, 1 << 16)
        self.session.ask(lambda n: messages.Drain(n, index, is_drained), messages.Acknowledged)

    def quarantine(self, device: int, reason: str) -> None:
        """Stop trusting its card, and what it holds, until `resume`. Only an admin may."""
        index, text = whole_number("device", device, 1 << 16), label(str(reason))
        self.session.ask(lambda n: messages.Condemn(n, index, text), messages.Acknowledged)

    def resume(self, device: int) -> None:
        """A quarantined one is first tested again, which this waits for."""
        self.drain(device, False)
        while self.status().devices[device].status.state == "starting":
            sleep(0.02)


def _summary(entry: Entry, item: JobSummary | None) -> JobSummary:
    """`item` is its oldest that is under way."""
    counts = {"queued": entry.unfinished, "failed": entry.failed, "cancelled": entry.cancelled}
    state: Any = next((state for state, count in counts.items() if count), "done")
    detail = f"detached: {entry.done:,} of {entry.items:,} done"
    detail += f", {entry.failed:,} failed" * bool(entry.failed)
    names = entry.id, entry.user, entry.name, entry.kernel
    devices = item.devices if item else []
    return JobSummary(
        *names, "running" if devices else state, entry.age, entry.priority, devices, detail
    )
