"""The daemon's side of each device: its worker, its contexts and its warm spare."""

from collections.abc import Callable

from msgspec.structs import replace

from gpusched.config import Config, has_cards
from gpusched.daemon.children import Child
from gpusched.daemon.loop import Loop, Peer, log
from gpusched.processes import await_exit
from gpusched.protocol import messages
from gpusched.protocol.codec import Decoder
from gpusched.protocol.devices import DeviceInfo, DeviceStatus, Limits
from gpusched.scheduler import events

_CONTEXT_BYTES = 600 << 20  # what a context holds of its card before any job


class Context(Peer):
    decoder = Decoder[messages.FromContext](messages.FromContext)

    def __init__(self, worker: "Worker") -> None:
        super().__init__(worker.loop)
        self.worker = worker
        self.id: int | None = None  # the scheduler's, once it has a user
        self.user: int | None = None
        self.pid: int | None = None  # known once it has shown its credential
        self._early: list[messages.Message] | None = []  # until it has connected

    def send(self, message: messages.Message) -> bool:
        if self._early is None:
            return super().send(message)
        self._early.append(message)
        return True

    def receive(self, message: messages.FromContext) -> None:
        worker = self.worker
        if isinstance(message, messages.Ran) and self.id is not None:
            worker.fleet.tell(events.RunEnded(self.id, message))
            if worker.wants_spare:  # only now, since a starting context slows the card
                worker.start_spare()
        elif isinstance(message, messages.Ready) and message.device:
            early, self._early = self._early or [], None
            for waiting in early:
                self.send(waiting)
            worker.on_opened(message.device)


class Worker(Child):
    decoder = Decoder[messages.FromWorker](messages.FromWorker)

    def __init__(self, fleet: "Fleet", index: int, device: str) -> None:
        super().__init__(fleet.loop, "gpusched_worker", fleet.address, device=device)
        self.fleet, self.index, self.device = fleet, index, device
        kind = "cpu" if device == "cpu" else "cuda"
        self.status = DeviceStatus(device, kind, "starting", 0, self.process.pid, "", "", Limits())  # type: ignore[arg-type]
        self.contexts: dict[bytes, Context] = {}
        self.spare: Context | None = None
        self.wants_spare = False

    def receive(self, message: messages.FromWorker) -> None:
        if isinstance(message, messages.Ready):
            self.start_spare()  # the first context also finds out what the device is
        elif context := self.contexts.pop(message.token, None):
            self._lose(context)
            if self.status.state == "starting":
                self._fail(message.reason)
            elif context.id is not None:
                self.fleet.tell(
                    events.ContextLost(
                        context.id, message.faulted, message.reason, message.progress
                    )
                )
                if self.fleet.config.spare_context and not self.spare:
                    self.start_spare()

    def start_spare(self) -> None:
        self.wants_spare = False
        self.spare = self.spare or self._start_context()

    def take_context(self) -> Context:
        context, self.spare = self.spare or self._start_context(), None
        self.wants_spare = self.fleet.config.spare_context
        return context

    def on_opened(self, info: DeviceInfo) -> None:
        if self.status.state != "starting":
            return
        memory = info.free_memory - (_CONTEXT_BYTES if info.kind == "cuda" else 0)
        memory = max(memory, 0) // self.fleet.sharing(self.device)
        if cap := self.fleet.config.device_memory_mib:
            memory = min(memory, cap << 20)
        self.status = DeviceStatus(
            info.name,
            info.kind,
            "ready",
            memory,
            self.process.pid,
            info.uuid,
            info.target,
            info.limits,
        )
        peers = info.peers if self.fleet.config.peer_copies else ()
        log.info("Device %d is ready: %s %s", self.index, info.name, info.uuid)
        threads = info.limits.processors * info.limits.threads_per_processor * (info.kind == "cuda")
        ready = events.WorkerReady(self.index, info.target, memory, info.uuid, peers, threads)
        self.fleet.tell(ready)
        self.fleet.on_settled(info.visible_cards)

    def on_exit(self, how: str) -> None:
        for context in self.contexts.values():
            if context.pid:  # it is dying too, but until then its copies may still land
                await_exit(context.pid, seconds=5)
            self._lose(context)
        if self.status.state == "ready":
            log.warning("The worker of device %d %s. Starting another.", self.index, how)
            self.fleet.workers[self.index] = Worker(self.fleet, self.index, self.device)
            self.fleet.tell(events.WorkerLost(self.index, returning=True))
        elif self.status.state == "starting":
            self._fail(f"its worker {how}.")

    def _start_context(self) -> Context:
        context = Context(self)
        self.contexts[context.token] = context
        self.send(messages.StartContext(context.token))
        return context

    def _lose(self, context: Context) -> None:
        context.forget()
        self.fleet.contexts.pop(context.id or 0, None)
        if context is self.spare:
            self.spare = None

    def _fail(self, reason: str) -> None:
        problem = f"{self.device} cannot be used: {reason}"
        self.status = replace(self.status, state="failed", problem=problem)
        log.error("%s", problem)
        self.kill()
        self.fleet.tell(events.WorkerLost(self.index, returning=False))
        self.fleet.on_settled(0)


class Fleet:
    def __init__(
        self, loop: Loop, address: str, config: Config, tell: Callable[[events.Event], None]
    ) -> None:
        self.loop, self.address, self.config, self.tell = loop, address, config, tell
        self.contexts: dict[int, Context] = {}
        self._waiting: list[Callable[[], None]] | None = []
        # Only CUDA can count the cards, so the first card's context is asked.
        self._counting = config.devices is None and has_cards()
        devices = config.devices
        if devices is None:
            devices = ["cuda:0" if self._counting else "cpu"]
            if not self._counting:
                log.warning("No NVIDIA card is visible, so kernels run on the CPU device.")
        self.workers = [Worker(self, index, device) for index, device in enumerate(devices)]
        self.on_settled(0)

    def sharing(self, device: str) -> int:
        """How many workers divide this device's memory."""
        return sum(worker.device == device for worker in self.workers) if device != "cpu" else 1

    def when_started(self, callback: Callable[[], None]) -> None:
        """Call back once every device has opened, or has failed to."""
        if self._waiting is None:
            callback()
        else:
            self._waiting.append(callback)

    def on_settled(self, visible_cards: int) -> None:
        if self._counting and visible_cards:
            self._counting = False
            self.workers += [Worker(self, card, f"cuda:{card}") for card in range(1, visible_cards)]
        if all(worker.status.state != "starting" for worker in self.workers):
            waiting, self._waiting = self._waiting or [], None
            for callback in waiting:
                callback()

    def open_context(self, action: events.OpenContext) -> None:
        context = self.contexts[action.context] = self.workers[action.worker].take_context()
        context.id, context.user = action.context, action.user

    def close_context(self, action: events.CloseContext) -> None:
        if context := self.contexts.get(action.context):
            context.worker.send(messages.StopContext(context.token))
