"""A cubin loaded on a card."""

from collections.abc import Callable
from math import prod

from cuda.bindings import driver

from gpusched.errors import LaunchError
from gpusched.protocol.devices import DeviceInfo
from gpusched.protocol.jobs import Launch
from gpusched.protocol.kernels import Binary
from gpusched_worker.cuda.calls import checked, error_for
from gpusched_worker.device import Stream

_DYNAMIC_SHARED = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


class CudaModule:
    def __init__(self, binary: Binary, device: DeviceInfo) -> None:
        self._name, self._device = binary.info.name, device
        threads = device.limits.processors * device.limits.threads_per_processor
        if binary.info.local_bytes * threads > 0.9 * device.memory:  # waiting would never help
            raise LaunchError(
                f"{self._name} has {binary.info.local_bytes:,} bytes of local arrays, and "
                f"{device.name} has no room for those of the {threads:,} threads that it can hold."
            )
        self._module = checked(driver.cuModuleLoadData(binary.image))
        self._function = checked(driver.cuModuleGetFunction(self._module, binary.symbol.encode()))
        self._shared_allowed = checked(driver.cuFuncGetAttribute(_DYNAMIC_SHARED, self._function))

    def launcher(self, launch: Launch, parameters: int, stream: Stream) -> Callable[[], None]:
        if launch.shared > self._shared_allowed:
            checked(driver.cuFuncSetAttribute(self._function, _DYNAMIC_SHARED, launch.shared))
            self._shared_allowed = launch.shared
        arguments = [self._function, *launch.grid, *launch.block, launch.shared, stream, parameters]
        if launch.cooperative:
            self._check_resident(launch)
            call = driver.cuLaunchCooperativeKernel
        else:
            call = driver.cuLaunchKernel
            arguments.append(0)

        def start() -> None:
            if result := call(*arguments)[0]:
                raise error_for(result)

        return start

    def variable(self, symbol: str) -> int:
        result, address, _ = driver.cuModuleGetGlobal(self._module, symbol.encode())
        return int(checked((result, address)))

    def close(self) -> None:
        checked(driver.cuModuleUnload(self._module))

    def _check_resident(self, launch: Launch) -> None:
        threads, blocks = prod(launch.block), prod(launch.grid)
        most = self._device.limits.processors * checked(
            driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                self._function, threads, launch.shared
            )
        )
        if blocks > most:
            raise LaunchError(
                f"{self._name} has a grid-wide barrier, so all {blocks:,} blocks must run at once, "
                f"and {self._device.name} holds {most:,} blocks of {threads} threads. "
                "Launch at most that many, and loop over the rest."
            )
