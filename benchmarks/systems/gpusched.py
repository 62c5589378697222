"""gpusched through its public API, with default settings and an empty compile cache."""

import gc
import tempfile
from collections import deque
from collections.abc import Callable
from time import perf_counter, perf_counter_ns, sleep
from typing import Any

import numpy as np

import gpusched_client as gs
from benchmarks.work import COUNTERS, SOURCE, Array, Work, averages, require

_BY_ROWS = dict.fromkeys(("a", "b", "out"), gs.rows())


class System:
    _latest_macro = ""

    def __init__(self, devices: list[str]) -> None:
        self._cache = tempfile.TemporaryDirectory()
        self.client = gs.local(devices, cache_dir=self._cache.name)

    def close(self) -> None:
        self.client.close()
        self._cache.cleanup()

    def _launch(self, work: Work) -> tuple[gs.Launch, tuple[int, ...], int]:
        output = work.expected[0]
        return self.client.kernel(SOURCE, work.kernel).over(output.size), output.shape, output.size

    def _pinned(self, array: Array) -> Array:
        pinned = self.client.empty(array.shape, array.dtype)
        pinned[...] = array
        return pinned

    def caller(self, work: Work, split: Any = None) -> Callable[[], Array]:
        (launch, shape, n), arrays = self._launch(work), list(work.cases[0].values())
        launch = launch.split(**split) if split else launch
        return lambda: launch(*arrays, gs.out(shape), n)["out"]

    def in_place_caller(self, work: Work) -> Callable[[], Array]:
        (launch, _, n), out = self._launch(work), np.zeros_like(work.expected[0])
        return lambda: launch(*work.cases[0].values(), out, n)["out"]

    def pinned_caller(self, work: Work, split: Any = None) -> Callable[[], Array]:
        (launch, shape, n), arrays = (
            self._launch(work),
            [*map(self._pinned, work.cases[0].values())],
        )
        out = self.client.empty(shape, work.expected[0].dtype)
        launch = launch.split(**split) if split else launch
        return lambda: launch(*arrays, gs.out(into=out), n)["out"]

    def split_caller(self, work: Work) -> Callable[[], Array]:
        return self.caller(work, _BY_ROWS)

    def pinned_split_caller(self, work: Work) -> Callable[[], Array]:
        return self.pinned_caller(work, _BY_ROWS)

    def submitter(self, work: Work) -> Callable[[int], Array]:
        launch, shape, n = self._launch(work)

        def run(count: int) -> Array:
            jobs = [launch.submit(*case.values(), gs.out(shape), n) for case in work.items(count)]
            return [job.result()["out"] for job in jobs][-1]  # type: ignore[no-any-return]

        return run

    def mapper(self, work: Work, gather: Any = iter) -> Callable[[int], Array]:
        launch, shape, n = self._launch(work)

        def run(count: int) -> Array:
            items = gather(work.items(count))
            results = launch.map(items, out=gs.out(shape), n=n, progress=False)
            return deque((result["out"] for result in results), 1)[0]  # type: ignore[no-any-return]

        return run

    def list_mapper(self, work: Work) -> Callable[[int], Array]:
        return self.mapper(work, list)

    def pinned_mapper(self, work: Work) -> Callable[[int], Array]:
        cases = [{name: self._pinned(array) for name, array in case.items()} for case in work.cases]
        return self.mapper(Work(work.kernel, cases, work.expected))

    def chainer(self, names: tuple[str, ...] = ("increment",)) -> Callable[[int], Array]:
        launches = [self.client.kernel(SOURCE, name)[1, COUNTERS] for name in names]

        def run(count: int) -> Array:
            counts = self.client.zeros(COUNTERS, np.int32)
            for launch in launches * (count // len(launches)):
                launch.submit(counts)
            return counts.get()

        return run

    def alternator(self) -> Callable[[int], Array]:
        return self.chainer(("increment", "decrement_twice"))

    def planner(self) -> Callable[[int], Array]:
        counts = self.client.zeros(COUNTERS, np.int32)
        with self.client.plan() as plan:
            for _ in range(16):
                self.client.kernel(SOURCE, "increment")[1, COUNTERS](counts)

        def run(count: int) -> Array:
            counts.set(0)
            plan.run(count // 16, progress=False)
            return counts.get()

        return run

    def putter(self, array: Array) -> tuple[Callable[[], Any], Callable[[Any], Array]]:
        def put() -> gs.DeviceArray:
            resident = self.client.put(array)
            resident.get(-1)  # until it has arrived
            return resident

        return put, np.asarray

    def getter(self, array: Array) -> tuple[Callable[[], Any], Callable[[Any], Array]]:
        return self.client.put(array).get, np.asarray

    def busy(self) -> float:
        """The kernels' times, in percent of that from the first submit to the last result."""
        linger, count = self.client.kernel(SOURCE, "linger")[1, 1], self.client.zeros(1, np.int32)
        sample = min(linger(10_000_000, count).timings.kernel for _ in range(10))
        start = perf_counter()
        jobs = [linger.submit(int(10_000 / sample), count) for _ in range(1000)]
        require(count.get() == 1010)
        elapsed = perf_counter() - start
        return 100 * sum(job.result().timings.kernel for job in jobs) / elapsed

    def recover(self) -> float:
        work = averages(1024)
        (launch, shape, n), call = self._launch(work), self.caller(work)
        call()
        sleep(2)  # for the spare context to start
        start = perf_counter()
        if not isinstance(launch.submit(None, None, gs.out(shape), n).exception(), gs.KernelFault):
            raise AssertionError("a null pointer did not fault")
        work.check(0, call())
        return perf_counter() - start

    def time_out(self) -> float:
        """How long after its deadline a job fails."""
        linger = self.client.kernel(SOURCE, "linger")[1, 1]
        linger(1, gs.out(1))
        sleep(2)  # for the spare context to start
        start = perf_counter()
        error = linger.options(timeout=0.3).submit(10**10, gs.out(1)).exception()
        require(isinstance(error, gs.JobTimeout))
        return perf_counter() - start - 0.3

    def compile_new(self) -> float:
        self._latest_macro = f"-DUNSEEN={perf_counter_ns()}"
        return self.compile_cached()

    def compile_cached(self) -> float:
        gc.collect()  # or the client would hand back the kernel that it still holds
        start = perf_counter()
        self.client.kernel(SOURCE, "average", options=self._latest_macro)
        return perf_counter() - start
