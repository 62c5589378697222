"""Decides how many of a Ray cluster's devices to hold. The bridge asks Ray for them."""

from collections import Counter
from time import monotonic
from typing import TYPE_CHECKING

from gpusched.daemon import inquiries
from gpusched.daemon.agents import BRIDGE
from gpusched.daemon.loop import log
from gpusched.daemon.ray_workers import RayWorker
from gpusched.errors import Error, Unavailable
from gpusched.protocol import messages
from gpusched.protocol.devices import DeviceStatus
from gpusched.scheduler import events, reports

if TYPE_CHECKING:
    from gpusched.daemon.server import Daemon

_STRAGGLER_SECONDS = 15.0  # that the start waits for more devices, once it has enough
_CLAIM_SECONDS = 60.0  # for an actor to start on a free device, which is meanwhile not free


class Cluster:
    def __init__(self, daemon: "Daemon") -> None:
        self.daemon, self.fleet, self._settings = daemon, daemon.fleet, daemon.config.ray
        self.kind = self._settings.kind
        self._posts: dict[int, RayWorker] = {}
        self._capacity: messages.Capacity | None = None
        self.drained = Counter[str]()  # by an admin, and then lost: by the card or the node
        self._awaited: dict[int, float] = {}  # until when jobs wait for each device's successor
        self._claimed, self._claimed_until = 0, 0.0
        self._wanted = self._splits = self._losses = 0
        self._waiting = self._backlog = 0  # jobs at the last review, and at both of the last two
        self._spare_until = 0.0  # while it lasts, devices that are free are taken
        self._started = self._granted = monotonic()
        self._shown: list[DeviceStatus] = []
        if self._settings.address:
            daemon.agents.ensure(BRIDGE)
            daemon.state.may_grow = self._settings.max_devices != 1

    @property
    def may_have_cpu_device(self) -> bool:
        return bool(self._settings.address) and self.kind != "cuda"

    def send(self, message: messages.ToBridge) -> None:
        if bridge := self.daemon.agents.running.get(BRIDGE):
            bridge.send(message)

    def kill_bridge(self) -> None:
        if bridge := self.daemon.agents.running.get(BRIDGE):
            log.warning("The bridge to Ray has frozen.")
            bridge.child.kill()

    def receive(self, message: messages.FromBridge) -> None:
        match message:
            case messages.Capacity():
                if message.total > (self._capacity.total if self._capacity else 0):
                    self._spare_until = monotonic() + _STRAGGLER_SECONDS
                self.kind, self._capacity = message.kind, message
                self._ask()
                self._review_start()
            case messages.Granted():
                self._hire(message)
            case messages.PostLost(post, reason):
                if worker := self._posts.pop(post, None):
                    self._claimed = 0
                    self._ask()
                    worker.on_exit(reason)
                else:
                    log.warning("An actor could not start: %s", reason)
                self._losses += 1
                if not self._posts and self._losses >= self._wanted:
                    self._fail_start(f"Ray's actor could not start: {reason}")
            case messages.Refused(_, problem):
                self._fail_start(problem.message)

    def on_bridge_lost(self, error: Error) -> None:
        self._capacity = None
        self._fail_start(str(error))
        for post in list(self._posts):
            self.receive(messages.PostLost(post, "the bridge to Ray has ended."))

    def await_successor(self, device: int) -> None:
        self._awaited.setdefault(device, monotonic() + self._settings.wait_time)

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
        self._review_start()
        if not self.fleet.is_starting and self._shown != (shown := inquiries.statuses(self.daemon)):
            self._shown = shown
            for client in list(self.daemon.clients.values()):
                client.list_devices(0)

    def _review_start(self) -> None:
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
            self._fail_start(
                f"Ray at {settings.address} has not answered in {settings.wait_time:g} s."
            )
        elif is_overdue and self._capacity:
            unit = "GPU" if self.kind == "cuda" else "CPU"
            self._fail_start(
                f"Ray has granted no {unit} in {settings.wait_time:g} s (ray.wait_time). It "
                f"has {self._capacity.total}, with {self._capacity.free} free."
            )

    def _fail_start(self, reason: str) -> None:
        if self.fleet.awaits_cluster:
            self.fleet.awaits_cluster, self.fleet.failure = False, Unavailable(reason)
            self.fleet.on_settled(0)

    def _hire(self, grant: messages.Granted) -> None:
        workers = self.fleet.workers
        vacant = (w.index for w in workers if w.status.state == "gone")
        index, self._granted = next(vacant, len(workers)), monotonic()
        self._posts[grant.post] = worker = RayWorker(self, index, grant)
        if index < len(workers):
            worker.health.incidents = workers[index].health.incidents
        workers[index : index + 1] = [worker]

    def _ask(self) -> None:
        if not (capacity := self._capacity):
            return
        held, settings, now = len(self._posts), self._settings, monotonic()
        usable = sum(worker.is_usable for worker in self._posts.values())
        if now > self._claimed_until:
            self._claimed = 0
        free = min(capacity.free, max(settings.min_devices - usable, 0))
        if self._backlog or now < self._spare_until:
            free = min(capacity.free, (settings.max_devices or capacity.total) - usable)
        if held + free > max(self._claimed, held):
            self._claimed, self._claimed_until = held + free, now + _CLAIM_SECONDS
        from_autoscaler = min(held + self._backlog, settings.max_devices or 0)
        self._wanted = max(held, self._claimed, from_autoscaler, settings.min_devices)
        self.send(messages.Wanted(self._wanted))

    def _give_back(self) -> None:
        now, state, settings = monotonic(), self.daemon.state, self._settings
        ready = [w for w in self._posts.values() if w.status.state == "ready" and w.is_usable]
        spare = sum(not worker.is_leaving for worker in ready) - settings.min_devices
        room = state.host.memory - state.host.used
        for worker in sorted(ready, key=lambda w: (not w.is_leaving, w.grant.is_near, -w.index)):
            ledger = state.workers[worker.index]
            if worker.has_run or ledger.runs:
                worker.has_run, worker.last_used = False, now
            is_moving = any(context.moves for context in ledger.contexts.values())
            is_idle = not worker.is_leaving and now > worker.last_used + settings.idle_time
            may_leave = not self._backlog and (is_moving or ledger.used <= room)
            if worker.is_leaving and worker.is_empty:
                self._spare_until = 0.0
                worker.kill()
            elif worker.is_leaving and not (may_leave and spare >= 0 and worker.health.is_drained):
                worker.is_leaving, worker.last_used, spare = False, now, spare + 1
                worker.drain(False)
            elif may_leave and spare > 0 and is_idle:
                worker.is_leaving, spare = True, spare - 1
                worker.drain(True)
            if worker.is_leaving and not is_moving:
                room -= ledger.used

    def _stop_awaiting_successors(self) -> None:
        has_successor = any(ledger.up for ledger in self.daemon.state.workers.values())
        for device, deadline in list(self._awaited.items()):
            state = self.fleet.workers[device].status.state
            if (
                state == "ready"
                or (has_successor and state != "starting")
                or monotonic() > deadline
            ):
                del self._awaited[device]
                if state != "ready":
                    self.daemon.tell(events.WorkerLost(device, returning=False))
