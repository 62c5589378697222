"""Matches a call's arguments to a kernel's parameters, and packs them."""

from collections.abc import Mapping
from typing import Any

from gpusched.errors import ArgumentError
from gpusched.protocol.kernels import KernelInfo
from gpusched_client.dtypes import Mismatch
from gpusched_client.uses import parameter_putter
from gpusched_client.values import Putter

Packed = tuple[bytearray, list[Any]]  # the parameter block, and the uses of arrays
Parameter = tuple[str, Putter, int]


class Binder:
    def __init__(self, info: KernelInfo) -> None:
        self.info, self._size = info, info.parameter_bytes
        self.names = info.names
        self._parameters = [
            (name, parameter_putter(field.type, name), field.offset)
            for name, field in zip(self.names, info.parameters, strict=True)
        ]

    def pack(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Packed:
        if keywords or len(arguments) != len(self.names):
            if len(arguments) > len(self.names):
                raise self.error(f"takes {len(self.names)} arguments, and got {len(arguments)}")
            self.check_names(keywords, self.names[len(arguments) :], complete=True)
            arguments += tuple(keywords[name] for name in self.names[len(arguments) :])
        block = bytearray(self._size)
        uses: list[Any] = []
        for (name, put, at), value in zip(self._parameters, arguments):  # noqa: B905
            try:
                put(value, block, at, uses)
            except Mismatch as mismatch:
                raise self.mismatch(name, mismatch) from None
        return block, uses

    def split(self, fixed: dict[str, Any]) -> tuple[Packed, list[Parameter]]:
        """Pack these arguments now, and say which parameters are left."""
        self.check_names(fixed, self.names, complete=False)
        given = [parameter for parameter in self._parameters if parameter[0] in fixed]
        packed = self.complete((bytearray(self._size), []), given, fixed)
        return packed, [parameter for parameter in self._parameters if parameter[0] not in fixed]

    def complete(self, start: Packed, left: list[Parameter], item: Mapping[str, Any]) -> Packed:
        block, uses = start[0].copy(), start[1].copy()
        if type(item) is not dict and not isinstance(item, Mapping):
            raise self.error(f"maps over dicts of arguments by name, not a {type(item).__name__}")
        if len(item) != len(left):
            self.check_names(item, [name for name, _, _ in left], complete=True)
        for name, put, at in left:
            if name not in item:
                self.check_names(item, [name for name, _, _ in left], complete=True)
            try:
                put(item[name], block, at, uses)
            except Mismatch as mismatch:
                raise self.mismatch(name, mismatch) from None
        return block, uses

    def check_names(self, given: Mapping[str, Any], open_names: list[str], complete: bool) -> None:
        for name in given:
            if name not in open_names:
                raise self.error(
                    f"got {name} twice" if name in self.names else f"has no parameter {name!r}"
                )
        if complete and (missing := [name for name in open_names if name not in given]):
            raise self.error(
                f"takes {len(self.names)} arguments, and got none for {', '.join(missing)}"
            )

    def mismatch(self, name: str, mismatch: Mismatch) -> ArgumentError:
        declared = self.info.parameters[self.names.index(name)].type.name
        return ArgumentError(
            f"Parameter {name} ({declared}) {mismatch}.\n    {self.info.signature}"
        )

    def error(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{self.info.name} {problem}.\n    {self.info.signature}")
