"""What is measured, and the target for each."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.work import a_second, averages, frames, median_seconds, require

BIG = 1 << 26  # floats in 256 MiB
Measure = Callable[[Any, float], float]  # from a system and a time budget


@dataclass(frozen=True)
class Row:
    key: str
    title: str
    unit: str
    target: float | None
    measure: Measure
    needs: str = "caller"  # a system without this method has no figure here
    on_cpu: bool = False  # it says something about scheduling even without a card
    turns: int = 1  # in which the systems share its seconds

    @property
    def lower_is_better(self) -> bool:
        return self.unit in ("µs", "ms", "s")


def _call_seconds(floats: int, method: str = "caller") -> Measure:
    def measure(system: Any, budget: float) -> float:
        work = averages(floats)
        return median_seconds(getattr(system, method)(work), lambda out: work.check(0, out), budget)

    return measure


def _round_trip(floats: int) -> Measure:
    return lambda system, budget: 1e6 * _call_seconds(floats)(system, budget)


def _bandwidth(method: str) -> Measure:
    return lambda system, budget: 12 * BIG / 1e9 / _call_seconds(BIG, method)(system, budget)


def _rate(method: str, floats: int | None) -> Measure:
    def measure(system: Any, budget: float) -> float:
        work = averages(floats) if floats else frames()
        return a_second(
            getattr(system, method)(work), lambda n, out: work.check(n - 1, out), budget
        )

    return measure


def _chain(method: str, step: float = 1) -> Measure:
    def check(launches: int, counts: Any) -> None:
        require(counts == launches * step)

    return lambda system, budget: a_second(getattr(system, method)(), check, budget)


def _transfer(method: str) -> Measure:
    def measure(system: Any, budget: float) -> float:
        array = averages(BIG).cases[0]["a"]
        action, fetch = getattr(system, method)(array)
        return (
            array.nbytes
            / 1e9
            / median_seconds(action, lambda got: require(fetch(got) == array), budget)
        )

    return measure


def _median_ms(method: str) -> Measure:
    return lambda system, _: 1e3 * float(np.median([getattr(system, method)() for _ in range(3)]))


def first_result(system: Any, started: float) -> float:
    work = averages(1024)
    work.check(0, system.caller(work)())
    return perf_counter() - started


START = Row("start", "Start, to the first result", "s", 1.5, first_result, on_cpu=True)
ROWS = (
    Row(
        "trip",
        "Round trip: average two arrays of 1,024 floats",
        "µs",
        300,
        _round_trip(1024),
        on_cpu=True,
        turns=15,
    ),
    Row(
        "submit",
        "The same job, `submit` each",
        "/s",
        25_000,
        _rate("submitter", 1024),
        on_cpu=True,
        turns=3,
    ),
    Row(
        "map",
        "The same job through `map`",
        "/s",
        75_000,
        _rate("mapper", 1024),
        on_cpu=True,
        turns=5,
    ),
    Row(
        "chain",
        "Chain of small launches on resident data",
        "/s",
        40_000,
        _chain("chainer"),
        on_cpu=True,
    ),
    Row("plan", "The same chain as a plan", "/s", 700_000, _chain("planner"), "planner"),
    Row(
        "frames",
        "1080p RGBA frames to grey, ordinary arrays from a generator",
        "/s",
        2000,
        _rate("mapper", None),
        turns=5,
    ),
    Row(
        "frames-list",
        "The same, given as a list",
        "/s",
        2000,
        _rate("list_mapper", None),
        "list_mapper",
    ),
    Row(
        "frames-pinned",
        "The same, `client.empty` arrays",
        "/s",
        5000,
        _rate("pinned_mapper", None),
        "pinned_mapper",
        turns=3,
    ),
    Row("big", "Average two 256 MiB arrays, ordinary arrays", "GB/s", 20, _bandwidth("caller")),
    Row(
        "big-pinned",
        "The same, `client.empty` arrays",
        "GB/s",
        50,
        _bandwidth("pinned_caller"),
        "pinned_caller",
    ),
    Row(
        "big-pinned-split",
        "The same, `client.empty` arrays split by rows",
        "GB/s",
        60,
        _bandwidth("pinned_split_caller"),
        "pinned_split_caller",
    ),
    Row(
        "big-split",
        "The same, ordinary arrays split by rows",
        "GB/s",
        None,
        _bandwidth("split_caller"),
        "split_caller",
    ),
    Row(
        "big-in-place",
        "The same, unsplit, into an ordinary array passed in",
        "GB/s",
        None,
        _bandwidth("in_place_caller"),
        "in_place_caller",
    ),
    Row("put", "`put` 256 MiB", "GB/s", 20, _transfer("putter"), "putter"),
    Row("get", "`get` 256 MiB", "GB/s", 20, _transfer("getter"), "getter"),
    Row(
        "busy",
        "Card busy on a chain of 1 ms kernels",
        "%",
        97,
        lambda system, _: system.busy(),
        "busy",
    ),
    Row(
        "chain-mixed",
        "Chain of two kernels in turn",
        "/s",
        None,
        _chain("alternator", -0.5),
        "alternator",
    ),
    Row("trip-30k", "Round trip, 30,000 floats", "µs", None, _round_trip(30_000), on_cpu=True),
    Row("trip-700k", "Round trip, 700,000 floats", "µs", None, _round_trip(700_000)),
    Row("trip-6m", "Round trip, 6,000,000 floats", "µs", None, _round_trip(6_000_000)),
    Row("map-30k", "`map`, 30,000 floats", "/s", None, _rate("mapper", 30_000)),
    Row(
        "fault",
        "Illegal address, to the next job's result",
        "ms",
        100,
        _median_ms("recover"),
        "recover",
        True,
    ),
    Row(
        "timeout",
        "From a timeout to its error",
        "ms",
        200,
        _median_ms("time_out"),
        "time_out",
        True,
    ),
    Row(
        "compile",
        "Compile a small kernel",
        "ms",
        150,
        _median_ms("compile_new"),
        "compile_new",
        True,
    ),
    Row(
        "cached",
        "The same kernel from the disk cache",
        "ms",
        5,
        _median_ms("compile_cached"),
        "compile_cached",
        True,
    ),
)
