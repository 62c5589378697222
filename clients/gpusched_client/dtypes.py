"""Which NumPy arrays may stand for which C++ types."""

from collections.abc import Sequence
from math import prod
from typing import Any, cast

import numpy as np

from gpusched.protocol.kernels import Kind, Type

DType = np.dtype[Any]
CHARS = "char", "const char"  # which are text as well as numbers
_LETTERS = {Kind.INT: "i", Kind.ENUM: "i", Kind.FLOAT: "f", Kind.COMPLEX: "c", Kind.BOOL: "b"}
_LETTERS |= dict.fromkeys((Kind.UINT, Kind.POINTER, Kind.TEXTURE), "u")


class Mismatch(Exception):
    """What is wrong with a value. The caller knows which parameter it was for."""


def dtype_of(held: Type) -> DType:
    """Vectors and C arrays become trailing axes."""
    if held.kind in _LETTERS:
        return np.dtype(f"{_LETTERS[held.kind]}{held.size}")
    if held.kind == Kind.BFLOAT16:
        from ml_dtypes import bfloat16  # on demand, since it takes a while to load

        return cast(DType, np.dtype(bfloat16))
    if held.element is not None:
        inner = dtype_of(held.element)
        return np.dtype((inner.base, (held.count, *inner.shape)))
    if held.fields:
        names = [field.name for field in held.fields]
        names = [n if n not in names[:i] else f"{n}_{i}" for i, n in enumerate(names)]
        return _record(names, [dtype_of(f.type) for f in held.fields], held, range(len(names)))
    return np.dtype(f"V{held.size}")


def _record(names: Any, formats: list[DType], held: Type, order: Any) -> DType:
    offsets = [held.fields[index].offset for index in order]
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": held.size})


def innermost(held: Type) -> Type:
    while held.kind == Kind.ARRAY and held.element:
        held = held.element
    return held


def _components(held: Type) -> tuple[Type, int] | None:
    """For a vector, or a struct of one kind of number with no gaps: that number, and how many."""
    if not held.fields:
        return None
    first = held.fields[0].type
    parts = {dtype_of(field.type).base for field in held.fields}
    packed = sum(field.type.size for field in held.fields) == held.size
    if len(parts) > 1 or not packed or parts.pop().names:
        return None
    while first.kind != Kind.POINTER and first.element:
        first = first.element
    return first, held.size // first.size


def _same_number(given: DType, held: Type) -> bool:
    if given.itemsize != held.size or given.names:
        return False
    if held.name in CHARS:
        return given.kind in "iuS"
    return given.kind in "iu" if held.kind == Kind.ENUM else native(given) == dtype_of(held)


def native(given: DType) -> DType:
    return given if given.isnative else given.newbyteorder("=")


def is_misnamed(given: Sequence[str], declared: list[str]) -> bool:
    """Neither by name nor by position would be safe: some names agree, in other places."""
    is_moved = any(one != other and one in declared for one, other in zip(given, declared))  # noqa: B905
    return is_moved and set(given) != set(declared)


def laid_out(given: DType, held: Type) -> DType | None:
    """The given type with the C++ type's offsets and byte order, if its numbers are the same."""
    if given.shape:
        wanted = dtype_of(held)
        if held.kind == Kind.ARRAY and given.base.names and given.shape == wanted.shape:
            inner = laid_out(given.base, innermost(held))
            return None if inner is None else np.dtype((inner, given.shape))
        parts = _components(innermost(held)) or (innermost(held), 1)
        fits = given.itemsize == held.size and _same_number(given.base, parts[0])
        return np.dtype((native(given.base), given.shape)) if fits else None
    if held.kind == Kind.OPAQUE:
        return given if given.itemsize == held.size else None
    if given.kind == "S" and held.kind == Kind.ARRAY and innermost(held).size == 1:
        return given if given.itemsize == held.size else None
    if not given.names:
        return native(given) if _same_number(given, held) else None
    declared = [field.name for field in held.fields]
    if len(declared) != len(given.names) or is_misnamed(given.names, declared):
        return None
    by_name = set(declared) == set(given.names)
    order = [declared.index(name) if by_name else i for i, name in enumerate(given.names)]
    formats = [laid_out(given[i], held.fields[index].type) for i, index in enumerate(order)]
    matched = [part for part in formats if part is not None]
    return _record(given.names, matched, held, order) if len(matched) == len(formats) else None


def device_dtype(given: DType, shape: tuple[int, ...], pointee: Type) -> DType:
    """The form in which an array of this type and shape goes to a pointer to `pointee`."""
    if given.hasobject:
        raise Mismatch("got an array of Python objects")
    if not pointee.size:  # void, or a struct that the kernel never looks into
        return native(given)
    held = innermost(pointee)
    group = row = pointee.size // held.size
    if (converted := laid_out(given, held)) is None:
        number, count = _components(held) or (held, 1)
        if given.kind == "c" and count == 2 and dtype_of(number) == f"f{given.itemsize // 2}":
            converted = native(given)
        elif held.kind == Kind.OPAQUE and given == np.uint8:
            converted, group, row = given, pointee.size, held.size
        elif held.fields and _same_number(given, number):
            converted, group, row = native(given), group * count, count
        else:
            raise Mismatch(_wrong_type(given, held))
    elif group > 1:
        row = dtype_of(pointee).shape[-1] if not held.fields else 1
    if prod(shape) % group or (len(shape) > 1 and shape[-1] % row):
        raise Mismatch(f"got shape {shape}, which does not divide into groups of {group} values")
    return converted


def _wrong_type(given: DType, held: Type) -> str:
    wanted = dtype_of(held).base
    if wanted.names or held.kind == Kind.OPAQUE:
        return (
            f"got {given.itemsize}-byte elements of {given}, where {held.name} has {held.size} "
            f"bytes: np.dtype({wanted})"
        )
    spelt = f"ml_dtypes.{wanted}" if wanted.name == "bfloat16" else f"np.{wanted}"
    return f"got an array of {given}, where it needs {wanted}. Convert it with .astype({spelt})"
