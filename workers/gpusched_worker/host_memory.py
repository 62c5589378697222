"""Clients' segments, mapped and pinned when a job first names them."""

import contextlib
import mmap
import os
import socket
from typing import NamedTuple

from gpusched.errors import OutOfMemory, ProtocolError
from gpusched.protocol import messages, side
from gpusched.protocol.jobs import OFFSET_BITS
from gpusched.protocol.memory import address_of
from gpusched_worker.device import Device

_OFFSET_MASK = (1 << OFFSET_BITS) - 1


class Mapping(NamedTuple):
    address: int
    size: int
    pinned: bool
    memory: mmap.mmap


class HostMemory:
    def __init__(self, device: Device, side_socket: socket.socket) -> None:
        self._device, self._side_socket = device, side_socket
        self._mappings: dict[int, Mapping] = {}

    def address(self, place: int, size: int) -> int:
        segment, offset = place >> OFFSET_BITS, place & _OFFSET_MASK
        mapping = self._mappings.get(segment) or self._map(segment)
        if offset + size > mapping.size:
            raise ProtocolError("A job names memory past the end of its segment.")
        return mapping.address + offset

    def is_pinned(self, place: int) -> bool:
        segment = place >> OFFSET_BITS
        return (self._mappings.get(segment) or self._map(segment)).pinned

    def release(self, segment: int) -> None:
        if mapping := self._mappings.pop(segment, None):
            if mapping.pinned:
                self._device.unpin(mapping.address)
            mapping.memory.close()

    def _map(self, segment: int) -> Mapping:
        shared, (descriptor,) = side.ask(self._side_socket, messages.Fetch(segment))
        assert isinstance(shared, messages.Shared)
        try:
            memory = mmap.mmap(descriptor, shared.size)
        finally:
            os.close(descriptor)
        mapping = Mapping(address_of(memory), shared.size, False, memory)
        if shared.pinned:
            with contextlib.suppress(OutOfMemory):  # copies still work, only more slowly
                self._device.pin(mapping.address, mapping.size)
                mapping = mapping._replace(pinned=True)
        self._mappings[segment] = mapping
        return mapping
