"""A kernel as a context holds it: its module, its parameter block and its variables."""

import ctypes
from collections.abc import Callable

from gpusched.errors import ProtocolError
from gpusched.protocol.jobs import Launch
from gpusched.protocol.kernels import Binary
from gpusched.protocol.memory import address_of
from gpusched_worker.device import Device, Stream


class LoadedKernel:
    def __init__(self, device: Device, binary: Binary) -> None:
        self._device, self._module, self.info = device, device.load(binary), binary.info
        self._block = bytearray(self.info.parameter_bytes + 64)
        start = -address_of(self._block) % 64
        self.parameters = memoryview(self._block)[start : start + self.info.parameter_bytes]
        base = address_of(self._block) + start
        addresses = [base + field.offset for field in self.info.parameters]
        self._pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        self.variables = [variable for variable in self.info.variables if variable.used]
        self._initial: dict[str, int] = {}  # device copies of their values as compiled
        self._changed: set[str] = set()

    def launcher(self, launch: Launch, stream: Stream) -> Callable[[], None]:
        """Each call launches with what `parameters` holds at that moment."""
        start = self._module.launcher(launch, ctypes.addressof(self._pointers), stream)
        if not self.variables:
            return start

        def set_and_start() -> None:
            self._set_variables(dict(launch.constants), stream)
            start()

        return set_and_start

    def close(self, stream: Stream) -> None:
        for address in self._initial.values():
            self._device.free(address, stream)
        self._module.close()

    def _set_variables(self, given: dict[str, bytes], stream: Stream) -> None:
        """Each job finds them as compiled, apart from those that it was given."""
        device = self._device
        for variable in self.variables:
            name, size = variable.name, variable.type.size
            address = self._module.variable(variable.symbol)
            if name not in self._initial:
                self._initial[name] = device.allocate(size, stream)
                device.copy(self._initial[name], address, size, stream)
            if name in given:
                if len(given[name]) != size:
                    raise ProtocolError(f"The value for {name} is not {size} bytes long.")
                device.copy(address, address_of_bytes(given[name]), size, stream)
                self._changed.add(name)
            elif name in self._changed or not variable.constant:
                device.copy(address, self._initial[name], size, stream)
                self._changed.discard(name)


def address_of_bytes(data: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
