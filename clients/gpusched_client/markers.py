"""Arguments that say how an array is used."""

import operator
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike, DTypeLike, NDArray

from gpusched.errors import ArgumentError

Array = NDArray[Any]
Shape = int | tuple[int, ...] | list[int]
_SEQUENCES = (tuple, list)
_FILTERS, _ADDRESS_MODES = ("point", "linear"), ("clamp", "border", "wrap", "mirror")


class Resident:
    """What the packing of arguments needs to know of a `DeviceArray`."""

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype[Any]:
        raise NotImplementedError


class Const(Struct, frozen=True):
    array: Any


class Out(Struct, frozen=True):
    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None
    into: Any = None


class TextureArgument(Struct, frozen=True):
    array: Any
    channels: Any
    filter: Any
    address: Any
    normalized: bool
    as_float: bool


def checked_shape(shape: Shape) -> tuple[int, ...]:
    if type(shape) is int and shape >= 0:
        return (shape,)
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, _SEQUENCES) else [shape]))
    except TypeError:
        extents = (-1,)
    if extents and min(extents) < 0:
        raise ArgumentError(f"A shape is whole numbers from 0 up, not {shape!r:.80}.")
    return extents


def checked_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        known = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError) as error:
        raise ArgumentError(f"{dtype!r:.80} is no dtype: {error}.") from None
    if known.hasobject or not known.itemsize:
        raise ArgumentError(f"A kernel cannot use an array of {known}.")
    return known


def const(array: ArrayLike | Resident) -> Const:
    """An input only, for a kernel that leaves out `const`. It is not downloaded."""
    if isinstance(array, Out):
        raise ArgumentError("An argument is either gs.const or gs.out.")
    return Const(array)


def out(
    shape: Shape | None = None,
    dtype: DTypeLike | None = None,
    *,
    into: Array | Resident | None = None,
) -> Out:
    """An output that is not uploaded. It starts as zeros, and takes the parameter's type.

    With `into`, it lands in that array, whose old contents the kernel does not see.
    """
    if into is None and shape is not None:
        return Out(checked_shape(shape), None if dtype is None else checked_dtype(dtype))
    if shape is not None or dtype is not None or not isinstance(into, np.ndarray | Resident):
        raise ArgumentError("gs.out takes either a shape, or into= a NumPy or resident array.")
    if isinstance(into, np.ndarray) and not into.flags.writeable:
        raise ArgumentError("gs.out(into=) was given a read-only array.")
    return Out(into.shape, into.dtype, into)


def texture(
    array: ArrayLike,
    *,
    channels: Literal[1, 2, 4] = 1,
    filter: Literal["point", "linear"] = "point",
    address: Literal["clamp", "border", "wrap", "mirror"] = "clamp",
    normalized: bool = False,
    as_float: bool = False,
) -> TextureArgument:
    """An array for a `cudaTextureObject_t` parameter. With 2 or 4 channels, they are its last axis.

    `normalized` coordinates run from 0 to 1. `as_float` reads 8- and 16-bit integers as fractions.
    """
    if channels not in (1, 2, 4) or filter not in _FILTERS or address not in _ADDRESS_MODES:
        raise ArgumentError(
            f"A texture has 1, 2 or 4 channels, a filter of {_FILTERS} and an address mode of "
            f"{_ADDRESS_MODES}, not {channels!r}, {filter!r} and {address!r}."
        )
    if address in ("wrap", "mirror") and not normalized:
        raise ArgumentError(f"CUDA ignores address={address!r} unless normalized=True.")
    return TextureArgument(array, int(channels), filter, address, bool(normalized), bool(as_float))
