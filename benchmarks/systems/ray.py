"""One warm Ray actor."""

import os
from typing import Any

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray

from benchmarks.systems import cupy
from benchmarks.work import Array


class Actor:
    def compute(self, request: tuple[Any, ...]) -> Array:
        return cupy.compute(*request)


class System(cupy.System):
    window = 128

    def __init__(self, devices: list[str]) -> None:
        super().__init__(devices)
        cards = int(self.on_card)
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=cards,
            include_dashboard=False,
            logging_level="ERROR",
            _node_ip_address="127.0.0.1",
        )
        self.actor = ray.remote(num_gpus=cards)(Actor).remote()

    def start(self, kernel: str, case: dict[str, Array]) -> Any:
        return self.actor.compute.remote((self.on_card, kernel, *case.values()))

    def finish(self, started: Any) -> Array:
        return ray.get(started)  # type: ignore[no-any-return]

    def close(self) -> None:
        ray.shutdown()
