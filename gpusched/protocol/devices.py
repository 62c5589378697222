"""What a device is and what it can launch."""

from typing import Literal

from msgspec import Struct

from gpusched.protocol.kernels import KernelInfo

Dim3 = tuple[int, int, int]
WARP = 32


class Limits(Struct, frozen=True):
    """The defaults hold for every card since sm_75, and the CPU device keeps to them."""

    block: Dim3 = (1024, 1024, 64)
    grid: Dim3 = (2**31 - 1, 65535, 65535)
    threads_per_block: int = 1024
    registers_per_block: int = 65536
    shared_per_block: int = 64 << 10  # static and dynamic together, once opted into
    threads_per_processor: int = 1024
    processors: int = 1


class Traits(Struct, frozen=True):
    """Of a card, for people."""

    bus_id: str
    clock: int  # hertz
    memory_bandwidth: int  # bytes a second, in theory
    cache: int  # bytes of L2
    has_ecc: bool
    has_watchdog: bool  # a display's, which ends long kernels
    is_exclusive: bool  # to one process


class DeviceInfo(Struct, frozen=True):
    name: str
    kind: Literal["cuda", "cpu"]
    uuid: str  # empty for the CPU device
    target: str  # what to compile for
    memory: int
    free_memory: int
    limits: Limits
    peers: tuple[str, ...] = ()  # the UUIDs of the devices whose memory it can read, with its own
    visible_cards: int = 0  # how many the process that opened this one could see
    traits: Traits | None = None


class DeviceStatus(Struct, frozen=True):
    """One entry of `client.devices()`."""

    name: str
    kind: Literal["cuda", "cpu"]
    state: Literal["starting", "ready", "draining", "drained", "quarantined", "failed", "gone"]
    memory: int  # bytes that jobs may use
    pid: int  # of its worker
    uuid: str
    target: str
    limits: Limits
    problem: str = ""  # why it is not ready
    traits: Traits | None = None
    node: str = ""  # in a Ray cluster


def threads_by_registers(info: KernelInfo, limits: Limits) -> int:
    # A warp's registers come in units of 256, from one of a multiprocessor's four quarters.
    warp_registers = max(1, -(-info.registers * WARP // 256)) * 256
    return limits.registers_per_block // 4 // warp_registers * 4 * WARP


def most_threads(info: KernelInfo, limits: Limits) -> int:
    """The largest block of this kernel that can launch."""
    bound = info.launch_bound or limits.threads_per_block
    return min(threads_by_registers(info, limits), bound, limits.threads_per_block)
