"""A job on the client's side, from its arguments to its outcome."""

import ctypes
from time import monotonic
from typing import Any

from gpusched.protocol.jobs import ARRAY, Extras
from gpusched_client.markers import Array
from gpusched_client.pool import Block
from gpusched_client.results import Outcome


class Staged:
    # Few jobs set these, and tens of thousands are made each second.
    extras: Extras | None = None
    resident: tuple[tuple[int, int, int], ...] = ()
    aliases: dict[str, str] | None = None  # outputs that share another's buffer
    streamed: tuple[tuple[Array, Array, ctypes.c_int64], ...] = ()  # to stage once it is sent
    job: Any = None  # its future
    cause: int = 0  # of its failure

    def __init__(self, launch: object) -> None:
        self.submitted = monotonic()
        self.held: list[Any] = [launch]  # what must live until it ends
        self.rows = b""
        self.memory = 0  # on the device
        self.size = 0  # in the pool
        self.outputs: list[tuple[Any, Block | None, int]] = []  # a use, and where it will land
        self.id = 0
        self.outcome: Outcome | Exception | None = None

    def more(self) -> Extras:
        self.extras = self.extras or Extras()
        return self.extras

    @property
    def next_row(self) -> int:
        return len(self.rows) // ARRAY.size
