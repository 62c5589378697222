"""What `launch.split` can be told about an array."""

import operator
from typing import Any, Literal

from msgspec import Struct

from gpusched.errors import SplitError

REDUCTIONS = ("sum", "min", "max")


class ByRows(Struct, frozen=True):
    halo: int
    per_thread: int
    per_block: int  # 0 where its threads say it
    first: int
    always_check: bool


class Reduced(Struct, frozen=True):
    operation: str


def rows(
    halo: int = 0,
    *,
    per_thread: int | None = None,
    per_block: int | None = None,
    first: int = 0,
    always_check: bool = False,
) -> ByRows:
    """Thread i along the grid's slowest axis touches only row i, and `halo` rows on each side.

    `per_thread` or `per_block` says how many neighbouring rows each owns, and `first` where those
    of thread 0 start. `always_check` checks every job, for indices that depend on the data.
    """
    if per_thread is not None and per_block is not None:
        raise SplitError("gs.rows takes per_thread or per_block, and not both.")
    return ByRows(
        _whole("halo", halo, 0),
        1 if per_thread is None else _whole("per_thread", per_thread, 1),
        0 if per_block is None else _whole("per_block", per_block, 1),
        _whole("first", first, 0),
        bool(always_check),
    )


def reduce(operation: Literal["sum", "min", "max"]) -> Reduced:
    """Blocks update this array only with atomics of this kind."""
    if not isinstance(operation, str) or operation not in REDUCTIONS:
        raise SplitError(f'gs.reduce takes "sum", "min" or "max", not {operation!r:.40}.')
    return Reduced(operation)


def _whole(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < least:
        raise SplitError(f"gs.rows: {name}={value!r:.40} must be a whole number from {least} up.")
    return operator.index(value)
