"""A job as it travels. Its arrays stay in shared memory, and it names their places."""

import struct
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpusched.protocol.codec import Count
from gpusched.protocol.devices import Dim3
from gpusched.protocol.splits import Shard, Split

# A place is a segment's id and an offset into it, in one integer. No place is 0.
Place = Annotated[int, Meta(ge=0)]
OFFSET_BITS = 40
ALIGNMENT = 256  # of every array on a device
SMALL_BYTES = 64 << 10  # neighbouring arrays up to this size share one copy

# One array of a job: where its pointer goes in the parameter block, its size in bytes, the place
# to upload it from (0: it starts as zeros), the place to download it to (0: it is only read), the
# bytes of guard after it, and whether it has the room for that and its alignment on the host too.
ARRAY = struct.Struct("<4QI?3x")
MAX_GUARD_BYTES = 256 << 10
# An array that the client is still staging: its index among the job's, the place of the count of
# staged bytes, and how many of those lie before it.
Arriving = tuple[Count, Place, Count]
ABANDONED = -1  # in a count of staged bytes: the client gave up

READ, WRITE = 1, 2  # an access is either or both

# In place of a kernel: the job copies its one ARRAY to or from its one resident array, at the
# offset that stands where a pointer's would. With neither, it only waits for its turn.
TRANSFER = 0

# A run's progress is how many of its jobs have begun, and one more once all have ended. This value
# says that any of them may be running.
ALL_LAUNCHED = 0xFFFF_FFFF

MAX_STDOUT = 16 << 20  # of one job
MAX_BATCH_JOBS = 128  # in one run


def aligned(size: int) -> int:
    return (size + ALIGNMENT - 1) & -ALIGNMENT or ALIGNMENT


def array_row(at: int, size: int, source: int, target: int, guard: int = 0) -> bytes:
    return ARRAY.pack(at, size, source, target, guard, False)


class Texture(Struct, frozen=True, array_like=True):
    at: Count
    source: Place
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
    arriving: list[Arriving] = []
    stretches: list[tuple[int, Count, Count, int]] = []  # of client.empty: id, start, end, access
    repeat: Count = 1  # for a plan
    split: Split | None = None
    shard: Shard | None = None


class Job(Struct, array_like=True, gc=False):
    id: int
    launch: Count  # among those of its message
    parameters: Annotated[bytes, Meta(max_length=32 << 10)]
    arrays: bytes  # rows of ARRAY
    memory: Count  # on the device
    resident: tuple[tuple[Count, int, int], ...] = ()  # its pointer's offset, its id, the access
    extras: Extras | None = None
    receipt: Place = 0  # for a caller that waits


class Fixed(Struct, frozen=True, array_like=True):
    """The constant arrays of a `map` or a split job, which stay on a device between its runs."""

    id: int
    arrays: bytes
    memory: Count
    arriving: tuple[Arriving, ...] = ()


class Launch(Struct, frozen=True, array_like=True):
    """What many jobs have in common."""

    kernel: int  # or a plan, or TRANSFER
    grid: Dim3 = (1, 1, 1)
    block: Dim3 = (1, 1, 1)
    shared: Count = 0
    devices: tuple[int, ...] | None = None  # those that may run it; None is all
    constants: tuple[tuple[str, bytes], ...] = ()  # by the variable's name
    heap: Count = 0
    stack: Count = 0
    cooperative: bool = False
    fixed: Fixed | None = None
    name: str = ""
    timeout: Annotated[float, Meta(ge=0)] = 0.0  # none
    debug: bool = False
    priority: Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)] = 0


class Home(Struct, frozen=True, array_like=True):
    """Where one copy of a resident array lies. A slab is made by the first context to need it."""

    slab: int
    slab_size: int
    on_host: bool
    offset: int
    size: int
    start: int = 0  # of those bytes, within the array
    guard: int = 0  # bytes after them, where they end the array


class Measured(Struct, frozen=True, array_like=True):
    """How a run of jobs went. Times are seconds a job."""

    ended: float  # on the machine's monotonic clock
    upload: float
    download: float
    kernels: list[tuple[int, float]]  # for consecutive jobs that were timed together: how many
    stdout: str = ""
    began: tuple[float, float, float] = (0.0, 0.0, 0.0)  # each stage, on that clock; 0: it had none
    stream: int = 0
