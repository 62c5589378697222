"""The seam between the pipeline and whatever executes kernels.

Addresses are plain integers, for the host's memory and the device's alike. Work on one stream
happens in order. A device may do it later (a card) or before the call returns (the CPU device).
"""

import struct
from collections.abc import Callable
from typing import Any, Protocol

from gpusched.protocol.devices import DeviceInfo
from gpusched.protocol.jobs import Launch, Texture
from gpusched.protocol.kernels import Binary
from gpusched.protocol.messages import Cause

Stream = Any
Event = Any


# A little work on some bytes: their address, their source, how many, and for a guard the job's
# index and a number for the array. A source is an address, 0 for zeros, or GUARD. But for a guard,
# addresses are multiples of CHORE_ALIGNMENT.
CHORE, CHORE_ALIGNMENT, GUARD = struct.Struct("<QQIHH"), 16, 1
# As a float or a double it is a signalling NaN, so that even adding zero to it shows.
GUARD_PATTERN = 0xFFF5A5C3_FFA5C3E1


class Ruined(Exception):
    """This process cannot use the device again."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Module(Protocol):
    """One loaded copy of a kernel, with its own `__constant__` and `__device__` variables."""

    def launcher(self, launch: Launch, parameters: int, stream: Stream) -> Callable[[], None]:
        """A function that launches once a call, and raises LaunchError where it cannot.

        `parameters` is the address of an array of pointers, one to each argument. Each launch
        reads the arguments before it returns.
        """

    def variable(self, symbol: str) -> int:
        """The address of one of the module's variables."""

    def close(self) -> None: ...


class Graph(Protocol):
    def launch(self, stream: Stream) -> None: ...

    def close(self) -> None: ...


class Unrecorded:
    """In place of a graph: it enqueues its work anew each time."""

    def __init__(self, enqueue: Callable[[], None]) -> None:
        self._enqueue = enqueue

    def launch(self, stream: Stream) -> None:
        self._enqueue()

    def close(self) -> None:
        pass


class Device(Protocol):
    info: DeviceInfo
    is_sanitized: bool  # it runs under compute-sanitizer

    def load(self, binary: Binary) -> Module: ...

    def reserve(self, heap: int, stack: int) -> None:
        """Bytes for `malloc` in kernels and for each thread's stack; 0 leaves one as it is."""

    def pin(self, address: int, size: int) -> int:
        """Let the device reach this host memory by itself. Gives the address that kernels use."""

    def unpin(self, address: int) -> None: ...

    def allocate(self, size: int, stream: Stream) -> int:
        """Pooled memory with any contents, aligned to 256 bytes. Raises OutOfMemory."""

    def free(self, address: int, stream: Stream) -> None: ...

    def trim(self) -> None:
        """Give back what the pool holds unused."""

    def new_slab(self, size: int) -> int:
        """Memory that lives for as long as this descriptor, or a copy of it, is open anywhere."""

    def map_slab(self, descriptor: int, size: int) -> int:
        """The address of a slab of this device's, or of a peer's."""

    def unmap_slab(self, address: int, size: int) -> None: ...

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None: ...

    def zero(self, address: int, size: int, stream: Stream) -> None: ...

    def write_word(self, address: int, value: int, stream: Stream) -> None:
        """Store 32 bits in pinned host memory, once the stream's earlier work is complete."""

    def do_chores(self, chores: bytes, overruns: int, stream: Stream) -> None:
        """Rows of CHORE, in any order. Each guard is filled with the pattern.

        Given `overruns`, a pinned table by job, a guard that had changed stores its number there.
        """

    def stir(self, address: int, count: int, stream: Stream) -> None:
        """The known-answer kernel, on that many 32-bit words."""

    def record_graph(self, enqueue: Callable[[], None], stream: Stream) -> Graph:
        """What `enqueue` puts on the stream, kept to be launched as one. It does not run now."""

    def new_texture(self, texture: Texture, source: int, stream: Stream) -> int:
        """Upload the texels at `source`, and give the handle that a kernel takes."""

    def free_texture(self, handle: int) -> None: ...

    def flush_prints(self, stream: Stream) -> None:
        """Move what the stream's finished kernels printed to the C library's stdout."""

    def new_stream(self) -> Stream: ...

    def new_event(self) -> Event: ...

    def record(self, event: Event, stream: Stream) -> None: ...

    def record_in_graph(self, event: Event, stream: Stream) -> None:
        """While a graph is recorded. Each launch of the graph then records the event."""

    def wait(self, event: Event, stream: Stream) -> None:
        """Hold the stream's later work until the event, without holding the caller."""

    def reached(self, event: Event) -> bool: ...

    def elapsed(self, start: Event, end: Event) -> float:
        """Seconds between two events that have been reached."""
