"""The daemon: feeds the scheduler its events, carries out its actions, and starts and stops."""

import os
import signal
from collections.abc import Callable
from functools import partial
from itertools import count
from time import monotonic

from msgspec.structs import replace

from gpusched.config import RELOADED, Config
from gpusched.daemon import systemd
from gpusched.daemon.admission import Admission, group_ids
from gpusched.daemon.agents import Agents
from gpusched.daemon.clients import Client
from gpusched.daemon.cluster import Cluster
from gpusched.daemon.compilers import Compilers
from gpusched.daemon.door import Door
from gpusched.daemon.fleet import Fleet
from gpusched.daemon.history import History
from gpusched.daemon.loop import Loop, log
from gpusched.daemon.segments import Segments
from gpusched.daemon.verdicts import Verdicts
from gpusched.daemon.workers import Worker
from gpusched.errors import ConfigError, Denied, Unavailable
from gpusched.processes import stop, wake_on
from gpusched.protocol import side
from gpusched.protocol.messages import Finished
from gpusched.scheduler import events, machine
from gpusched.scheduler.state import State, Store

_TICK_SECONDS, _HOUSEKEEPING_SECONDS = 0.005, 1.0
_NOTED_TOGETHER = 16  # runs, so that most round trips do not pay for it
_LOSSES = (events.ContextLost, events.WorkerLost, events.ClientLeft)


class Daemon:
    def __init__(self, read_config: Callable[[], Config], is_service: bool) -> None:
        self._read_config, self.is_service = read_config, is_service
        self.config = config = read_config()
        self.address = config.address or _default_address()
        self.keeps_state = is_service or config.state_dir is not None
        self.state = State(config.max_queued_jobs, Store(int(config.spill_memory)))
        self.history = History(self.state.timed, has_metrics=config.metrics_address is not None)
        self.clients: dict[int, Client] = {}
        self.client_numbers = count(1)
        self.is_announced = self.is_stopping = False
        self._running = True
        self._signals = wake_on(signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        self.admission, self.agents = Admission(self), Agents(self)
        self.loop = Loop(max_unread=2 * config.max_queued_jobs + 10_000)
        self.segments = Segments(lambda: self.config, self.loop.peers)
        verdicts = Verdicts(config.state_folder, self.keeps_state)
        self._door = Door(self)
        try:
            self.fleet = Fleet(self.loop, self.address, config, self.tell, verdicts)
        except Unavailable:
            self._door.close()
            raise
        self.compilers = Compilers(self.loop, self.address, config)
        self.cluster = Cluster(self)

    def tell(self, event: events.Event) -> None:
        if type(event) in _LOSSES:
            self._look_for_receipts()
        is_signed = type(event) is events.RunEnded and event.message.is_signed
        for action in machine.step(self.state, event, monotonic()):
            match action:
                case events.ToContext():
                    if context := self.fleet.contexts.get(action.context):
                        context.send(action.message)
                case events.ToClient() if is_signed and type(action.message) is Finished:
                    self.loop.defer(self.clients[action.client], action.message)
                case events.ToClient():
                    self.clients[action.client].send(action.message)
                case events.OpenContext():
                    self.fleet.open_context(action)
                case events.CloseContext():
                    self.fleet.close_context(action)
                case events.StopRun():
                    self.fleet.stop_run(action)
                case events.Accuse():
                    worker = self.fleet.workers[action.worker]
                    self.loop.call_later(0, partial(worker.quarantine, action.reason))
                case events.OpenSlab():
                    slab = self.segments.expect(action.slab, action.user)
                    if action.worker is not None:  # on another machine, its actor holds the slab
                        slab.mapped_by.add(self.fleet.workers[action.worker].token)
                case events.CloseSlab():
                    self.segments.remove(action.slab)

    def _look_for_receipts(self) -> None:
        for run in [run for each in self.state.contexts.values() for run in each.runs.values()]:
            if self.segments.is_set(run.tasks[0].job.receipt, run.client.user.name):
                self.tell(events.RunSigned(run.context.id, run.id))

    def is_empty(self, worker: Worker) -> bool:
        ledger = self.state.workers.get(worker.index)
        return not (worker.contexts or (ledger and ledger.copies))

    def stop(self) -> None:
        self._running = False

    def serve(self) -> None:
        """Until SIGTERM, SIGINT or `stop`."""
        self.loop.watch(self._signals, self._on_signal)
        try:
            self.fleet.when_started(self._on_devices_started)
            systemd.feed_watchdog(self.loop)
            self._keep_house()
            while self._running and not (self.is_stopping and self._is_idle()):
                timeout = self.compilers.enforce_deadlines()
                is_busy = any(worker.runs for worker in self.state.workers.values())
                self.loop.turn(_TICK_SECONDS if self.state.holding else timeout, is_busy)
                if len(self.state.timed) >= _NOTED_TOGETHER:
                    self.history.catch_up()
                if self.state.holding and monotonic() > self.state.now + _TICK_SECONDS:
                    self.tell(events.Tick())
        finally:
            self._shut_down()

    def announce(self) -> None:
        if not self.is_announced:
            self.is_announced = True
            log.info("Serving at %s", self.address)
            systemd.notify("READY=1", f"STATUS=Serving at {self.address}")

    def _on_devices_started(self) -> None:
        if self.is_service and self.fleet.failure:
            raise self.fleet.failure
        if self.is_service and not any(w.health.has_been_ready for w in self.fleet.workers):
            raise self.fleet.lack()
        self.agents.start()

    def _keep_house(self) -> None:
        self.state.idle_seconds = self.config.idle_context_time
        self.tell(events.Tick())
        self.history.catch_up()
        self.cluster.review()
        self.agents.send_tallies()
        self.loop.call_later(_HOUSEKEEPING_SECONDS, self._keep_house)

    def _is_idle(self) -> bool:
        return not any(user.jobs for user in self.state.users.values())

    def _on_signal(self) -> None:
        for number in os.read(self._signals, 64):
            if number == signal.SIGHUP:
                self._reload()
            elif self.is_stopping or not self.is_service:
                self.stop()
            else:
                self.is_stopping, seconds = True, self.config.stop_time
                log.info("Stopping once the jobs under way have ended, or in %g s.", seconds)
                systemd.notify("STOPPING=1", f"EXTEND_TIMEOUT_USEC={(seconds + 30) * 1e6:.0f}")
                self.loop.call_later(seconds, self.stop)

    def _reload(self) -> None:
        systemd.notify("RELOADING=1", f"MONOTONIC_USEC={monotonic() * 1e6:.0f}")
        try:
            new = self._read_config()
            self.admission.groups = group_ids(new.groups)
        except ConfigError as error:
            log.error("The settings stay as they were. %s", error)
        else:
            self._adopt(new)
        if self.is_announced:
            systemd.notify("READY=1")

    def _adopt(self, new: Config) -> None:
        self.config = replace(self.config, **{key: getattr(new, key) for key in RELOADED})
        for key in Config.__struct_fields__:
            if getattr(new, key) != getattr(self.config, key):
                log.warning("%s has changed, which takes a restart.", key)
        self._door.set_permissions()
        for client in self.clients.values():
            try:
                if client.credentials:
                    self.admission.local_user(client.credentials)
            except Denied:
                client.disconnect()
        for name, user in self.state.users.items():
            if user.quota != self.config.quota_of(name):
                self.tell(events.QuotaChanged(name, self.config.quota_of(name)))
        self.agents.reconfigure()
        log.info("The settings have been reloaded.")

    def _shut_down(self) -> None:
        self.loop.send_deferred()
        self._door.close()
        for compiler in self.compilers.processes:
            compiler.child.kill()
        # A worker waits for its contexts, so the card is free afterwards.
        workers = [worker.child.process for worker in self.fleet.local_workers]
        stop([compiler.child.process for compiler in self.compilers.processes] + workers, 5)
        stop([agent.child.process for agent in self.agents.running.values()], 10)


def _default_address() -> str:
    folder = os.path.dirname(side.SYSTEM_ADDRESS.removeprefix("ipc://"))
    return side.SYSTEM_ADDRESS if os.access(folder, os.W_OK) else side.own_address()
