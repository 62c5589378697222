"""Puts a device's events on the host's clock, without ever waiting for the device."""

from gpusched.lag import Lag
from gpusched_worker.device import Device, Event

_RENEWAL_SECONDS = 1.0  # a card measures in a float, which loses microseconds beyond that


class Clock:
    def __init__(self, device: Device) -> None:
        self._device, self._lag, self._anchor = device, Lag(), device.new_event()
        self._anchored: float | None = None  # in seconds from the first event
        self.needs_anchor = True  # which only an event from a pool can become

    def notice(self, event: Event, pool: list[Event]) -> float:
        """When it happened, which was just now. One of the pool may be kept, and replaced."""
        anchored = self._anchored
        happened = 0.0 if anchored is None else anchored + self._device.elapsed(self._anchor, event)
        if anchored is None or happened > anchored + _RENEWAL_SECONDS:
            self.needs_anchor = True
            for index in [index for index, each in enumerate(pool) if each is event]:
                pool[index], self._anchor = self._anchor, event
                self._anchored, self.needs_anchor = happened, False
        return happened + self._lag.given(happened)
