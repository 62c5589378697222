"""Reads a cubin's kernels, their resources and their parameters' sizes from its ELF sections."""

import struct
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

_HEADER = struct.Struct("<32xQQI2xHH2xHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_ENTRY_FLAG, _EXECUTABLE = 0x10, 2
_OBJECT_TYPES = (1, 13)
_RESERVED_SHARED = 1024  # which the linker adds to the kernel's own from sm_90 on
# The attributes in `.nv.info` sections.
_MAX_THREADS, _REQUIRED_THREADS, _FRAME, _PARAMETER, _LARGE_PARAMETER = 0x05, 0x10, 0x11, 0x17, 0x45
_REGISTERS, _BARRIERS = 0x2F, 0x4C


class Section(NamedTuple):
    flags: int
    size: int
    data: bytes


class Global(NamedTuple):
    symbol: str
    size: int
    constant: bool


class Cubin:
    def __init__(self, image: bytes) -> None:
        segments, table, flags, *segment_table, count, names_index = _HEADER.unpack_from(image)
        if segments + prod(segment_table) > len(image):  # the driver takes no length
            raise ValueError
        self.architecture: int = (flags >> 8 if image[8] >= 8 else flags) & 0xFF
        self.is_linked = image[16] == _EXECUTABLE
        rows = [_SECTION.unpack_from(image, table + i * _SECTION.size) for i in range(count)]
        names = [_string(image, rows[names_index][4] + row[0]) for row in rows]
        self._sections = {
            name: Section(row[2], row[5], image[row[4] : row[4] + row[5]])
            for name, row in zip(names, rows, strict=True)
        }
        self.symbols: list[str] = []
        self.kernels: list[str] = []
        self.globals: list[Global] = []
        for name, kind, other, index, _, size in _SYMBOL.iter_unpack(self._data(".symtab")):
            symbol = _string(self._data(".strtab"), name)
            home = names[index] if index < count else ""
            self.symbols.append(symbol)
            if other & _ENTRY_FLAG and home.startswith(".text"):
                self.kernels.append(symbol)
            elif kind & 15 in _OBJECT_TYPES and home.startswith((".nv.global", ".nv.constant3")):
                self.globals.append(Global(symbol, size, "constant" in home))

    def parameters(self, kernel: str) -> list[tuple[int, int]]:
        """The offset and the size of each."""
        found = []
        for attribute, value in self._attributes(f".nv.info.{kernel}"):
            if attribute in (_PARAMETER, _LARGE_PARAMETER):
                _, position, offset, packed = struct.unpack("<IHHI", value)
                size = packed >> 18 if attribute == _PARAMETER else packed & 0xFFFF
                found.append((position, offset, size))
        return [(offset, size) for _, offset, size in sorted(found)]

    def resources(self, kernel: str) -> dict[str, Any]:
        """The fields of KernelInfo that the assembler decides."""
        owner = self.symbols.index(kernel).to_bytes(4, "little")
        figures = {
            attribute: int.from_bytes(value[4:], "little")
            for attribute, value in self._attributes(".nv.info")
            if value[:4] == owner
        }
        own = dict(self._attributes(f".nv.info.{kernel}"))
        x, y, z = struct.unpack("<3I", own.get(_MAX_THREADS, own.get(_REQUIRED_THREADS, bytes(12))))
        shared = self._sections.get(f".nv.shared.{kernel}", Section(0, 0, b"")).size
        if self.architecture >= 90 and ".nv.reservedSmem.offset0" in self.symbols:
            shared = max(0, shared - _RESERVED_SHARED)
        return {
            "registers": figures.get(_REGISTERS, 0),
            "local_bytes": figures.get(_FRAME, 0),
            "static_shared": shared,
            "launch_bound": x * y * z,
        }

    def is_block_sensitive(self, kernel: str) -> bool:
        barriers = self._sections[f".text.{kernel}"].flags >> 20 & 0x7F  # before CUDA 12.8
        own = dict(self._attributes(f".nv.info.{kernel}"))
        return bool(barriers) or _BARRIERS in own or f".nv.shared.{kernel}" in self._sections

    def _data(self, section: str) -> bytes:
        return self._sections[section].data if section in self._sections else b""

    def _attributes(self, section: str) -> Iterator[tuple[int, bytes]]:
        data, position = self._data(section), 0
        while position < len(data):
            form, attribute, number = struct.unpack_from("<BBH", data, position)
            size = number if form == 4 else 0
            yield attribute, data[position + 4 : position + 4 + size]
            position += 4 + size


def _string(data: bytes, start: int) -> str:
    return data[start : data.index(0, start)].decode()
