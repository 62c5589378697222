"""Values for a kernel's `__constant__` and `__device__` variables."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpusched.errors import ArgumentError
from gpusched.protocol.kernels import KernelInfo, Kind, Type
from gpusched_client.dtypes import Mismatch, native
from gpusched_client.values import array_bytes, stored_putter

MAX_BYTES = 16 << 20  # they travel with each message


def pack_constants(info: KernelInfo, given: Mapping[str, Any]) -> dict[str, bytes]:
    if not isinstance(given, Mapping):
        raise ArgumentError("constants= is a dict of values by the variable's name.")
    variables = {variable.name: variable for variable in info.variables}
    packed: dict[str, bytes] = {}
    for name, value in given.items():
        if name not in variables:
            known = ", ".join(variables) or "none"
            raise ArgumentError(f"{info.name} has no variable {name!r} to set. It has: {known}.")
        held = variables[name].type
        if held.size + sum(map(len, packed.values())) > MAX_BYTES:
            raise ArgumentError(f"constants= takes {MAX_BYTES >> 20} MiB. Make {name} a parameter.")
        try:
            packed[name] = _pack(held, value)
        except Mismatch as mismatch:
            raise ArgumentError(f"The variable {name} ({held.name}) {mismatch}.") from None
    return packed


def _pack(held: Type, value: Any) -> bytes:
    if held.kind == Kind.ARRAY:
        data = array_bytes(value, held)
    elif held.kind == Kind.OPAQUE and isinstance(value, np.ndarray) and not value.dtype.hasobject:
        data = value.astype(native(value.dtype)).tobytes()
    else:
        stored_putter(held)(value, block := bytearray(held.size), 0, [])
        data = bytes(block)
    if len(data) > held.size:
        raise Mismatch(f"got {len(data):,} bytes, and holds {held.size:,}")
    return data.ljust(held.size, b"\0")
