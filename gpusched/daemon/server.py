"""The daemon: feeds the scheduler its events, and carries out its actions."""

import os
import resource
import signal
import socket
from functools import partial
from time import monotonic

from gpusched.config import Config
from gpusched.daemon.clients import Client
from gpusched.daemon.compilers import Compilers
from gpusched.daemon.door import Door
from gpusched.daemon.fleet import Fleet
from gpusched.daemon.loop import Loop, log
from gpusched.daemon.segments import Segments
from gpusched.errors import Unavailable
from gpusched.processes import stop, wake_on
from gpusched.protocol import side
from gpusched.scheduler import events, machine
from gpusched.scheduler.state import State, Store

_TICK_SECONDS = 0.005


class Daemon:
    def __init__(self, config: Config) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self.config = config
        self.address = config.address or _default_address()
        self.state = State(config.max_queued_jobs, Store(config.spill_memory_mib << 20))
        self.clients: dict[int, Client] = {}
        self.loop = Loop(max_unread=2 * config.max_queued_jobs + 10_000)
        self.segments = Segments(config.pinned_memory_mib << 20, self.loop.peers)
        self._door = Door(self)
        self.fleet = Fleet(self.loop, self.address, config, self.tell)
        self.compilers = Compilers(self.loop, self.address, config)
        self._running = True

    def tell(self, event: events.Event) -> None:
        for action in machine.step(self.state, event, monotonic()):
            match action:
                case events.ToContext():
                    if context := self.fleet.contexts.get(action.context):
                        context.send(action.message)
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
                    self.segments.expect(action.slab, action.user)
                case events.CloseSlab():
                    self.segments.remove(action.slab)

    def stop(self) -> None:
        self._running = False

    def serve(self, announce: bool = False) -> None:
        """Until SIGTERM, SIGINT or `stop`."""
        self.loop.watch(wake_on(signal.SIGTERM, signal.SIGINT), self.stop)
        try:
            if announce:
                self.fleet.when_started(self._announce)
            while self._running:
                timeout = self.compilers.enforce_deadlines()
                is_busy = any(worker.runs for worker in self.state.workers.values())
                self.loop.turn(_TICK_SECONDS if self.state.holding else timeout, is_busy)
                if self.state.holding and monotonic() > self.state.now + _TICK_SECONDS:
                    self.tell(events.Tick())
        finally:
            self._shut_down()

    def _announce(self) -> None:
        """Say that it is serving, to the log and to systemd."""
        if not self.state.workers:
            raise Unavailable("The daemon has no working device.")
        log.info("Serving at %s", self.address)
        if path := os.environ.get("NOTIFY_SOCKET"):
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
                notices.sendto(b"READY=1", side.unix_name(path))

    def _shut_down(self) -> None:
        self._door.close()
        for compiler in self.compilers.processes:
            compiler.kill()
        # A worker waits for its contexts, so the card is free afterwards.
        stop([child.process for child in (*self.compilers.processes, *self.fleet.workers)], 5)


def _default_address() -> str:
    folder = os.path.dirname(side.SYSTEM_ADDRESS.removeprefix("ipc://"))
    return side.SYSTEM_ADDRESS if os.access(folder, os.W_OK) else side.own_address()
