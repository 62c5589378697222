"""Describes a job's arrays to the scheduler, so that it can split the job."""

import hashlib
from collections.abc import Mapping
from math import gcd
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gpusched.errors import SplitError
from gpusched.protocol import jobs
from gpusched.protocol.codec import encode
from gpusched.protocol.jobs import WRITE
from gpusched.protocol.kernels import Kind, Source
from gpusched.protocol.splits import Helper, Part, Rows, Split
from gpusched_client.declarations import ByRows, Reduced
from gpusched_client.dtypes import innermost
from gpusched_client.overlaps import merge_aliases
from gpusched_client.splittable import Pointer, checked_pointers
from gpusched_client.uses import RaggedUse, ResidentUse, Use

if TYPE_CHECKING:
    from gpusched_client.kernel import Kernel

_JOINING = Path(__file__).with_name("joining.cu")
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_NUMBERS = {
    "f32": ("float", 4),
    "f64": ("double", 8),
    "f16": ("__half", 2),
    "bf16": ("__nv_bfloat16", 2),
} | {
    f"{letter}{8 * width}": (f"{sign} {_INTEGERS[width]}", width)
    for letter, sign in (("u", "unsigned"), ("s", "signed"))
    for width in (4, 8)
}
_HEADERS = {"__half": "cuda_fp16.h", "__nv_bfloat16": "cuda_bf16.h"}
_NO_INDEX = (Kind.FLOAT, Kind.BFLOAT16, Kind.COMPLEX)
_MAX_BYTES = 1 << 48


class Splitter:
    def __init__(self, kernel: "Kernel", access: Mapping[str, Any]) -> None:
        self._client, self._info, self.access = kernel.client, kernel.info, access
        self._shard = self._checked = kernel.in_form("shard")
        assert self._shard.info.footprint
        self._pointers = checked_pointers(kernel.info, self._shard.info.footprint, access)
        self._rows = [declared for declared in access.values() if isinstance(declared, ByRows)]
        if self._rows:
            self._checked = kernel.in_form("checked")
        mask = bytearray(b"\xff" * kernel.info.parameter_bytes)
        for _, at, held in kernel.info.leaves():
            if held.kind in _NO_INDEX:
                mask[at : at + held.size] = bytes(held.size)
        self._integers = int.from_bytes(mask, "little")
        self._real_variables = {
            variable.name
            for variable in kernel.info.variables
            if all(leaf.kind in _NO_INDEX for *_, leaf in innermost(variable.type).leaves("", 0))
        }

    def describe(
        self, launch: jobs.Launch, shards: int, parameters: bytes, uses: list[Any]
    ) -> Split:
        buffers = self._buffers(uses)
        axis = self._axis(launch, buffers)
        parts = tuple(self._part(buffer, launch, axis) for buffer in buffers)
        depends_on = (
            (
                launch.grid,
                launch.block,
                launch.shared,
                parts,
                [_array(b[0]).shape for b in buffers],
            ),
            [constant for constant in launch.constants if constant[0] not in self._real_variables],
            hex(int.from_bytes(parameters, "little") & self._integers),
        )
        key = hashlib.blake2b(encode(depends_on), digest_size=16).digest()
        always = any(declared.always_check for declared in self._rows)
        return Split(axis, self._shard.number, self._checked.number, key, parts, shards, always)

    def _buffers(self, uses: list[Any]) -> list[list[Use | ResidentUse]]:
        """The uses of each array."""
        kept, aliases = merge_aliases(uses)
        buffers: dict[object, list[Use | ResidentUse]] = {}
        for use in kept:
            if isinstance(use, Use | ResidentUse):
                use_of = use.key if isinstance(use, Use) else use.array
                buffers.setdefault(use_of, []).append(use)
            elif isinstance(use, RaggedUse) and (
                use.access & WRITE or self._pointers[use.at].declared
            ):
                raise self._error(
                    f"a list of arrays, as {use.key} is, can only be an undeclared input"
                )
        for alias, first in aliases:
            buffers[first.key].append(alias)
        return list(buffers.values())

    def _axis(self, launch: jobs.Launch, buffers: list[list[Use | ResidentUse]]) -> Any:
        read = [axis for axis in range(3) if "xyz"[axis] in self._info.block_axes] or [0]
        declared = ((_array(buffer[0]), self._pointer(buffer).declared) for buffer in buffers)
        by_rows = [(array, rows) for array, rows in declared if isinstance(rows, ByRows)]
        if not by_rows:
            return max(reversed(read), key=launch.grid.__getitem__)
        if all(array.shape[:1] in ((1,), (rows.per_thread,)) for array, rows in by_rows):
            return read[-1]  # an image that is one row high
        spanned = [axis for axis in read if launch.grid[axis] * launch.block[axis] > 1]
        return (spanned or read)[-1]

    def _pointer(self, buffer: list[Use | ResidentUse]) -> Pointer:
        """One array that is passed twice has to keep to both declarations."""
        first, *others = (self._pointers[use.at] for use in buffer)
        for other in others:
            one, two = first.declared, other.declared
            if isinstance(one, ByRows) and isinstance(two, ByRows):
                halo = max(one.halo, two.halo)
                one, two = replace(one, halo=halo), replace(two, halo=halo)
            numbers = first.numbers | other.numbers
            if one != two and numbers:
                raise self._error(
                    f"{first.name} and {other.name} are one array, declared in two ways"
                )
            width = min(first.store_bytes, other.store_bytes)
            first = Pointer(first.name, one if one == two else None, width, numbers)
        return first

    def _part(self, buffer: list[Use | ResidentUse], launch: jobs.Launch, axis: int) -> Part:
        array, pointer = _array(buffer[0]), self._pointer(buffer)
        size = array.size if isinstance(array, Use) else array.nbytes
        part, declared = Part(pointer.name, tuple(use.at for use in buffer), size), pointer.declared
        if isinstance(declared, ByRows):
            row = max(size // max(array.shape[0], 1) if array.shape else size, 1)
            owned = declared.per_block or declared.per_thread * launch.block[axis]
            # Beyond the array's size they change nothing, and could overflow on the device.
            spans = (owned, declared.first, declared.halo)
            stride, first, halo = (min(rows * row, size + row, _MAX_BYTES) for rows in spans)
            part = replace(part, rows=Rows(stride, first, halo, row))
        if not any(use.access & WRITE for use in buffer):
            return part
        if isinstance(declared, Reduced):
            helper = self._reducer(pointer, size, declared.operation)
            part = replace(part, reduce=helper, is_sum=declared.operation == "sum")
        elif part.rows and (pointer.numbers or not part.rows.halo):
            return part
        width: Any = gcd(size, pointer.store_bytes)
        return replace(part, merge=self._helper(f"merge<unsigned {_INTEGERS[width]}>", width))

    def _reducer(self, pointer: Pointer, size: int, operation: str) -> Helper:
        """It takes the array as the atomics do, whatever its dtype."""
        numbers = {n.replace("s", "u") if operation == "sum" else n for n in pointer.numbers}
        spelt, width = _NUMBERS.get(min(numbers), ("", 1))
        if len(numbers) > 1 or not spelt or size % width:
            raise self._error(
                f"gs.reduce needs atomics of one type that fills the array, and {pointer.name} has "
                f"{size:,} bytes with atomics on {' and '.join(sorted(numbers))}"
            )
        return self._helper(f"reduce<{spelt}, {operation.upper()}>", width, spelt)

    def _helper(self, name: str, width: Any, element: str = "") -> Helper:
        helpers = self._client.helpers
        if name not in helpers:
            header = f"#include <{_HEADERS[element]}>\n" if element in _HEADERS else ""
            files = {_JOINING.name: header + _JOINING.read_text()}
            helpers[name] = self._client.compile(Source(_JOINING.name, files, name)).kernel
        return Helper(helpers[name], width)

    def _error(self, problem: str) -> SplitError:
        return SplitError(f"{self._info.name} cannot be split: {problem}.")


def _array(use: Use | ResidentUse) -> Any:
    """What has its shape and its dtype."""
    return use if isinstance(use, Use) else use.array
