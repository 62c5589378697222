"""One warm Ray actor."""

import os
from typing import Any

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray

from benchmarks.systems import cupy


class Actor:
    def apply(self, request: tuple[Any, ...]) -> Any:
        return cupy.apply(request)


class System(cupy.System):
    window = 128

    def __init__(self, devices: list[str]) -> None:
        super().__init__(devices)
        cards = int(self.on_card)
        own = {"num_cpus": 2, "num_gpus": cards, "_node_ip_address": "127.0.0.1"}
        if address := os.environ.get("RAY_ADDRESS"):
            ray.init(address, logging_level="ERROR")
        else:
            ray.init("local", include_dashboard=False, logging_level="ERROR", **own)
        self.actor = ray.remote(num_gpus=cards, num_cpus=1)(Actor).remote()

    def start(self, request: tuple[Any, ...], after: Any = None) -> Any:
        return self.actor.apply.remote(request)

    def finish(self, started: Any) -> Any:
        return ray.get(started)

    def close(self) -> None:
        ray.shutdown()
