"""A worker under a Ray actor. When it dies, its device and all that it held are gone."""

from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpusched.daemon.loop import log
from gpusched.daemon.workers import Worker
from gpusched.protocol import messages
from gpusched.scheduler import events

if TYPE_CHECKING:
    from gpusched.daemon.cluster import Cluster


class RayWorker(Worker):
    def __init__(self, cluster: "Cluster", index: int, grant: messages.Granted) -> None:
        super().__init__(cluster.fleet, index, "cpu" if cluster.kind == "cpu" else "cuda:0")
        self._cluster, self.grant = cluster, grant
        self.status = replace(self.status, node=grant.node)
        self.is_leaving, self.last_used, self._dismissals = False, monotonic(), 0
        cluster.send(messages.Assign(grant.post, self.token, self.orders))

    def kill(self) -> None:
        """It is called each second until the worker has gone."""
        self._dismissals += 1
        if self._dismissals > self.fleet.config.frozen_time:
            self._cluster.kill_bridge()
        self._cluster.send(messages.Dismiss(self.grant.post))

    @property
    def card(self) -> str:
        return self.status.uuid or f"{self.grant.node}-{self.index}"

    def announcement(self, ready: events.WorkerReady) -> events.WorkerReady:
        if self._cluster.drained[self._place] > 0:
            self._cluster.drained[self._place] -= 1
            self.health.is_drained = True
        if (grant := self.grant).is_near:
            return ready
        uuid = ready.uuid or f"post {grant.post}"  # so that no CPU device takes it for a peer
        return replace(
            ready, uuid=uuid, peers=(), latency=grant.latency, byte_seconds=grant.byte_seconds
        )

    def on_exit(self, how: str) -> None:
        self.forget()
        self._bury(self.grant.is_near)
        self._cluster.drained[self._place] += self.health.is_drained and not self.is_leaving
        if self.is_leaving and self.is_empty:
            problem = "It was idle, and has been given back to Ray."
            log.info("Device %d: %s", self.index, problem)
        else:
            problem = f"It was lost, on {self.grant.node}: {how}"
            log.warning("Device %d: %s", self.index, problem)
            self._note("restart", problem)
        self.status = replace(self.status, state="gone", problem=problem)
        self.write_off()

    def write_off(self) -> None:
        """Jobs wait for the last device's successor, rather than fail at once."""
        is_last = not any(worker.status.state == "ready" for worker in self.fleet.workers)
        self.fleet.tell(events.WorkerLost(self.index, returning=is_last, loses_memory=True))
        if is_last:
            self._cluster.await_successor(self.index)

    @property
    def is_usable(self) -> bool:
        """Or it soon may be."""
        is_out = self.is_condemned or self.health.is_given_up or self.status.state == "failed"
        return not (is_out or (self.health.is_drained and not self.is_leaving))

    @property
    def _place(self) -> str:
        return self.status.uuid or self.grant.node

    @property
    def is_empty(self) -> bool:
        return self._cluster.daemon.is_empty(self)
