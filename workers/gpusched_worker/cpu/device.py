"""The CPU device. Each call does its work before it returns, so streams mean nothing here."""

import ctypes
import mmap
from collections.abc import Callable
from time import perf_counter

from gpusched.config import HOST_MEMORY
from gpusched.errors import LaunchError, OutOfMemory
from gpusched.linux import memfd_create
from gpusched.protocol.devices import DeviceInfo, Limits
from gpusched.protocol.jobs import ALIGNMENT, MAX_GUARD_BYTES, Launch, Texture, aligned
from gpusched.protocol.kernels import CPU_TARGET, Binary
from gpusched.protocol.memory import address_of, address_of_bytes, create_segment, map_segment
from gpusched_worker import shard_table
from gpusched_worker.device import CHORE, GUARD, GUARD_PATTERN, Event, Stream, Unrecorded
from gpusched_worker.known_answer import stirred

_STACK_BYTES = 1 << 20  # twice what a card allows a thread; untouched pages cost nothing
_KEPT_FREE_BYTES = 1 << 30
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # mallopt's parameters
_PATTERN = GUARD_PATTERN.to_bytes(8, "little") * ((MAX_GUARD_BYTES + 2 * ALIGNMENT) // 8)
_PATTERN_ADDRESS = address_of_bytes(_PATTERN)
_libc = ctypes.CDLL(None)
_libc.aligned_alloc.restype = ctypes.c_void_p
_libc.aligned_alloc.argtypes = ctypes.c_size_t, ctypes.c_size_t
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
_libc.free.argtypes = _libc.dlclose.argtypes = (ctypes.c_void_p,)


class _Launch(ctypes.Structure):  # mirrored in gpusched_threads.h
    _fields_ = (
        ("arguments", ctypes.c_void_p),
        ("argument_bytes", ctypes.c_size_t),
        ("stacks", ctypes.c_void_p),
        ("stack_bytes", ctypes.c_size_t),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
    )


class CpuModule:
    def __init__(self, binary: Binary, stacks: int) -> None:
        # It stays open, because the loader would take another file of the same name for this one.
        self._file = open(memfd_create("kernel"), "wb", buffering=0)  # noqa: SIM115
        self._file.write(binary.image)
        self._library = ctypes.CDLL(f"/proc/self/fd/{self._file.fileno()}")
        self._entry, self._stacks = self._library[binary.symbol], stacks
        self._bytes = binary.info.parameter_bytes
        self._variables = [variable.symbol for variable in binary.info.variables]

    def launcher(self, launch: Launch, parameters: int, stream: Stream) -> Callable[[], None]:
        stacks = self._stacks, _STACK_BYTES
        request = ctypes.byref(_Launch(parameters, self._bytes, *stacks, launch.grid, launch.block))
        return lambda: self._entry(request)

    def variable(self, symbol: str) -> int:
        if symbol == shard_table.SYMBOL:
            return ctypes.addressof(ctypes.c_char.in_dll(self._library, symbol))
        table = (ctypes.c_size_t * len(self._variables)).in_dll(self._library, "gpusched_variables")
        return int(table[self._variables.index(symbol)])

    def close(self) -> None:
        _libc.dlclose(self._library._handle)
        self._file.close()


class CpuDevice:
    is_sanitized = False

    def __init__(self) -> None:
        memory = HOST_MEMORY // 2
        self.info = DeviceInfo("CPU", "cpu", "", CPU_TARGET, memory, memory, Limits(), peers=("",))
        self._slabs: dict[int, mmap.mmap] = {}
        # The C library is the pool: fresh pages would cost more than most kernels.
        _libc.mallopt(_MMAP_MAX, 0)
        _libc.mallopt(_TRIM_THRESHOLD, _KEPT_FREE_BYTES)
        size = self.info.limits.threads_per_block * _STACK_BYTES
        self._stacks = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        for offset in range(0, size, _STACK_BYTES):
            _libc.mprotect(address_of(self._stacks) + offset, mmap.PAGESIZE, 0)

    def load(self, binary: Binary) -> CpuModule:
        return CpuModule(binary, address_of(self._stacks))

    def reserve(self, heap: int, stack: int) -> None:
        """The host's heap and the stacks are already larger than a card's."""

    def pin(self, address: int, size: int) -> int:
        return address

    def unpin(self, address: int) -> None:
        pass

    def allocate(self, size: int, stream: Stream) -> int:
        if not (address := _libc.aligned_alloc(ALIGNMENT, aligned(size))):
            raise OutOfMemory(f"The host cannot give the CPU device {size:,} bytes.")
        return int(address)

    def free(self, address: int, stream: Stream) -> None:
        _libc.free(address)

    def trim(self) -> None:
        _libc.malloc_trim(0)

    def new_slab(self, size: int) -> int:
        return create_segment(size)

    def map_slab(self, descriptor: int, size: int) -> int:
        slab = map_segment(descriptor, size)
        self._slabs[address_of(slab)] = slab
        return address_of(slab)

    def unmap_slab(self, address: int, size: int) -> None:
        self._slabs.pop(address).close()

    def write_word(self, address: int, value: int, stream: Stream) -> None:
        ctypes.c_uint32.from_address(address).value = value

    def do_chores(self, chores: bytes, overruns: int, stream: Stream) -> None:
        for address, source, size, job, number in CHORE.iter_unpack(chores):
            if source == GUARD:
                source = _PATTERN_ADDRESS + address % 8
                if overruns:
                    if not _libc.memcmp(address, source, size):
                        continue
                    ctypes.c_uint16.from_address(overruns + 2 * job).value = number
            ctypes.memmove(address, source, size) if source else ctypes.memset(address, 0, size)

    def stir(self, address: int, count: int, stream: Stream) -> None:
        """The host's arithmetic needs no test. Its copies get one."""
        words = (ctypes.c_uint32 * count).from_address(address)
        words[:] = [*map(stirred, words)]

    def record_graph(self, enqueue: Callable[[], None], stream: Stream) -> Unrecorded:
        return Unrecorded(enqueue)

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        ctypes.memmove(target, source, size)

    def zero(self, address: int, size: int, stream: Stream) -> None:
        ctypes.memset(address, 0, size)

    def new_texture(self, texture: Texture, source: int, stream: Stream) -> int:
        raise LaunchError("The CPU device cannot run textures.")

    def free_texture(self, handle: int) -> None:
        pass

    def flush_prints(self, stream: Stream) -> None:
        """Its kernels call the C library's printf themselves."""

    def new_stream(self) -> Stream:
        return object()

    def new_event(self) -> Event:
        return [0.0]

    def record(self, event: Event, stream: Stream) -> None:
        event[0] = perf_counter()

    record_in_graph = record

    def wait(self, event: Event, stream: Stream) -> None:
        pass

    def reached(self, event: Event) -> bool:
        return True

    def elapsed(self, start: Event, end: Event) -> float:
        return float(end[0] - start[0])
