"""CuPy in the program's own process: what Ray's actor and Dask's worker run too."""

from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from benchmarks.work import SOURCE, Array, Work, on_host


@cache
def _raw_kernel(name: str) -> Any:
    import cupy

    return cupy.RawKernel(SOURCE.read_text(), name)


def compute(on_card: bool, kernel: str, *arrays: Array) -> Array:
    if not on_card:
        return on_host(kernel, *arrays)
    import cupy

    out = cupy.empty(arrays[0].shape[:2], arrays[0].dtype)
    arguments = (*map(cupy.asarray, arrays), out, np.uint64(out.size))
    _raw_kernel(kernel)((-(-out.size // 256),), (256,), arguments)
    return out.get()  # type: ignore[no-any-return]


class System:
    def __init__(self, devices: list[str]) -> None:
        self.on_card = devices != ["cpu"]

    def start(self, kernel: str, case: dict[str, Array]) -> Any:
        return compute(self.on_card, kernel, *case.values())

    def finish(self, started: Any) -> Array:
        return started  # type: ignore[no-any-return]

    def close(self) -> None:
        pass

    window = 1  # jobs under way at a time, where the work is a stream

    def caller(self, work: Work) -> Callable[[], Array]:
        return lambda: self.finish(self.start(work.kernel, work.cases[0]))

    def submitter(self, work: Work) -> Callable[[int], Array]:
        def run(count: int) -> Array:
            started: deque[Any] = deque()
            for case in work.items(count):
                if len(started) >= self.window:
                    self.finish(started.popleft())
                started.append(self.start(work.kernel, case))
            return [self.finish(job) for job in started][-1]

        return run

    mapper = submitter
