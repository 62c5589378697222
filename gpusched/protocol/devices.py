"""What a device is and what it can launch."""

from typing import Literal

from msgspec import Struct

Dim3 = tuple[int, int, int]


class Limits(Struct, frozen=True):
    """The defaults hold for every card since sm_75, and the CPU device keeps to them."""

    block: Dim3 = (1024, 1024, 64)
    grid: Dim3 = (2**31 - 1, 65535, 65535)
    threads_per_block: int = 1024
    registers_per_block: int = 65536
    shared_per_block: int = 64 << 10  # static and dynamic together, once opted into
    threads_per_processor: int = 1024
    processors: int = 1


class DeviceInfo(Struct, frozen=True):
    name: str
    kind: Literal["cuda", "cpu"]
    uuid: str  # empty for the CPU device
    target: str  # what to compile for
    memory: int
    free_memory: int
    limits: Limits
