"""Holds a kernel's declarations against what its compiled code does."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gpusched.errors import SplitError
from gpusched.protocol.kernels import (
    UNKNOWN_ORIGIN,
    VARIABLE_ORIGIN,
    Footprint,
    KernelInfo,
    Kind,
    Touch,
)
from gpusched.protocol.splits import MAX_ROW_ARRAYS
from gpusched_client.declarations import REDUCTIONS, ByRows, Reduced

_PLAIN = ("load", "store")


class Pointer(NamedTuple):
    name: str
    declared: ByRows | Reduced | None
    store_bytes: int  # its narrowest store
    numbers: frozenset[str]  # the types of its atomics


def checked_pointers(
    info: KernelInfo, found: Footprint, access: Mapping[str, Any]
) -> dict[int, Pointer]:
    """By their offsets in the parameter block."""
    refusal = f"{info.name} cannot be split"
    if found.obstacle:
        raise SplitError(f"{refusal}: {found.obstacle}.")
    pointers = {
        at: (name, held)
        for name, at, held in info.leaves()
        if held.kind == Kind.POINTER or (held.kind == Kind.OPAQUE and held.size == 8)
    }
    _check_names(info, [name for name, _ in pointers.values()], access)
    if any(t.kind not in _PLAIN and VARIABLE_ORIGIN in t.origins for t in found.touches):
        raise SplitError(
            f"{refusal}: its blocks share a __device__ variable through atomics. Make that a "
            "parameter, and declare it with gs.reduce."
        )
    untraced = [
        t for t in found.touches if UNKNOWN_ORIGIN in t.origins or not pointers.keys() & t.origins
    ]
    checked = {}
    for at, (name, held) in pointers.items():
        traced = [touch for touch in found.touches if at in touch.origins]
        possible = traced + ([] if held.element and held.element.const else untraced)
        atomics = {touch.kind for touch in possible if touch.kind not in _PLAIN}
        is_untraced = atomics and all(touch.kind in _PLAIN for touch in traced)
        if problem := _why_not(
            name, access.get(name), atomics, possible if is_untraced else traced
        ):
            if is_untraced:
                problem += (
                    ". Their pointer cannot be traced, so every written array counts, with every "
                    "access that cannot be traced. Pass the arrays as parameters of their own"
                )
            raise SplitError(f"{refusal}: {problem}.")
        widths = [touch.width for touch in possible if touch.kind != "load"]
        checked[at] = Pointer(
            name,
            access.get(name),
            min([8, *widths]),
            frozenset(touch.number for touch in possible if touch.number),
        )
    return checked


def _check_names(info: KernelInfo, names: list[str], access: Mapping[str, Any]) -> None:
    for name, declared in access.items():
        if name not in names:
            raise SplitError(f"split names {name}, which is no array of {info.signature}.")
        if not isinstance(declared, ByRows | Reduced):
            raise SplitError(
                f'split takes {name}=gs.rows() or {name}=gs.reduce("sum"), not {declared!r:.40}.'
            )
    if sum(isinstance(declared, ByRows) for declared in access.values()) > MAX_ROW_ARRAYS:
        raise SplitError(f"A split may declare {MAX_ROW_ARRAYS} arrays by rows.")


def _why_not(name: str, declared: Any, atomics: set[str], touches: list[Touch]) -> str | None:
    if isinstance(declared, ByRows) or not (atomics or declared):
        return None
    by_rows = f"If each block keeps to its own rows, declare {_as_keyword(name, 'gs.rows()')}"
    if len(atomics) > 1 or not atomics <= set(REDUCTIONS):
        kinds = " and ".join(sorted(atomics))
        return f"no gs.reduce matches its global atomics on {name} ({kinds}). {by_rows}"
    if not atomics:
        return f"it has no atomics on {name} to reduce. Leave {name} undeclared"
    (operation,) = atomics
    kinds_used = {touch.kind for touch in touches}
    if "store" in kinds_used or ("load" in kinds_used and operation == "sum"):
        deed = "writes" if "store" in kinds_used else "reads"
        return f"besides its atomics it {deed} {name}, of which a shard sees only a part. {by_rows}"
    if declared != Reduced(operation):
        reduced = _as_keyword(name, f'gs.reduce("{operation}")')
        return f"its blocks cooperate through global atomics on {name}. Declare split({reduced})"
    return None


def _as_keyword(name: str, value: str) -> str:
    return f"{name}={value}" if name.isidentifier() else f'**{{"{name}": {value}}}'
