"""The same actor behind a compiled graph, which is Ray's fastest way to call one."""

from copy import copy
from typing import Any

from benchmarks.systems import ray as plain


class System(plain.System):
    window = 8

    def __init__(self, devices: list[str]) -> None:
        from ray.dag import InputNode

        super().__init__(devices)
        with InputNode() as request:
            self.graph = self.actor.apply.bind(request).experimental_compile()

    def start(self, request: tuple[Any, ...], after: Any = None) -> Any:
        return self.graph.execute(request)

    def finish(self, started: Any) -> Any:
        return copy(super().finish(started))  # the channel stalls while a result lies in it
