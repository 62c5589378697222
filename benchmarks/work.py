"""The jobs that every system runs, their right answers, and the stopwatch."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
COUNTERS = 256  # that a chain increments
_LEAST_ROUND_SECONDS = 0.08  # or filling and emptying the pipeline would show
SOURCE = Path(__file__).with_name("kernels.cu")


@dataclass(frozen=True)
class Work:
    kernel: str
    cases: list[dict[str, Array]]  # taken in turn, so that no cache holds all the input
    expected: list[Array]

    def items(self, count: int) -> Any:
        return (self.cases[index % len(self.cases)] for index in range(count))

    def check(self, index: int, output: Array) -> None:
        require(np.array_equal(output, self.expected[index % len(self.cases)]))


def on_host(kernel: str, *arrays: Array) -> Array:
    if kernel == "average":
        return (arrays[0] + arrays[1]) / 2  # type: ignore[no-any-return]
    red, green, blue = (arrays[0][..., channel].astype(np.uint16) for channel in range(3))
    return ((77 * red + 150 * green + 29 * blue) >> 8).astype(np.uint8)


def _work(kernel: str, cases: list[dict[str, Array]]) -> Work:
    return Work(kernel, cases, [on_host(kernel, *case.values()) for case in cases])


@cache
def averages(floats: int) -> Work:
    a = np.random.default_rng(floats).random(floats, np.float32)
    return _work("average", [{"a": a, "b": 1 - a * a}])


@cache
def frames() -> Work:
    random = np.random.default_rng(0)
    return _work(
        "grey", [{"rgba": random.integers(0, 256, (1080, 1920, 4), np.uint8)} for _ in range(16)]
    )


def median_seconds(action: Callable[[], Any], check: Callable[[Any], None], budget: float) -> float:
    """Of at least three timed calls after two untimed ones. The first and the last are checked."""
    check(action())
    action()
    times, deadline = list[float](), perf_counter() + budget
    while len(times) < 3 or perf_counter() < deadline:
        outcome = None  # as in a loop that has finished with its last result
        start = perf_counter()
        outcome = action()
        times.append(perf_counter() - start)
    check(outcome)
    return statistics.median(times)


def a_second(
    run_many: Callable[[int], Any], check: Callable[[int, Any], None], budget: float
) -> float:
    """How many jobs `run_many` does in a second. Their count grows until a round takes a while."""
    count = 16
    run_many(count)
    while count < 500_000:
        start = perf_counter()
        run_many(count)
        if perf_counter() - start > max(budget / 6, _LEAST_ROUND_SECONDS):
            break
        count *= 2
    return count / median_seconds(lambda: run_many(count), lambda out: check(count, out), budget)


def require(is_right: Any) -> None:
    if not np.all(is_right):
        raise AssertionError("a result is wrong")
