"""The daemon's side of one device: its worker, its contexts, its warm spare and its quarantine."""

import os
import signal
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gpusched.daemon.health import Health
from gpusched.daemon.loop import Peer, log
from gpusched.processes import await_exit
from gpusched.protocol import messages
from gpusched.protocol.codec import Decoder
from gpusched.protocol.devices import DeviceInfo, DeviceStatus, Limits
from gpusched.protocol.messages import Cause
from gpusched.scheduler import events

if TYPE_CHECKING:
    from gpusched.daemon.fleet import Fleet

_CONTEXT_BYTES = 600 << 20  # what a context holds of its card before any job
_START_SECONDS = 90
_STILLBORN_CONTEXTS = 3  # in a row, before their device is blamed


class Context(Peer):
    decoder = Decoder[messages.FromContext](messages.FromContext)

    def __init__(self, worker: "Worker") -> None:
        super().__init__(worker.loop)
        self.worker = worker
        self.id: int | None = None  # the scheduler's, once it has a user
        self.user: str | None = None
        self.pid: int | None = None  # of the process here that has shown its credential
        self.has_hung_up = False  # until then, that pid is surely its own
        self.own_pid = 0  # on its machine
        self.early = []  # until it has passed its test

    def receive(self, message: messages.FromContext) -> None:
        worker = self.worker
        if isinstance(message, messages.Ran) and self.id is not None:
            worker.has_run = True
            worker.health.has_worked |= message.measured is not None
            worker.fleet.tell(events.RunEnded(self.id, message))
            if worker.wants_spare:  # only now, since a starting context slows the card
                worker.start_spare()
        elif isinstance(message, messages.Ready) and message.device:
            self.own_pid = message.pid
            self.send_early()
            worker.on_opened(self, message.device)


class Worker(Peer):
    decoder = Decoder[messages.FromWorker](messages.FromWorker)

    def __init__(
        self, fleet: "Fleet", index: int, device: str, earlier: "Worker | None" = None
    ) -> None:
        super().__init__(fleet.loop)
        self.fleet, self.index, self.device = fleet, index, device
        unknown = DeviceStatus(
            device, "cpu" if device == "cpu" else "cuda", "starting", 0, 0, "", "", Limits()
        )
        self.status: DeviceStatus = earlier.status if earlier else unknown
        self.is_alive, self.has_run = True, False
        self.health: Health = earlier.health if earlier else Health()
        self.contexts: dict[bytes, Context] = {}
        self.spare: Context | None = None
        self.wants_spare = self._is_watched = self._awaits_retest = False
        self.is_condemned: bool = earlier.is_condemned if earlier else False
        self._tester: Context | None = None  # whose start decides whether the device is ready
        self._stillborn, self._unanswered = 0, -_START_SECONDS
        self._ping()

    def kill(self) -> None:
        raise NotImplementedError

    def on_exit(self, how: str) -> None:
        raise NotImplementedError

    def write_off(self) -> None:
        self.fleet.tell(events.WorkerLost(self.index, returning=False))

    def announcement(self, ready: events.WorkerReady) -> events.WorkerReady:
        return ready

    @property
    def orders(self) -> dict[str, Any]:
        """What its process starts with, wherever that runs."""
        return {"device": self.device, "frozen_seconds": int(self.fleet.config.frozen_time)}

    @property
    def card(self) -> str:
        return self.status.uuid or f"device-{self.index}"

    def receive(self, message: messages.FromWorker) -> None:
        self._unanswered = 0
        match message:
            case messages.Ready():
                self.status = replace(self.status, pid=message.pid)
                self.test()
            case messages.Sensed(sensors):
                self.fleet.sensing.on_sensed(self.index, sensors)
            case messages.CardFailed(reason):
                self.quarantine(reason, is_memory_bad=True)
            case messages.ContextExited() if context := self.contexts.pop(message.token, None):
                self._on_context_exit(context, message)

    def start_spare(self) -> None:
        self.wants_spare = False
        if not self.health.is_drained:
            self.spare = self.spare or self._start_context()

    def take_context(self, debug: bool) -> Context:
        if debug:
            return self._start_context(debug)
        context, self.spare = self.spare or self._start_context(), None
        self.wants_spare = self.fleet.config.spare_context
        return context

    def on_opened(self, context: Context, info: DeviceInfo) -> None:
        self._stillborn = 0
        if context is not self._tester:
            return
        memory = self.status.memory if self.health.has_been_ready else self._memory_of(info)
        self.status = DeviceStatus(
            info.name,
            info.kind,
            "ready",
            memory,
            self.status.pid,
            info.uuid,
            info.target,
            info.limits,
            traits=info.traits,
            node=self.status.node,
        )
        self._tester = None
        self.health.on_ready()
        if self.fleet.verdicts.against(self.card) is not None:
            self.obey_verdict()
            self.fleet.on_settled(info.visible_cards)
            return
        if info.uuid and not self._is_watched:
            self._is_watched = self.send(messages.Watch(info.uuid))
        peers = info.peers if self.fleet.config.peer_copies else ()
        threads = info.limits.processors * info.limits.threads_per_processor * (info.kind == "cuda")
        most = self.fleet.config.max_contexts or min(max(memory // 10 // _CONTEXT_BYTES, 2), 16)
        log.info("Device %d is ready: %s %s", self.index, info.name, info.uuid)
        ready = events.WorkerReady(self.index, info.target, memory, info.uuid, peers, threads, most)
        self.fleet.tell(replace(self.announcement(ready), is_drained=self.health.is_drained))
        if self.health.is_drained:
            self.drain(True)
        self.fleet.on_settled(info.visible_cards)

    def drain(self, is_drained: bool) -> None:
        self.health.is_drained = is_drained
        self.fleet.tell(events.WorkerDrained(self.index, is_drained))
        if is_drained and self.spare and self.spare is not self._tester:
            self._stop_spare()
        elif self.status.state == "ready" and self.fleet.config.spare_context:
            self.start_spare()

    def _stop_spare(self) -> None:
        if self.spare:
            self.send(messages.StopContext(self.spare.token))
        self.spare = None

    def quarantine(self, reason: str, is_memory_bad: bool = False) -> None:
        if self.status.state == "ready":
            self._await_retest(reason, is_memory_bad)
        self.fleet.tell(events.WorkerQuarantined(self.index, is_memory_bad))

    def obey_verdict(self) -> None:
        """The short test would pass, so only an admin brings it back."""
        reason = self.fleet.verdicts.against(self.card)
        problem = f"{self.device} is quarantined until `gpusched resume {self.index}`: {reason}"
        self.status = replace(self.status, state="quarantined", problem=problem)
        self.is_condemned, self._tester = True, None
        log.error("Device %d, %s", self.index, problem)
        self._note("quarantine", problem)
        self._stop_spare()
        self.fleet.tell(events.WorkerQuarantined(self.index, is_memory_bad=True))
        self._dismiss_if_empty()

    def _dismiss_if_empty(self) -> None:
        """Only now, since until its contexts have gone their copies may still land."""
        if self.is_condemned and all(context.id is None for context in self.contexts.values()):
            self.write_off()

    def _note(self, kind: str, text: str) -> None:
        self.health.incidents[kind] += 1
        self.fleet.incidents.append((monotonic(), self.index, kind, text))

    def _bury(self, is_near: bool) -> None:
        self.is_alive = False
        for context in self.contexts.values():
            if context.pid and is_near:  # until it has died, its copies may still land
                if not context.has_hung_up:  # Ray may be slow to kill its worker
                    with suppress(ProcessLookupError, PermissionError):
                        os.kill(context.pid, signal.SIGKILL)
                await_exit(context.pid, seconds=5)
            self._lose(context)
        self.contexts.clear()

    def _memory_of(self, info: DeviceInfo) -> int:
        """What another program holds now may be free later, so jobs wait for that."""
        memory = info.memory
        if info.kind == "cuda":
            memory = max(info.free_memory - _CONTEXT_BYTES, info.memory - 3 * _CONTEXT_BYTES, 0)
        memory //= self.fleet.sharing(self)
        return min(memory, int(self.fleet.config.device_memory or memory))

    def _ping(self) -> None:
        """It counts pings, so that a pause of the whole machine harms nobody."""
        if not self.is_alive:
            return
        self._unanswered += 1
        if self._unanswered > self.fleet.config.frozen_time:
            log.warning("The worker of device %d has frozen.", self.index)
            self.kill()
        elif self._unanswered > 0:
            self.send(messages.Ping())
        self.loop.call_later(1, self._ping)

    def _on_context_exit(self, context: Context, exit: messages.ContextExited) -> None:
        self._lose(context)
        self._stillborn += context.early is not None and exit.cause is Cause.UNKNOWN
        is_card = exit.cause in (Cause.CARD, Cause.CARD_MEMORY)
        if context is self._tester:
            self._on_test_failed(exit.reason, counts=exit.cause is not Cause.CROWDED)
        elif is_card or self._stillborn >= _STILLBORN_CONTEXTS:
            self._stillborn = 0
            self.quarantine(exit.reason.partition("\n")[0], exit.cause is Cause.CARD_MEMORY)
        if context.id is not None:
            lost = events.ContextLost(
                context.id, exit.cause, exit.reason, exit.progress, exit.overdue, exit.overruns
            )
            self.fleet.tell(lost)
            self.health.incidents["crash"] += exit.cause is not Cause.STOPPED or bool(exit.overdue)
            self._dismiss_if_empty()
        is_wanted = context.id is not None or exit.cause is Cause.UNKNOWN
        if is_wanted and self.fleet.config.spare_context and self.status.state == "ready":
            self.start_spare()

    def test(self) -> None:
        """A context opens the device, finds out what it is, and runs a known-answer kernel."""
        self._awaits_retest = False
        if self.is_alive and not self.is_condemned:
            self._stop_spare()
            self._tester = self.spare = self._start_context()

    def _on_test_failed(self, reason: str, counts: bool) -> None:
        self._tester = None
        self.health.failed_tests += counts
        if self.health.has_been_ready:
            self._await_retest(reason, is_hardware=True)
            if self.health.is_given_up:
                self.write_off()
        elif self.status.state != "failed":
            problem = f"{self.device} cannot be used: {reason}"
            self.status = replace(self.status, state="failed", problem=problem)
            log.error("%s", problem)
            self.fleet.on_settled(0)

    def _await_retest(self, reason: str, is_hardware: bool) -> None:
        problem = f"{self.device} is quarantined: {reason}"
        seconds = self.health.next_wait(is_hardware)
        if self.status.state != "quarantined":
            self._note("quarantine", problem)
        self.status = replace(self.status, state="quarantined", problem=problem)
        log.error("Device %d, %s It is tested again in %g s.", self.index, problem, seconds)
        self._awaits_retest = True
        self.loop.call_later(seconds, self.test)

    def _start_context(self, debug: bool = False) -> Context:
        context = Context(self)
        self.contexts[context.token] = context
        self.send(messages.StartContext(context.token, debug))
        self.loop.call_later(_START_SECONDS, partial(self._give_up_on, context.token))
        return context

    def _give_up_on(self, token: bytes) -> None:
        if (context := self.contexts.get(token)) and context.early is not None:
            self.send(messages.StopContext(token))
            self.quarantine(f"a context has not started within {_START_SECONDS} s.")

    def _lose(self, context: Context) -> None:
        context.forget()
        self.fleet.contexts.pop(context.id or 0, None)
        if context is self.spare:
            self.spare = None
