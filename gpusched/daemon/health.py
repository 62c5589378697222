"""A device's record, which outlives its workers and decides when it is tested again."""

from collections import Counter
from dataclasses import dataclass, field

_FIRST_WAIT, _LONGEST_WAIT = 1.0, 60.0
_FAILED_TESTS = 3  # in a row, before jobs stop waiting for the device


@dataclass
class Health:
    has_been_ready: bool = False
    has_worked: bool = False  # since it last became ready
    is_drained: bool = False
    failed_tests: int = 0
    wait: float = 0.0
    incidents: Counter[str] = field(default_factory=Counter)

    @property
    def is_given_up(self) -> bool:
        return self.failed_tests >= _FAILED_TESTS

    def on_ready(self) -> None:
        self.has_been_ready, self.has_worked, self.failed_tests = True, False, 0

    def next_wait(self, is_hardware: bool) -> float:
        """It doubles unless the device has run jobs since, and only a job speaks against it."""
        is_forgiven = self.has_worked and not is_hardware
        self.wait = (
            _FIRST_WAIT if is_forgiven else min(max(2 * self.wait, _FIRST_WAIT), _LONGEST_WAIT)
        )
        self.has_worked = False
        return self.wait
