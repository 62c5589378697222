"""Packs Python values as C++ values, and converts what is not yet an array."""

import dataclasses
import struct
from collections.abc import Callable, Mapping
from enum import Enum
from math import prod
from typing import Any

import numpy as np

from gpusched.protocol.kernels import Kind, Type
from gpusched_client.dtypes import (
    CHARS,
    DType,
    Mismatch,
    device_dtype,
    dtype_of,
    innermost,
    is_misnamed,
    laid_out,
)
from gpusched_client.markers import Array

# Writes a value at an offset of a block. It adds the arrays that it meets to the list.
Putter = Callable[[Any, bytearray, int, list[Any]], None]
PointerPutters = Callable[[Type, str], Putter]  # from a pointer's type and its path: "p.weights"
_REALS = (int, float, np.integer, np.floating, np.bool_)
_CPU = (1, 3)  # DLPack's devices for ordinary and pinned host memory


def shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}"
    is_short = isinstance(value, (*_REALS, complex, str)) or value is None
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an integer of {value.bit_length()} bits"
    return f"{value!r:.40}" if is_short else f"a {type(value).__name__}"


def putter_for(held: Type, path: str, pointers: PointerPutters) -> Putter:
    if held.kind in (Kind.POINTER, Kind.TEXTURE):
        return pointers(held, path)
    if held.kind in (Kind.INT, Kind.UINT, Kind.ENUM, Kind.BOOL):
        return _integer(held)
    if held.kind in (Kind.FLOAT, Kind.BFLOAT16, Kind.COMPLEX):
        return _real(held)
    if held.kind == Kind.ARRAY:
        return _c_array(held, path, pointers)
    return _opaque(held) if held.kind == Kind.OPAQUE else _fields(held, path, pointers)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    is_scalar = getattr(value, "shape", None) == () and not getattr(value, "mask", False)
    return value.item() if is_scalar else value


def _integer(held: Type) -> Putter:
    bits = 8 * held.size
    low = -(1 << bits - 1) if held.kind in (Kind.INT, Kind.ENUM) else 0
    high = {Kind.INT: (1 << bits - 1) - 1, Kind.BOOL: 1}.get(held.kind, (1 << bits) - 1)
    pack, mask = struct.Struct("<" + " BH I   Q"[held.size]).pack_into, (1 << bits) - 1

    def put(value: Any, block: bytearray, at: int, uses: list[Any]) -> None:
        if type(value) is not int:
            value = _unwrapped(value)
            if held.name in CHARS and isinstance(value, str | bytes) and len(value) == 1:
                value = ord(value)
            if not isinstance(value, int):
                raise Mismatch(f"got {shown(value)}, where it needs an integer")
        if not low <= value <= high:
            raise Mismatch(f"got {shown(value)}, which is outside {low} to {high}")
        pack(block, at, value & mask)

    return put


def _real(held: Type) -> Putter:
    is_complex = held.kind == Kind.COMPLEX
    letter = {2: "e", 4: "f", 8: "d"}[held.size >> is_complex]
    pack = struct.Struct("<" + letter * (1 + is_complex)).pack_into

    def put(value: Any, block: bytearray, at: int, uses: list[Any]) -> None:
        if type(value) is not float:
            if is_complex and isinstance(value, tuple) and [*map(np.shape, value)] == [(), ()]:
                value = complex(*from_numbers(value, np.dtype("f8")))
            value = _unwrapped(value)
            if not isinstance(value, (*_REALS, complex) if is_complex else _REALS):
                raise Mismatch(f"got {shown(value)}, where it needs a number")
        try:
            if is_complex:
                pack(block, at, value.real, value.imag)
            elif held.kind == Kind.BFLOAT16:
                block[at : at + 2] = from_numbers(value, dtype_of(held)).tobytes()
            else:
                pack(block, at, value)
        except (OverflowError, struct.error):
            raise Mismatch(f"got {shown(value)}, which is too large for it") from None

    return put


def _opaque(held: Type) -> Putter:
    def put(value: Any, block: bytearray, at: int, uses: list[Any]) -> None:
        is_typed = isinstance(value, np.generic) and value.dtype.isnative
        if not (is_typed or isinstance(value, bytes)) or memoryview(value).nbytes != held.size:
            raise Mismatch(
                f"got {shown(value)}, where only its size is known. Pass a NumPy scalar of "
                f"{held.size} bytes, or for a binary declare signature="
            )
        block[at : at + held.size] = memoryview(value).tobytes()

    return put


def _c_array(held: Type, path: str, pointers: PointerPutters) -> Putter:
    element = held.element
    assert element is not None
    has_pointers = any(leaf.kind == Kind.POINTER for *_, leaf in innermost(held).leaves("", 0))

    def put(value: Any, block: bytearray, at: int, uses: list[Any]) -> None:
        is_listed = isinstance(value, list | tuple) and len(value) == held.count
        if innermost(held).kind == Kind.POINTER or (has_pointers and is_listed):
            if not is_listed:
                raise Mismatch(f"got {shown(value)}, where {path} needs a list of {held.count}")
            for index, item in enumerate(value):
                put_item = putter_for(element, f"{path}[{index}]", pointers)
                put_item(item, block, at + index * element.size, uses)
        elif len(data := array_bytes(value, held)) == held.size:
            block[at : at + held.size] = data
        else:
            raise Mismatch(f"got {len(data)} bytes of values, where {held.name} has {held.size}")

    return put


def array_bytes(value: Any, held: Type) -> bytes:
    """Values for the C array `held`, however many they are."""
    element = innermost(held)
    array = from_list(value, element) if isinstance(value, list | tuple) else as_array(value)
    array, wanted = array.astype(device_dtype(array.dtype, array.shape, element)), dtype_of(held)
    given, declared = (
        {row for axis in range(1, len(shape)) if (row := size * prod(shape[axis:])) > element.size}
        for shape, size in ((array.shape, array.itemsize), (wanted.shape, wanted.base.itemsize))
    )
    if not (given <= declared or declared <= given):  # as when axes are only joined
        raise Mismatch(f"got shape {array.shape}, whose rows are not those of {held.name}")
    return array.tobytes()


def _fields(held: Type, path: str, pointers: PointerPutters) -> Putter:
    names = [field.name for field in held.fields]
    putters = [(putter_for(f.type, f"{path}.{f.name}", pointers), f) for f in held.fields]

    def put(value: Any, block: bytearray, at: int, uses: list[Any]) -> None:
        if isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
            value = value.reshape(())[()]
        if isinstance(value, np.void) and (converted := laid_out(value.dtype, held)) is not None:
            block[at : at + held.size] = np.array(value).astype(converted).tobytes()
            return
        for (put_field, field), item in zip(putters, _in_order(value, held, names), strict=True):
            try:
                put_field(item, block, at + field.offset, uses)
            except Mismatch as mismatch:
                raise Mismatch(f"has a field {field.name} that {mismatch}") from None

    return put


def _in_order(value: Any, held: Type, names: list[str]) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    labels = getattr(value, "_fields", None) or getattr(
        getattr(value, "dtype", None), "names", None
    )
    if labels and is_misnamed(labels, names):
        raise Mismatch(f"got {', '.join(labels)}, where {held.name} has {', '.join(names)}")
    if labels and set(labels) == set(names):
        value = dict(zip(labels, value, strict=True))
    if isinstance(value, Mapping) and value.keys() == set(names):
        return [value[name] for name in names]
    if isinstance(value, complex | np.complexfloating) and len(names) == 2:
        return value.real, value.imag
    if isinstance(value, tuple | list | np.void) or (isinstance(value, np.ndarray) and value.ndim):
        items = list(value)  # type: ignore[arg-type]
        if len(items) == len(names):
            return items
        raise Mismatch(f"got {len(items)} values, where {held.name} has {', '.join(names)}")
    raise Mismatch(f"got {shown(value)}, where it needs a tuple or a dict of {', '.join(names)}")


def _is_on_a_card(value: Any) -> bool:
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] not in _CPU
    return hasattr(value, "__cuda_array_interface__")


def as_array(value: Any) -> Array:
    """Sharing the value's memory wherever it can."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise Mismatch("got a masked array, whose mask a kernel cannot see. Use .filled()")
    if _is_on_a_card(value):
        raise Mismatch("got a GPU tensor. Bring it to the host first, with .cpu() or .get()")
    if isinstance(value, (*_REALS, complex, str, np.generic)):
        raise Mismatch(f"got {shown(value)}, where it needs an array")
    try:
        array = np.asarray(memoryview(value) if isinstance(value, bytes) else value)
        if array.dtype.hasobject and hasattr(value, "__dlpack__") and value is not array:
            array = np.from_dlpack(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise Mismatch(f"got {shown(value)}, which gives no array: {error}") from None
    if array.dtype.hasobject:
        raise Mismatch(f"got {shown(value)}, where it needs an array")
    return array


def _no_pointers(held: Type, path: str) -> Putter:
    def put(value: Any, block: bytearray, at: int, uses: list[Any]) -> None:
        if value is not None:
            raise Mismatch(f"got {shown(value)}, where a pointer in stored data can only be None")

    return put


def stored_putter(held: Type) -> Putter:
    """For a value that is no parameter, and so cannot bring arrays along."""
    return putter_for(held, held.name, _no_pointers)


def from_list(values: Any, pointee: Type) -> Array:
    held = innermost(pointee)
    if not held.size or held.kind == Kind.OPAQUE:
        raise Mismatch("got a list, whose type it cannot tell. Pass a NumPy array")
    if held.kind != Kind.STRUCT:
        return from_numbers(values, dtype_of(held).base)
    block, put = bytearray(held.size * len(values)), stored_putter(held)
    for index, value in enumerate(values):
        put(value, block, index * held.size, [])
    return np.frombuffer(block, dtype_of(held))


def from_numbers(values: Any, dtype: DType) -> Array:
    try:
        with np.errstate(all="ignore"):
            given = np.asarray(values)
            if given.dtype.kind not in ("biufcO" if dtype.kind == "c" else "biufO"):
                raise TypeError(f"they are {given.dtype}")
            if given.dtype.hasobject and any(each is None for each in given.flat):
                raise TypeError("one is None")
            array = np.array(values, dtype)
            if dtype.kind in "biu":
                fits = given == array
            else:
                fits = np.isfinite(array) == np.isfinite(given.astype(complex))
    except (TypeError, ValueError, OverflowError) as error:
        raise Mismatch(f"got values that do not fit {dtype}: {error}") from None
    if not np.all(fits):
        raise Mismatch(f"got {given[~fits].flat[0]}, which does not fit {dtype}")
    return array
