"""The worker: starts and ends one device's contexts. It runs no user code, so it always answers."""

import contextlib
import os
import signal
import threading
from queue import SimpleQueue
from time import monotonic
from typing import Any

import zmq

from gpusched.processes import die_with, take_orders, wake_on
from gpusched.protocol import messages, sockets
from gpusched.protocol.codec import Decoder, encode
from gpusched.protocol.messages import Cause
from gpusched_worker.supervision import ContextProcess

_WATCH_SECONDS, _PULSE_SECONDS = 0.01, 1.0


class Worker:
    def __init__(self, orders: dict[str, Any]) -> None:
        self._orders = orders
        self._socket = sockets.connect(orders["address"], orders["token"].encode())
        self._terminated = wake_on(signal.SIGTERM)
        self._doorbell = os.eventfd(0, os.EFD_NONBLOCK)  # a run has a timeout, or the card news
        self._poller = zmq.Poller()
        for source in (self._terminated, self._socket, self._doorbell):
            self._poller.register(source, zmq.POLLIN)
        self._contexts: dict[bytes, ContextProcess] = {}
        self._card_news = SimpleQueue[messages.FromWorker]()  # from threads, since NVML may block
        self._sensing: threading.Thread | None = None
        self._is_watching = False

    def serve(self) -> None:
        decoder = Decoder[messages.ToWorker](messages.ToWorker)
        self._send(messages.Ready(pid=os.getpid()))
        next_pulse = monotonic()
        while True:
            seconds = _WATCH_SECONDS if self._is_watching else max(next_pulse - monotonic(), 0)
            ready = dict(self._poller.poll(int(1000 * seconds) + 1))
            if self._terminated in ready:
                return
            for context in list(self._contexts.values()):
                self._see_to(context, ready)
            if self._socket in ready:
                self._obey(decoder.decode(self._socket.recv()))
            if self._is_watching or self._doorbell in ready:
                self._watch()
            if monotonic() >= next_pulse:
                next_pulse = monotonic() + _PULSE_SECONDS
                for context in self._contexts.values():
                    if not context.is_reported:
                        self._send(context.take_pulse(self._orders["frozen_seconds"]))

    def stop_contexts(self) -> None:
        for context in self._contexts.values():
            context.kill(Cause.UNKNOWN, "")
        for context in self._contexts.values():
            context.process.wait()

    def _send(self, message: messages.FromWorker | None) -> None:
        if message:
            self._socket.send(encode(message))

    def _see_to(self, context: ContextProcess, ready: dict[Any, int]) -> None:
        if (context.ruined in ready or context.exited in ready) and not context.is_reported:
            self._send(context.last_words())
        if context.exited in ready:
            for descriptor in (context.ruined, context.exited):
                self._poller.register(descriptor, 0)
            self._contexts.pop(context.token).close()

    def _obey(self, message: messages.ToWorker) -> None:
        match message:
            case messages.Ping():
                self._send(message)
            case messages.Watch(uuid):
                threading.Thread(target=self._listen_to_card, args=(uuid,), daemon=True).start()
            case messages.Sense(uuid) if not (self._sensing and self._sensing.is_alive()):
                self._sensing = threading.Thread(target=self._sense, args=(uuid,), daemon=True)
                self._sensing.start()
            case messages.StartContext(token):
                place = self._orders["address"], self._orders["device"]
                context = self._contexts[token] = ContextProcess(message, *place, self._doorbell)
                self._poller.register(context.exited, zmq.POLLIN)
                # A sanitizer's report is whole only once it has ended.
                self._poller.register(context.ruined, 0 if context.is_wrapped else zmq.POLLIN)
            case messages.StopContext(token) if token in self._contexts:
                self._contexts[token].kill(Cause.STOPPED, "its context was closed.")
            case messages.StopRun(token, run, seconds) if token in self._contexts:
                self._contexts[token].stops[run], self._is_watching = seconds, True

    def _watch(self) -> None:
        has_rung = False
        with contextlib.suppress(BlockingIOError):
            has_rung = bool(os.eventfd_read(self._doorbell))
        limited = [context.enforce_limits() for context in self._contexts.values()]
        self._is_watching = has_rung or any(limited)
        self._poller.register(self._doorbell, 0 if self._is_watching else zmq.POLLIN)
        while not self._card_news.empty():
            self._send(self._card_news.get())

    def _listen_to_card(self, uuid: str) -> None:
        from gpusched_worker.cuda.events import card_error, events

        for event in events(uuid):
            if reason := card_error(*event):
                self._post(messages.CardFailed(reason))

    def _sense(self, uuid: str) -> None:
        from gpusched_worker.cuda.sensors import read

        self._post(messages.Sensed(read(uuid)))

    def _post(self, news: messages.FromWorker) -> None:
        self._card_news.put(news)
        os.eventfd_write(self._doorbell, 1)


def main() -> None:
    orders = take_orders()
    die_with(orders["parent"])
    worker = Worker(orders)
    try:
        worker.serve()
    finally:
        worker.stop_contexts()


main()
