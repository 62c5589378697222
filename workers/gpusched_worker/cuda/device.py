"""A card, through the driver API."""

from collections.abc import Callable

from cuda.bindings import driver

from gpusched.errors import LaunchError, OutOfMemory
from gpusched.protocol.jobs import Texture
from gpusched.protocol.kernels import Binary
from gpusched_worker.cuda import cards, slabs
from gpusched_worker.cuda.builtin import Builtins
from gpusched_worker.cuda.calls import checked, error_for
from gpusched_worker.cuda.graph import CudaGraph
from gpusched_worker.cuda.module import CudaModule
from gpusched_worker.cuda.textures import Textures
from gpusched_worker.device import Event, Stream

_NOT_READY = 600
_PRINT_BUFFER_BYTES = 64 << 20  # when it is full, the card overwrites the first lines in silence
_PENDING_LAUNCHES = 32_768
_LIMITS = driver.CUlimit
_EXTERNAL = int(driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)


class CudaDevice:
    def __init__(self, name: str, is_sanitized: bool) -> None:
        self.is_sanitized = is_sanitized
        card = cards.open_card(name)
        self.info = cards.read_info(card)
        self._card = int(card)
        stack = _LIMITS.CU_LIMIT_STACK_SIZE  # which no job may lower for the context's others
        self._limits: dict[int, int] = {stack: checked(driver.cuCtxGetLimit(stack))}
        self._streams: list[Stream] = []
        self._textures, self._builtins = Textures(), Builtins()
        self._pool = checked(driver.cuDeviceGetDefaultMemPool(card))
        keep = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        checked(driver.cuMemPoolSetAttribute(self._pool, keep, driver.cuuint64_t(2**64 - 1)))

    def load(self, binary: Binary) -> CudaModule:
        if b"vprintf" in binary.image:  # CUDA takes this only before such a kernel has run
            self._raise_limit(_LIMITS.CU_LIMIT_PRINTF_FIFO_SIZE, _PRINT_BUFFER_BYTES)
        if binary.launches_kernels:
            self._raise_limit(_LIMITS.CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT, _PENDING_LAUNCHES)
        return CudaModule(binary, self.info)

    def reserve(self, heap: int, stack: int) -> None:
        self._raise_limit(_LIMITS.CU_LIMIT_MALLOC_HEAP_SIZE, heap)
        try:
            self._raise_limit(_LIMITS.CU_LIMIT_STACK_SIZE, stack)
        except (OutOfMemory, LaunchError):
            limits = self.info.limits
            threads = limits.processors * limits.threads_per_processor
            raise LaunchError(
                f"{self.info.name} has no room for a stack of {stack:,} bytes for each of the "
                f"{threads:,} threads that it can hold. Ask for a smaller stack."
            ) from None

    def _raise_limit(self, limit: int, value: int) -> None:
        if value > self._limits.get(limit, 0):
            checked(driver.cuCtxSetLimit(limit, value))
            self._limits[limit] = value

    def pin(self, address: int, size: int) -> int:
        try:
            checked(driver.cuMemHostRegister(address, size, driver.CU_MEMHOSTREGISTER_DEVICEMAP))
        except LaunchError as error:
            raise OutOfMemory(str(error)) from None
        return int(checked(driver.cuMemHostGetDevicePointer(address, 0)))  # another, under WSL

    def unpin(self, address: int) -> None:
        checked(driver.cuMemHostUnregister(address))

    def allocate(self, size: int, stream: Stream) -> int:
        return int(checked(driver.cuMemAllocAsync(size, stream)))

    def free(self, address: int, stream: Stream) -> None:
        checked(driver.cuMemFreeAsync(address, stream))

    def trim(self) -> None:
        # The pool may keep what was freed until the host has seen that stream get so far.
        for stream in self._streams:
            if not driver.cuStreamQuery(stream)[0]:
                checked(driver.cuStreamSynchronize(stream))
        checked(driver.cuMemPoolTrimTo(self._pool, 0))

    def new_slab(self, size: int) -> int:
        return slabs.create(self._card, size)

    def map_slab(self, descriptor: int, size: int) -> int:
        return slabs.map_for(self._card, descriptor, size)

    def unmap_slab(self, address: int, size: int) -> None:
        slabs.unmap(address, size)

    def write_word(self, address: int, value: int, stream: Stream) -> None:
        checked(driver.cuStreamWriteValue32(stream, address, value, 0))

    def do_chores(self, chores: bytes, overruns: int, stream: Stream) -> None:
        self._builtins.do_chores(chores, overruns, stream)

    def stir(self, address: int, count: int, stream: Stream) -> None:
        self._builtins.stir(address, count, stream)

    def record_graph(self, enqueue: Callable[[], None], stream: Stream) -> CudaGraph:
        return CudaGraph(enqueue, stream)

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        checked(driver.cuMemcpyAsync(target, source, size, stream))

    def zero(self, address: int, size: int, stream: Stream) -> None:
        checked(driver.cuMemsetD8Async(address, 0, size, stream))

    def new_texture(self, texture: Texture, source: int, stream: Stream) -> int:
        return self._textures.create(texture, source, stream)

    def free_texture(self, handle: int) -> None:
        self._textures.free(handle)

    def flush_prints(self, stream: Stream) -> None:
        checked(driver.cuStreamSynchronize(stream))

    def new_stream(self) -> Stream:
        stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._streams.append(stream)
        return stream

    def new_event(self) -> Event:
        return checked(driver.cuEventCreate(0))

    def record(self, event: Event, stream: Stream) -> None:
        checked(driver.cuEventRecord(event, stream))

    def record_in_graph(self, event: Event, stream: Stream) -> None:
        checked(driver.cuEventRecordWithFlags(event, stream, _EXTERNAL))

    def wait(self, event: Event, stream: Stream) -> None:
        checked(driver.cuStreamWaitEvent(stream, event, 0))

    def reached(self, event: Event) -> bool:
        (result,) = driver.cuEventQuery(event)
        if result and result != _NOT_READY:
            raise error_for(result)
        return not result

    def elapsed(self, start: Event, end: Event) -> float:
        milliseconds: float = checked(driver.cuEventElapsedTime(start, end))
        return milliseconds / 1000
