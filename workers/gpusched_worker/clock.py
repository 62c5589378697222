"""Puts a device's events on the host's clock, without ever waiting for the device.

An event is noticed a little after it happens, so the least delay that is seen gives the offset.
"""

from time import monotonic

from gpusched_worker.device import Device, Event

_DRIFT = 1e-4  # the most that two crystals differ
_RENEWAL_SECONDS = 1.0  # a card measures in a float, which loses microseconds beyond that


class Clock:
    def __init__(self, device: Device) -> None:
        self._device, self._anchor, self._time = device, device.new_event(), 0.0

    def notice(self, event: Event, pool: list[Event]) -> float:
        """When it happened, which was just now. It may be kept, and replaced in its pool."""
        now = monotonic()
        predicted = self._time + self._device.elapsed(self._anchor, event) if self._time else now
        if now > self._time + _RENEWAL_SECONDS:
            pool[[each is event for each in pool].index(True)], self._anchor = self._anchor, event
            self._time = min(predicted + _DRIFT * (now - self._time), now)
            return self._time
        self._time -= max(predicted - now, 0.0)
        return min(predicted, now)
