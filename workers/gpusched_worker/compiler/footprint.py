"""Whether a kernel's blocks cooperate, and through which of its pointers.

Each address is traced back through the PTX to the parameters that it may come from.
"""

import re
from collections import Counter, defaultdict

from gpusched.protocol.kernels import (
    UNKNOWN_ORIGIN,
    VARIABLE_ORIGIN,
    Footprint,
    KernelInfo,
    Kind,
    Touch,
)
from gpusched_worker.compiler.ptx import ADDRESS, Instruction, KernelCode, Ptx, instructions

_BLOCK_ORIGIN = -3  # shared or local memory
_NAME = re.compile(r"[%a-zA-Z_$][\w$]*")
_OPERANDS = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_ALL = slice(1, None)
_CARRIERS = {  # of a pointer, and which operands may be one
    **dict.fromkeys(("mov", "cvta", "add", "selp", "and", "or", "xor", "min", "max"), _ALL),
    "sub": slice(1, 2),
    "mad": slice(3, 4),
}
_FENCE = re.compile(r"\b(membar\.(gl|sys)|fence(\.\w+)?\.(gpu|sys))")
_POLL = re.compile(r"\bld\.(volatile|relaxed)(?![\w.]*\.shared)")
Node = tuple[str, str]  # a function, and a register or a parameter of it
Passed = dict[tuple[str, int], set[Node | int]]  # by the argument, and the offset in it


class _Flow:
    def __init__(self, ptx: Ptx, entry: str, offsets: list[int]) -> None:
        self._sums: list[tuple[Node, list[Node | int]]] = []
        self._sources: dict[Node, set[Node | int]] = defaultdict(set)
        self._ptx, self._entry, self._spaces = ptx, entry, ptx.spaces()
        self._offsets = dict(zip(self._parameters(entry), offsets, strict=True))

    def _parameters(self, function: str) -> list[str]:
        head = self._ptx.functions[function].partition(function)[2].partition(")")[0]
        return re.findall(r"([\w$]+)(?:\[\d*\])?\s*(?:,|\Z)", head)

    def read(self, function: str) -> None:
        passed: Passed = defaultdict(set)
        callee = ""
        aliases: dict[str, str] = {}  # registers that hold a parameter's address
        for instruction in instructions(self._ptx.functions[function]):
            name, operands = instruction.name, _OPERANDS.findall(instruction.operands)
            if not operands:
                continue
            targets = [(function, register) for register in _NAME.findall(operands[0])]
            address = ADDRESS.search(instruction.operands)
            if name == "call":
                callee = self._pass(instruction, passed)
            elif address and instruction.opcode.startswith("st.param"):
                for index, node in enumerate(self._nodes(function, operands[1:])):
                    offset = int(address[2] or "0", 0) + 8 * index
                    passed[address[1], offset].add(node)
                    if "retval" in address[1]:
                        self._sources[function, f"result+{offset}"].add(node)
            elif address and instruction.opcode.startswith("ld.param"):
                parameter = aliases.get(address[1], address[1])
                for index, target in enumerate(targets):
                    offset = int(address[2] or "0", 0) + 8 * index
                    self._sources[target].add(self._loaded(function, parameter, offset, callee))
            elif not instruction.opcode.endswith("64") or operands[0].startswith("["):
                continue
            elif name in _CARRIERS and targets:
                if name == "mov" and operands[-1] in self._offsets:
                    aliases[targets[0][1]] = operands[-1]
                nodes = self._nodes(function, operands[_CARRIERS[name]])
                self._sources[targets[0]].update(nodes)
                if name == "add" and len(nodes) == 2:
                    self._sums.append((targets[0], nodes))
            elif address:
                for target in targets:
                    self._sources[target].add(UNKNOWN_ORIGIN)

    def drop_offsets(self, pointers: set[int]) -> None:
        """What is added to a known pointer is an offset, even if it was loaded from memory."""
        for target, nodes in self._sums:
            lacking = [node for node in nodes if pointers.isdisjoint(self._origins(node))]
            if len(lacking) == 1:
                self._sources[target].discard(lacking[0])

    def _loaded(self, function: str, parameter: str, offset: int, callee: str) -> Node | int:
        if function == self._entry and parameter in self._offsets:
            return self._offsets[parameter] + offset
        if parameter in self._parameters(function):
            return function, f"{parameter}+{offset}"
        return (callee, f"result+{offset}") if callee and "retval" in parameter else UNKNOWN_ORIGIN

    def _pass(self, call: Instruction, passed: Passed) -> str:
        """Gives the function that is called, if it is known."""
        parts = re.search(r"([\w$]+)\s*,\s*\(([^)]*)\)\s*$", call.operands)
        callee = parts[1] if parts and parts[1] in self._ptx.functions else ""
        if parts and callee:
            parameters = dict(zip(_NAME.findall(parts[2]), self._parameters(callee), strict=False))
            for (argument, offset), nodes in passed.items():
                self._sources[callee, f"{parameters.get(argument)}+{offset}"] |= nodes
        passed.clear()
        return callee

    def _nodes(self, function: str, operands: list[str]) -> list[Node | int]:
        return [self._node(function, name) for name in _NAME.findall(" ".join(operands))]

    def _node(self, function: str, name: str) -> Node | int:
        if space := self._spaces.get(name):
            return _BLOCK_ORIGIN if space in ("shared", "local") else VARIABLE_ORIGIN
        return function, name

    def origins(self, function: str, name: str) -> set[int]:
        return self._origins(self._node(function, name))

    def _origins(self, start: Node | int) -> set[int]:
        seen, fresh = set[Node | int](), {start}
        while fresh:
            seen |= fresh
            nodes = (node for node in fresh if not isinstance(node, int))
            fresh = set().union(*(self._sources.get(node, ()) for node in nodes)) - seen
        return {origin for origin in seen if isinstance(origin, int)} or {UNKNOWN_ORIGIN}


def footprint(ptx: Ptx, entry: str, info: KernelInfo) -> Footprint:
    code = ptx.reach(entry)
    if obstacle := _obstacle(code):
        return Footprint(obstacle)
    flow, touches = (
        _Flow(ptx, entry, [field.offset for field in info.parameters]),
        dict[Touch, None](),
    )
    functions = sorted(code.words & ptx.functions.keys())
    for function in functions:
        flow.read(function)
    flow.drop_offsets({at for _, at, held in info.leaves() if held.kind == Kind.POINTER})
    for function in functions:
        mentions = Counter(_NAME.findall(ptx.functions[function]))
        for instruction in instructions(ptx.functions[function]):
            if not (access := instruction.global_access()):
                continue
            if not (origins := flow.origins(function, access.address[1]) - {_BLOCK_ORIGIN}):
                continue
            results = _NAME.findall(instruction.operands[: access.address.start()])
            if instruction.name == "atom" and any(mentions[r] > 1 for r in results if r != "_"):
                return Footprint(
                    "it uses the value that a global atomic returns, which depends on all the "
                    "other blocks. No declaration can help"
                )
            kind, number = "store" if access.writes else "load", ""
            if instruction.name in ("atom", "red"):
                kind = _operation(instruction)
                number = instruction.opcode.rpartition(".")[2].partition("x")[0]
            touches[Touch(kind, access.width, tuple(sorted(origins)), number)] = None
    return Footprint("", tuple(touches))


def _operation(atomic: Instruction) -> str:
    found = re.search(r"\.(add|min|max|inc|dec|and|or|xor|exch|cas)\b", atomic.opcode)
    operation = found[1] if found else "atomic"
    never_wraps = operation in ("inc", "dec") and atomic.operands.rstrip().endswith(" -1")
    return "sum" if operation == "add" or never_wraps else operation


def _obstacle(code: KernelCode) -> str:
    text = code.text
    if code.has_grid_barrier:
        return "it has a grid-wide barrier. End the kernel there, and split each half"
    if code.launches_kernels:
        return "it launches other kernels"
    if re.search(r"%n?cluster|\.explicitcluster|\.reqnctapercluster", text):
        return "its blocks work in clusters"
    if re.search(r"\bld\.acquire\.(gpu|sys)", text) or (_FENCE.search(text) and _POLL.search(text)):
        return "its blocks wait for each other through global memory"
    return ""
