"""Asks the workers for their cards' sensors, only while somebody looks."""

from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpusched.protocol.messages import Sense
from gpusched.protocol.reports import Sensors

if TYPE_CHECKING:
    from gpusched.daemon.fleet import Fleet

_FRESH_SECONDS, _PATIENCE_SECONDS = 0.5, 2.0
Readings = list[Sensors | None]


class Sensing:
    def __init__(self, fleet: "Fleet") -> None:
        self._fleet, self._taken = fleet, 0.0
        self._readings: dict[int, Sensors | None] = {}
        self._silent: set[int] = set()
        self._waiting: list[Callable[[Readings], object]] = []

    def read(self, callback: Callable[[Readings], object]) -> None:
        self._waiting.append(callback)
        if monotonic() > self._taken + _FRESH_SECONDS and not self._silent:
            self._readings = {}
            for worker in self._fleet.workers:
                if worker.status.uuid and worker.send(Sense(worker.status.uuid)):
                    self._silent.add(worker.index)
            self._fleet.loop.call_later(_PATIENCE_SECONDS, partial(self._give_up, self._readings))
        if not self._silent:
            self._answer()

    def on_sensed(self, device: int, sensors: Sensors | None) -> None:
        workers = self._fleet.workers
        beside = [worker for worker in workers if worker.card == workers[device].card]
        own = {context.own_pid or context.pid for w in beside for context in w.contexts.values()}
        if sensors:
            sensors = replace(sensors, others=[p for p in sensors.others if p.pid not in own])
        self._readings[device], self._taken = sensors, monotonic()
        self._silent.discard(device)
        if not self._silent:
            self._answer()

    def _give_up(self, readings: dict[int, Sensors | None]) -> None:
        if readings is self._readings:
            self._silent.clear()
            self._answer()

    def _answer(self) -> None:
        waiting, self._waiting = self._waiting, []
        for callback in waiting:
            callback([self._readings.get(worker.index) for worker in self._fleet.workers])
