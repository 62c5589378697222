"""Reads the DWARF 2 tree that a `-G` compile appends to its PTX."""

import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any


class Tag(IntEnum):
    ARRAY = 0x01
    CLASS = 0x02
    ENUM = 0x04
    PARAMETER = 0x05
    MEMBER = 0x0D
    POINTER = 0x0F
    STRUCT = 0x13
    TYPEDEF = 0x16
    BASE_CLASS = 0x1C
    NUMBER = 0x24
    CONST = 0x26
    FUNCTION = 0x2E
    VARIABLE = 0x34
    VOLATILE = 0x35
    RESTRICT = 0x37
    VOID = 0x3B


class At(IntEnum):
    NAME = 0x03
    SIZE = 0x0B
    BITS = 0x0D
    VALUE = 0x1C
    UPPER_BOUND = 0x2F
    ORIGIN = 0x31
    COUNT = 0x37
    OFFSET = 0x38
    ENCODING = 0x3E
    TYPE = 0x49
    SYMBOL = 0x2007


@dataclass(eq=False)
class Entry:
    tag: int
    attributes: dict[int, Any]  # a reference holds the position of the entry that it names
    children: "list[Entry]" = field(default_factory=list)

    @property
    def name(self) -> str:
        return str(self.attributes.get(At.NAME, ""))


_FIXED_FORMS = {1: 8, 5: 2, 6: 4, 7: 8, 11: 1, 12: 1, 14: 4, 16: 4, 17: 1, 18: 2, 19: 4, 20: 8}
_BLOCK_FORMS = {3: 2, 4: 4, 10: 1}
_STRING_FORM = 8
_UNIT_HEADER_BYTES = 11


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.position = data, 0

    def take(self, size: int) -> bytes:
        self.position += size
        return self.data[self.position - size : self.position]

    def varint(self) -> int:
        value = shift = 0
        while True:
            byte = self.take(1)[0]
            value |= (byte & 127) << shift
            shift += 7
            if byte < 128:
                return value

    def value(self, form: int) -> int | str | bytes:
        if form in _FIXED_FORMS:
            return int.from_bytes(self.take(_FIXED_FORMS[form]), "little")
        if form in _BLOCK_FORMS:
            return self.take(int.from_bytes(self.take(_BLOCK_FORMS[form]), "little"))
        if form == _STRING_FORM:
            return self.take(self.data.index(0, self.position) + 1 - self.position)[:-1].decode()
        return self.varint()


def _section(ptx: str, name: str) -> _Reader:
    """Labels become zeros: they are addresses, which say nothing about types."""
    body = re.search(rf"\.section\s+\.{name}\s*\{{([^}}]*)", ptx)
    data = bytearray()
    for bits, values in re.findall(r"\.b(\d+) (.+)", body[1] if body else ""):
        for value in values.split(","):
            data += (int(value) if value.isdigit() else 0).to_bytes(int(bits) // 8, "little")
    return _Reader(bytes(data))


def member_offset(entry: Entry) -> int:
    """DWARF 2 writes an offset as the program "add this constant"."""
    return _Reader(entry.attributes.get(At.OFFSET, b"\0\0")[1:]).varint()


def read_entries(ptx: str) -> dict[int, Entry]:
    """Every entry by its position, the root first."""
    reader, shapes = _section(ptx, "debug_abbrev"), {}
    while reader.data and (code := reader.varint()):
        tag, has_children, forms = reader.varint(), reader.take(1)[0], []
        while (pair := (reader.varint(), reader.varint())) != (0, 0):
            forms.append(pair)
        shapes[code] = tag, has_children, forms

    reader, entries, parents = _section(ptx, "debug_info"), {}, [Entry(0, {})]
    reader.position = _UNIT_HEADER_BYTES
    while (position := reader.position) < len(reader.data) and parents:
        if not (code := reader.varint()):
            parents.pop()
            continue
        tag, has_children, forms = shapes[code]
        entries[position] = entry = Entry(tag, {at: reader.value(form) for at, form in forms})
        parents[-1].children.append(entry)
        if has_children:
            parents.append(entry)
    return entries
