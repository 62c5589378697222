"""One warm Dask worker."""

import warnings
from typing import Any

from distributed import Client

from benchmarks.systems import cupy


class System(cupy.System):
    window = 128

    def __init__(self, devices: list[str]) -> None:
        super().__init__(devices)
        warnings.filterwarnings("ignore", "Sending large graph")
        self.client = Client(
            n_workers=1, threads_per_worker=1, dashboard_address=None, host="127.0.0.1"
        )

    def start(self, request: tuple[Any, ...], after: Any = None) -> Any:
        return self.client.submit(cupy.apply, request, after, pure=False)

    def finish(self, started: Any) -> Any:
        return started.result()

    def close(self) -> None:
        self.client.shutdown()
