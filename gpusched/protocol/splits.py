"""A split job as the client describes it, and a shard as a context gets it.

The grid is cut along one axis. A *slice* is all the blocks that have one index along that axis,
and a shard is a range of slices.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpusched.protocol.codec import Count, Positive
from gpusched.protocol.devices import Dim3

MAX_ROW_ARRAYS = 31  # that a checked kernel can tell apart
Axis = Literal[0, 1, 2]


class Rows(Struct, frozen=True, array_like=True):
    """Which bytes of an array each slice owns."""

    stride: Positive  # a slice
    first: Count  # where those of slice 0 start
    halo: Count  # that it may read on each side
    row: Positive  # for messages


class Helper(Struct, frozen=True, array_like=True):
    """A kernel of joining.cu, and the bytes of its elements."""

    kernel: int
    width: Literal[1, 2, 4, 8]


class Part(Struct, frozen=True, array_like=True):
    """One array of a split job."""

    name: str
    pointers: Annotated[tuple[Count, ...], Meta(min_length=1)]  # the job knows it by the first
    size: Count
    rows: Rows | None = None
    merge: Helper | None = None  # for one that shards may write copies of
    reduce: Helper | None = None
    is_sum: bool = False


class Split(Struct, frozen=True, array_like=True):
    axis: Axis
    kernel: int  # compiled to run as a shard
    checked: int  # the same, checking each access against the rows
    key: Annotated[bytes, Meta(max_length=32)]  # of all that a check depends on
    parts: tuple[Part, ...]
    shards: Count = 0  # where the user has fixed their number
    always_check: bool = False


class Window(Struct, frozen=True, array_like=True):
    """The bytes of one array that a shard has at hand."""

    part: Part
    start: Count
    end: Count
    own: tuple[Count, Count]  # those that it gives back
    resident: int = 0  # the array's id; or else they are the job's next ARRAY
    is_trial: bool = False  # it works on a copy of the resident bytes, and drops that
    is_written: bool = False


class Shard(Struct, frozen=True, array_like=True):
    axis: Axis
    first: Count  # slice
    grid: Dim3  # of the whole job
    windows: list[Window]
    is_checked: bool


class ShardTimes(Struct, frozen=True, array_like=True):
    device: int
    first: int
    end: int
    upload: float
    kernel: float
    download: float


class SplitReport(Struct, frozen=True, array_like=True):
    devices: list[int]
    shards: list[ShardTimes]
    moved: int  # bytes of resident arrays, between devices or by way of the host
