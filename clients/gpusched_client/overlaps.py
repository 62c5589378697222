"""Arrays of one job that share memory. The same array is one buffer; other overlaps are errors."""

from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.lib.array_utils import byte_bounds

from gpusched.errors import ArgumentError
from gpusched.protocol.jobs import WRITE
from gpusched_client.markers import Array
from gpusched_client.uses import RaggedUse, ResidentUse, Use

_MOST_WORK = 10_000  # for NumPy's exact test, which can otherwise take exponential time


def merge_aliases(uses: list[Any]) -> tuple[list[Any], list[tuple[Use, Use]]]:
    """The uses that need a buffer, and each other one with the use whose buffer it shares."""
    seen: list[Array] = []
    writes = has_views = False
    for use in uses:
        if type(use) is not Use:
            if type(use) is ResidentUse:
                continue
            return _merged(uses)
        if (array := use.array) is not None:
            for other in seen:
                if other is array:
                    return _merged(uses)
            seen.append(array)
            if use.access >= WRITE:
                writes = True
            if array.base is not None:
                has_views = True
    return _merged(uses) if writes and has_views and len(seen) > 1 else (uses, [])


def _merged(uses: list[Any]) -> tuple[list[Any], list[tuple[Use, Use]]]:
    kept: list[Any] = []
    aliases = []
    for use in uses:
        for index, earlier in enumerate(kept):
            if type(use) is type(earlier) is Use and _is_same_buffer(use, earlier):
                kept[index] = replace(earlier, access=earlier.access | use.access)
                aliases.append((use, earlier))
                break
        else:
            kept.append(use)
    _refuse_overlaps(kept)
    return kept, aliases


def _is_same_buffer(one: Use, other: Use) -> bool:
    a, b = one.array, other.array
    if a is None or b is None or one.size != other.size:
        return False
    if a is b:
        return True
    if not np.may_share_memory(a, b) or byte_bounds(a) != byte_bounds(b) or a.dtype != b.dtype:
        return False
    return (a.flags.c_contiguous and b.flags.c_contiguous) or (a.shape, a.strides) == (
        b.shape,
        b.strides,
    )


def _refuse_overlaps(uses: list[Any]) -> None:
    """One sweep by address, since a `T**` may bring many thousands of arrays."""
    spans = []
    for use in uses:
        pieces = use.pieces if isinstance(use, RaggedUse) else [use] if isinstance(use, Use) else []
        for piece in pieces:
            if piece.array is not None and piece.array.size:
                spans.append((*byte_bounds(piece.array), bool(use.access & WRITE), piece))
    spans.sort(key=lambda span: span[0])
    writers: list[tuple[int, Use]] = []
    readers: list[tuple[int, Use]] = []
    for start, end, writes, piece in spans:
        for earlier in (writers, readers) if writes else (writers,):
            earlier[:] = [(stop, other) for stop, other in earlier if stop > start]
            for _, other in earlier:
                if _overlap(piece.array, other.array):
                    raise ArgumentError(
                        f"The arrays for {other.key} and {piece.key} overlap in memory, and the "
                        "kernel may write one of them. Pass a copy, or the very same array."
                    )
        (writers if writes else readers).append((end, piece))


def _overlap(a: Array | None, b: Array | None) -> bool:
    try:
        return np.shares_memory(a, b, _MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
