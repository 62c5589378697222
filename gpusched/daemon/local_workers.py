"""A worker that the daemon starts itself, and replaces when it dies."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpusched.daemon.children import Child
from gpusched.daemon.loop import log
from gpusched.daemon.workers import Worker
from gpusched.scheduler import events

if TYPE_CHECKING:
    from gpusched.daemon.fleet import Fleet


class LocalWorker(Worker):
    def __init__(
        self, fleet: "Fleet", index: int, device: str, earlier: Worker | None = None
    ) -> None:
        super().__init__(fleet, index, device, earlier)
        self.child = Child(self, self.on_exit, "gpusched_worker", fleet.address, **self.orders)
        self.status = replace(self.status, pid=self.child.process.pid)

    def kill(self) -> None:
        self.child.kill()

    def test(self) -> None:
        if self.is_alive or self.is_condemned:
            super().test()
        else:
            self._replace()

    def on_exit(self, how: str) -> None:
        self._bury(is_near=True)
        if self.status.state == "ready":
            log.warning("The worker of device %d %s. Starting another.", self.index, how)
            self._note("restart", f"Its worker {how}.")
            self.status = replace(self.status, state="starting")
            self._replace()
        elif not (self._awaits_retest or self.is_condemned):
            self._on_test_failed(f"its worker {how}.", counts=True)
        is_returning = not (self.health.is_given_up or self.is_condemned)
        self.fleet.tell(events.WorkerLost(self.index, is_returning))

    def _on_test_failed(self, reason: str, counts: bool) -> None:
        super()._on_test_failed(reason, counts)
        if self.status.state == "failed":
            self.kill()

    def _replace(self) -> None:
        self.fleet.workers[self.index] = LocalWorker(self.fleet, self.index, self.device, self)
