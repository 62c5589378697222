"""The declared types of parameters and variables, from the compiler's debug information."""

import re

from msgspec.structs import replace

from gpusched.errors import CompileError
from gpusched.protocol.kernels import Field, Kind, Type
from gpusched_worker.compiler.dwarf import At, Entry, Tag, member_offset, read_entries
from gpusched_worker.compiler.names import demangled

_VOID = Type(Kind.VOID, "void", 0)
_ENCODINGS = {2: Kind.BOOL, 4: Kind.FLOAT, 5: Kind.INT, 6: Kind.INT, 7: Kind.UINT, 8: Kind.UINT}
_NUMBER_CLASSES = {"__half": Kind.FLOAT, "__nv_bfloat16": Kind.BFLOAT16}
_COMPLEX = re.compile(r"complex<(float|double)>|cu(Float|Double|)Complex|cufft(Double|)Complex")
_VECTOR = re.compile(
    r"(u?(char|short|int|long|longlong)|float|double)[1-4](_\d+a)?|dim3|__half2|__nv_bfloat162"
)
_MAX_DEPTH = 32
_MAX_FIELDS = 20_000


class DebugInfo:
    def __init__(self, ptx: str) -> None:
        self._entries = read_entries(ptx)
        self._named = {
            (entry.tag, demangled(entry.attributes[At.SYMBOL])): entry
            for entry in self._entries.values()
            if At.SYMBOL in entry.attributes
        }
        self._fields_left = _MAX_FIELDS

    def parameters(self, symbol: str) -> list[tuple[str, Type]]:
        self._fields_left = _MAX_FIELDS
        function = self._named[Tag.FUNCTION, demangled(symbol)]
        declared = [self._origin(e) for e in function.children if e.tag == Tag.PARAMETER]
        return [(entry.name, self._type_of(entry, ())) for entry in declared]

    def variable(self, symbol: str) -> Type | None:
        self._fields_left = _MAX_FIELDS
        entry = self._named.get((Tag.VARIABLE, demangled(symbol)))
        return self._type_of(entry, ()) if entry else None

    def _origin(self, entry: Entry) -> Entry:
        return self._entries.get(entry.attributes.get(At.ORIGIN, -1), entry)

    def _type_of(self, owner: Entry, within: tuple[Entry, ...]) -> Type:
        """`within` holds the structs being described, which a pointer may lead back to."""
        entry = self._entries.get(owner.attributes.get(At.TYPE, -1))
        if entry is None or entry.tag == Tag.VOID:
            return _VOID
        size = entry.attributes.get(At.SIZE, 0)
        match entry.tag:
            case Tag.NUMBER if size <= 8:
                return Type(
                    _ENCODINGS.get(entry.attributes[At.ENCODING], Kind.UINT), entry.name, size
                )
            case Tag.ENUM:
                values = (each.attributes.get(At.VALUE, 0) for each in entry.children)
                is_unsigned = size < 4 and any(value >> 8 * size - 1 == 1 for value in values)
                return Type(Kind.UINT if is_unsigned else Kind.ENUM, demangled(entry.name), size)
            case Tag.VOLATILE | Tag.RESTRICT:
                return self._type_of(entry, within)
            case Tag.CONST:
                return _as_const(self._type_of(entry, within))
            case Tag.TYPEDEF:
                return _renamed(self._type_of(entry, within), entry.name)
            case Tag.POINTER:
                pointee = self._type_of(entry, within)
                name = pointee.name
                name = name.replace("[", "(*)[", 1) if name.endswith("]") else f"{name}*"
                return Type(Kind.POINTER, name, 8, element=pointee)
            case Tag.ARRAY:
                return self._array(entry, within)
            case Tag.STRUCT | Tag.CLASS if entry not in within and len(within) < _MAX_DEPTH:
                return self._struct(entry, size, (*within, entry))
        return Type(Kind.OPAQUE, demangled(entry.name) or "function", size)

    def _array(self, entry: Entry, within: tuple[Entry, ...]) -> Type:
        held = self._type_of(entry, within)
        name, extents = held.name, ""
        for axis in reversed(entry.children):
            count = axis.attributes.get(At.COUNT, axis.attributes.get(At.UPPER_BOUND, -1) + 1)
            extents = f"[{count}]{extents}"
            held = Type(Kind.ARRAY, name + extents, held.size * count, held.const, held, count)
        return held

    def _struct(self, entry: Entry, size: int, within: tuple[Entry, ...]) -> Type:
        name = demangled(entry.name)
        if name in _NUMBER_CLASSES:
            return Type(_NUMBER_CLASSES[name], name, 2)
        if _is_complex(name, size):
            return Type(Kind.COMPLEX, name, size)
        fields: list[Field] = []
        for member in entry.children:
            if member.tag not in (Tag.MEMBER, Tag.BASE_CLASS) or At.OFFSET not in member.attributes:
                continue
            self._fields_left -= 1
            if self._fields_left < 0:
                raise CompileError(f"{name} nests more than {_MAX_FIELDS:,} fields, the limit.")
            offset, held = member_offset(member), self._type_of(member, within)
            if At.BITS in member.attributes or member.name.startswith("__vptr"):
                return Type(Kind.OPAQUE, name, size)
            is_base = member.tag == Tag.BASE_CLASS or member.name.startswith("__b_")  # NVRTC 13.0
            if is_base and (held.fields or held.size <= 1):
                fields += [replace(field, offset=field.offset + offset) for field in held.fields]
            else:
                fields.append(Field(member.name or f"_{len(fields)}", offset, held))
        if fields and _VECTOR.fullmatch(name):
            return Type(Kind.VECTOR, name, size, False, fields[0].type, len(fields), tuple(fields))
        return Type(Kind.STRUCT if size else Kind.OPAQUE, name, size, fields=tuple(fields))


def _is_complex(name: str, size: int) -> bool:
    return size in (8, 16) and bool(_COMPLEX.fullmatch(name))


def _as_const(held: Type) -> Type:
    if held.const:
        return held
    name = f"{held.name} const" if held.kind == Kind.POINTER else f"const {held.name}"
    return replace(held, name=name, const=True)


def _renamed(held: Type, name: str) -> Type:
    if name in ("cudaTextureObject_t", "CUtexObject"):
        return Type(Kind.TEXTURE, name, held.size)
    if _is_complex(name, held.size):
        return Type(Kind.COMPLEX, name, held.size)
    return replace(held, name=name)
