"""A job as it travels. Its arrays stay in shared memory, and it names their places."""

import struct
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpusched.protocol.devices import Dim3

Count = Annotated[int, Meta(ge=0, le=1 << 48)]

# A place is a segment's id and an offset into it, in one integer. No place is 0.
OFFSET_BITS = 40
ALIGNMENT = 256  # of every array on a device
SMALL_BYTES = 64 << 10  # neighbouring arrays up to this size share one copy

# One array of a job: where its pointer goes in the parameter block, its size in bytes, the place
# to upload it from (0: it starts as zeros) and the place to download it to (0: it is only read).
ARRAY = struct.Struct("<4Q")
ABANDONED = -1  # in a progress word: the client gave up staging


def aligned(size: int) -> int:
    return (size + ALIGNMENT - 1) & -ALIGNMENT or ALIGNMENT


class Texture(Struct, frozen=True, array_like=True):
    at: Count
    source: Count
    extent: tuple[Count, Count, Count]  # x, y, z; 0 for an axis that it lacks
    element: Literal["u1", "u2", "u4", "i1", "i2", "i4", "f2", "f4"]
    channels: Literal[1, 2, 4]
    filter: Literal["point", "linear"]
    address: Literal["clamp", "border", "wrap", "mirror"]
    normalized: bool  # coordinates run from 0 to 1
    as_float: bool  # integers are read as fractions of their range

    @property
    def size(self) -> int:
        x, y, z = self.extent
        return x * (y or 1) * (z or 1) * self.channels * int(self.element[1])


class Extras(Struct, array_like=True):
    """What few jobs need. An array is named by its index among the job's."""

    aliases: list[tuple[Count, Count]] = []  # another pointer to an array
    tables: list[tuple[Count, bytes]] = []  # an array is passed as pointers to these int64 offsets
    textures: list[Texture] = []
    arriving: list[tuple[Count, Count]] = []  # an array, and the place of its count of staged bytes
    after: list[int] = []  # the client's jobs that must end first
    writes_in_place: bool = False  # into memory that the user holds
    reads_what_it_writes: bool = False  # so that it cannot safely run twice


class Job(Struct, array_like=True, gc=False):
    id: int
    parameters: Annotated[bytes, Meta(max_length=32 << 10)]
    arrays: bytes  # rows of ARRAY
    memory: Count  # on the device
    extras: Extras | None = None


class Fixed(Struct, frozen=True, array_like=True):
    """The constant arrays of a `map`, which stay on a device between its jobs."""

    id: int
    arrays: bytes
    memory: Count


class Launch(Struct, frozen=True, array_like=True):
    """What jobs that travel together have in common."""

    kernel: int
    grid: Dim3
    block: Dim3
    shared: Count = 0
    devices: tuple[int, ...] | None = None  # those that may run it; None is all
    constants: tuple[tuple[str, bytes], ...] = ()  # by the variable's name
    heap: Count = 0
    stack: Count = 0
    cooperative: bool = False
    fixed: Fixed | None = None
    name: str = ""


class Measured(Struct, frozen=True, array_like=True):
    """How a run of jobs went. Times are seconds a job."""

    ended: float  # on the machine's monotonic clock
    upload: float
    download: float
    kernels: list[tuple[int, float]]  # for consecutive jobs that were timed together: how many
    stdout: str = ""
