"""Decides how many of a Ray cluster's devices to hold. The bridge asks Ray for them."""

from time import monotonic
from typing import TYPE_CHECKING

from gpusched.daemon import inquiries
from gpusched.daemon.agents import BRIDGE
from gpusched.daemon.loop import log
from gpusched.daemon.ray_workers import RayWorker
from gpusched.errors import Error, Unavailable, rebuilt
from gpusched.protocol import messages
from gpusched.protocol.devices import DeviceStatus
from gpusched.scheduler import events, reports

if TYPE_CHECKING:
    from gpusched.daemon.server import Daemon

_STRAGGLER_SECONDS = 15.0  # that the start waits for more devices, once it has enough


class Cluster:
    def __init__(self, daemon: "Daemon") -> None:
        self.daemon, self.fleet, self._settings = daemon, daemon.fleet, daemon.config.ray
        self.kind = self._settings.kind
        self._posts: dict[int, RayWorker] = {}
        self._capacity: messages.Capacity | None = None
        self._wanted = self._splits = 0
        self._waiting = self._backlog = 0  # jobs at the last review, and at both of the last two
        self._spare_until = 0.0  # while it lasts, devices that are free are taken
        self._started = self._granted = monotonic()
        self._shown: list[DeviceStatus] = []
        if self._settings.address:
            daemon.agents.ensure(BRIDGE)

    @property
    def may_have_cpu_device(self) -> bool:
        return bool(self._settings.address) and self.kind != "cuda"

    def send(self, message: messages.ToBridge) -> None:
        if bridge := self.daemon.agents.running.get(BRIDGE):
            bridge.send(message)

    def receive(self, message: messages.FromBridge) -> None:
        match message:
            case messages.Capacity():
                if message.total > (self._capacity.total if self._capacity else 0):
                    self._spare_until = monotonic() + _STRAGGLER_SECONDS
                self.kind, self._capacity = message.kind, message
                self._ask()
                self.review_start()
            case messages.Granted():
                self._hire(message)
            case messages.PostLost(post, reason):
                if worker := self._posts.pop(post, None):
                    self._wanted -= worker.is_leaving
                    self._ask()
                    worker.on_exit(reason)
                else:
                    log.warning("An actor could not start: %s", reason)
                if not self._posts:
                    self._fail_start(Unavailable(f"Ray's actor could not start: {reason}"))
            case messages.Refused(_, problem):
                self._fail_start(rebuilt(problem.kind, problem.message))

    def on_bridge_lost(self, error: Error) -> None:
        self._capacity = None
        self._fail_start(error)
        for post in list(self._posts):
            self.receive(messages.PostLost(post, "the bridge to Ray has ended."))

    def review(self) -> None:
        """Once a second."""
        if not self._settings.address:
            return
        state, waiting = self.daemon.state, reports.backlog(self.daemon.state)
        if state.splits > self._splits:
            self._splits, self._spare_until = state.splits, monotonic() + _STRAGGLER_SECONDS
        self._backlog, self._waiting = min(waiting, self._waiting), waiting
        self._give_back()
        self._ask()
        self._stop_awaiting_successors()
        self.review_start()
        if not self.fleet.is_starting and self._shown != (shown := inquiries.statuses(self.daemon)):
            self._shown = shown
            for client in list(self.daemon.clients.values()):
                client.list_devices(0)

    def review_start(self) -> None:
        if not self.fleet.awaits_cluster:
            return
        now, settings = monotonic(), self._settings
        tried = sum(worker.status.state != "starting" for worker in self._posts.values())
        has_enough = tried >= settings.min_devices and now > self._granted + _STRAGGLER_SECONDS
        is_overdue = now > self._started + settings.wait_time
        if tried >= max(self._wanted, 1) or has_enough or (is_overdue and tried):
            self.fleet.awaits_cluster = False
            self.fleet.on_settled(0)
        elif is_overdue and not self._capacity:
            error = f"Ray at {settings.address} has not answered in {settings.wait_time:g} s."
            self._fail_start(Unavailable(error))
        elif is_overdue and self._capacity:
            unit = "GPU" if self.kind == "cuda" else "CPU"
            self._fail_start(
                Unavailable(
                    f"Ray has granted no {unit} in {settings.wait_time:g} s (ray.wait_time). It "
                    f"has {self._capacity.total}, with {self._capacity.free} free."
                )
            )

    def _fail_start(self, error: Exception) -> None:
        if self.fleet.awaits_cluster:
            self.fleet.awaits_cluster, self.fleet.failure = False, Unavailable(str(error))
            self.fleet.on_settled(0)

    def _hire(self, grant: messages.Granted) -> None:
        workers, ledgers = self.fleet.workers, self.daemon.state.workers
        vacant = (w.index for w in workers if w.status.state == "gone" and w.index not in ledgers)
        index, self._granted = next(vacant, len(workers)), monotonic()
        self._posts[grant.post] = worker = RayWorker(self, index, grant)
        if index < len(workers):
            worker.health.incidents = workers[index].health.incidents
        workers[index : index + 1] = [worker]

    def _ask(self) -> None:
        if not (capacity := self._capacity):
            return
        held, settings, backlog = len(self._posts), self._settings, self._backlog
        most = settings.max_devices or capacity.total
        takes_free = backlog or monotonic() < self._spare_until
        # A device that an actor is just taking is neither held nor free.
        pending = self._wanted if takes_free and capacity.total > held + capacity.free else 0
        wanted = max(
            held + max(backlog, capacity.free * bool(takes_free)), min(pending, capacity.total)
        )
        self._wanted = max(min(wanted, most), settings.min_devices)
        self.send(messages.Wanted(self._wanted))

    def _give_back(self) -> None:
        now, ledgers = monotonic(), self.daemon.state.workers
        staying = sum(w.index in ledgers and not w.is_leaving for w in self._posts.values())
        for worker in sorted(self._posts.values(), key=lambda w: (w.grant.is_near, -w.index)):
            if worker.status.state != "ready":
                continue
            if worker.has_run or ledgers[worker.index].runs:
                worker.has_run, worker.last_used = False, now
            is_idle = now > worker.last_used + self._settings.idle_time and not self._backlog
            is_needed = self._backlog or staying < self._settings.min_devices
            if worker.is_leaving and worker.is_empty:
                self._spare_until = 0.0
                worker.kill()
            elif worker.is_leaving and (is_needed or not worker.health.is_drained):
                worker.is_leaving, staying = False, staying + 1
                worker.drain(False)
            elif is_idle and staying > self._settings.min_devices and not worker.health.is_drained:
                worker.is_leaving, staying = True, staying - 1
                worker.drain(True)

    def _stop_awaiting_successors(self) -> None:
        ledgers = self.daemon.state.workers
        has_successor = any(ledger.up for ledger in ledgers.values())
        for worker in self.fleet.workers:
            if not isinstance(worker, RayWorker) or worker.is_alive or worker.index not in ledgers:
                continue
            if has_successor or monotonic() > worker.last_used + self._settings.wait_time:
                self.daemon.tell(events.WorkerLost(worker.index, returning=False))
