"""All the devices' workers."""

import os
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from gpusched.config import Config, has_cards
from gpusched.daemon.local_workers import LocalWorker
from gpusched.daemon.loop import Loop, log
from gpusched.daemon.sensing import Sensing
from gpusched.daemon.verdicts import Verdicts
from gpusched.daemon.workers import Context, Worker
from gpusched.errors import Error, Unavailable
from gpusched.protocol import messages
from gpusched.scheduler import events


class Fleet:
    def __init__(
        self,
        loop: Loop,
        address: str,
        config: Config,
        tell: Callable[[events.Event], None],
        verdicts: Verdicts,
    ) -> None:
        self.loop, self.address, self.config, self.tell = loop, address, config, tell
        self.verdicts, self.sensing = verdicts, Sensing(self)
        self.incidents = deque[tuple[float, int, str, str]](maxlen=100)  # when, where, kind, text
        self.contexts: dict[int, Context] = {}
        self._waiting: list[Callable[[], None]] | None = []
        self.awaits_cluster = bool(config.ray.address)
        self.failure: Error | None = None  # of the cluster's start
        devices = config.devices or [] if self.awaits_cluster else config.devices
        # Only CUDA can count the cards, so the first card's context is asked.
        self._counting = devices is None and has_cards()
        if devices is None:
            devices = ["cuda:0" if self._counting else "cpu"]
            if not self._counting and os.environ.get("NOTIFY_SOCKET"):
                raise Unavailable(
                    "No NVIDIA card is visible, and a service never falls back to the CPU device. "
                    'Check the driver, or set devices = ["cpu"].'
                )
            if not self._counting:
                log.warning("No NVIDIA card is visible, so kernels run on the CPU device.")
        self.workers: list[Worker] = [
            LocalWorker(self, index, device) for index, device in enumerate(devices)
        ]
        self.on_settled(0)

    @property
    def local_workers(self) -> list[LocalWorker]:
        return [worker for worker in self.workers if isinstance(worker, LocalWorker)]

    @property
    def is_starting(self) -> bool:
        return self._waiting is not None

    def lack(self) -> Unavailable:
        problems = " ".join(worker.status.problem for worker in self.workers)
        return Unavailable(f"The daemon has no working device. {problems}".strip())

    def sharing(self, worker: Worker) -> int:
        """How many workers divide its device's memory."""
        if worker.device == "cpu" or not isinstance(worker, LocalWorker):
            return 1
        return sum(other.device == worker.device for other in self.local_workers)

    def when_started(self, callback: Callable[[], None]) -> None:
        """Call back once every device has opened, or has failed to."""
        if self._waiting is None:
            callback()
        else:
            self._waiting.append(callback)

    def on_settled(self, visible_cards: int) -> None:
        if self._counting and visible_cards:
            self._counting = False
            self.workers += [
                LocalWorker(self, card, f"cuda:{card}") for card in range(1, visible_cards)
            ]
        if not self.awaits_cluster and all(
            w.status.state != "starting" for w in self.local_workers
        ):
            waiting, self._waiting = self._waiting or [], None
            for callback in waiting:
                callback()

    def condemn(self, device: int, reason: str) -> None:
        self.verdicts.pass_on(self.workers[device].card, reason)
        for worker in self._on_card_of(device):
            if not worker.is_condemned:
                worker.obey_verdict()

    def pardon(self, device: int) -> None:
        self.verdicts.lift(self.workers[device].card)
        for worker in self._on_card_of(device):
            if worker.is_condemned:
                worker.is_condemned = False
                worker.status = replace(worker.status, state="starting", problem="")
                worker.test()

    def _on_card_of(self, device: int) -> list[Worker]:
        card = self.workers[device].card
        return [w for w in self.workers if w.card == card and w.status.state != "gone"]

    def open_context(self, action: events.OpenContext) -> None:
        context = self.contexts[action.context] = self.workers[action.worker].take_context(
            action.debug
        )
        context.id, context.user = action.context, action.user

    def close_context(self, action: events.CloseContext) -> None:
        if context := self.contexts.get(action.context):
            context.worker.send(messages.StopContext(context.token))

    def stop_run(self, action: events.StopRun) -> None:
        if context := self.contexts.get(action.context):
            context.worker.send(messages.StopRun(context.token, action.run, action.seconds))
