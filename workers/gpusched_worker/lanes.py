"""Lanes: streams that carry one run each, and the gates that keep their big stages in single file.

Two large copies in one direction, or two kernels that each fill the card, would only share it.
Taking turns costs nothing, ends the first sooner, and keeps waiting out of their timings.
"""

from collections.abc import Hashable

from gpusched_worker.device import Device, Event

SCRATCH_BYTES = 1 << 20  # that a lane keeps, which spares a small job two calls
Gates = dict[Hashable, tuple["Lane", Event]]  # who went through last, and when it will be through


class Lane:
    def __init__(self, device: Device, gates: Gates, number: int) -> None:
        self._device, self._gates, self.number = device, gates, number
        self.stream = device.new_stream()
        self.events = [device.new_event() for _ in range(4)]
        self.graph_marks = [device.new_event() for _ in range(4)]  # graphs hold on to these
        self._used = self.scratch = 0

    def allocate_scratch(self) -> int:
        self.scratch = self._device.allocate(SCRATCH_BYTES, self.stream)
        return self.scratch

    def mark(self) -> Event:
        """An event at this point of the stream."""
        if self._used == len(self.events):
            self.events.append(self._device.new_event())
        event = self.events[self._used]
        self._used += 1
        self._device.record(event, self.stream)
        return event

    def read_marks(self, marks: list[Event] | None = None) -> dict[int, float]:
        """By each one's identity, the seconds from it to the last, which has been reached."""
        later, *earlier = marks[::-1] if marks else self.events[self._used - 1 :: -1]
        found = {id(later): (seconds := 0.0)}
        for event in earlier:
            found[id(event)] = seconds = seconds + self._device.elapsed(event, later)
            later = event
        return found

    def queue_at(self, *gates: Hashable) -> bool:
        """Whether the stream has to wait."""
        ahead = None
        for ahead in filter(None, map(self._gates.get, gates)):
            self._device.wait(ahead[1], self.stream)
        return ahead is not None

    def hold(self, gate: Hashable, until: Event) -> None:
        self._gates[gate] = self, until

    def clear(self) -> None:
        self._used = 0
        if self._gates:
            for gate in [gate for gate, (lane, _) in self._gates.items() if lane is self]:
                del self._gates[gate]
