"""The same actor behind a compiled graph, which is Ray's fastest way to call one."""

from typing import Any

from benchmarks.systems import ray as plain
from benchmarks.work import Array


class System(plain.System):
    window = 8

    def __init__(self, devices: list[str]) -> None:
        from ray.dag import InputNode

        super().__init__(devices)
        with InputNode() as request:
            self.graph = self.actor.compute.bind(request).experimental_compile()

    def start(self, kernel: str, case: dict[str, Array]) -> Any:
        return self.graph.execute((self.on_card, kernel, *case.values()))

    def finish(self, started: Any) -> Array:
        return super().finish(started).copy()  # the channel stalls while a result lies in it
