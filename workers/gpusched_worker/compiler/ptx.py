"""What a kernel does, read from the PTX of all that it can call."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_FUNCTION = re.compile(
    r"^[. \w]*\.(entry|func)\s+(?:\.attribute\(.*?\)\)\s*)?(?:\([^)]*\)\s*)?([\w$]+)[^;{]*\{.*?^\}",
    re.MULTILINE | re.DOTALL,
)
_INITIALISED = re.compile(r"^[. \w]*\.(?:global|const) [^=;]*?([\w$]+)(?:\[\d*\])* = (.*);", re.M)
_BLOCK_BARRIER = re.compile(r"\b(bar|barrier)(\.cta)?\.(sync|red|arrive)")
_WARP_EXCHANGE = re.compile(r"\b(bar\.warp|shfl|vote|match|redux)\.")
_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_INSTRUCTION = re.compile(
    r"(?:^|(?<=[;{}:]))[ \t]*(?:@(!?[%\w]+)\s+)?([a-z][\w.]*(?:::[\w.]+)*)\s+([^;]*);", re.M
)
ADDRESS = re.compile(r"\[\s*([%\w$]+)\s*(?:\+\s*(-?\w+)\s*)?\]")
_SPACE = re.compile(r"\.(global|shared|local|const|param)\b")
_WRITES = re.compile(r"(st|atom|red|cp|wmma\.store|multimem\.(st|red))\.")


class Access(NamedTuple):
    address: re.Match[str]  # in the operands: a register or a variable, and an offset
    width: int
    writes: bool


class Instruction(NamedTuple):
    guard: str | None
    opcode: str
    operands: str

    def __str__(self) -> str:
        return f"{f'@{self.guard} ' if self.guard else ''}{self.opcode} {self.operands};"

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    def global_access(self) -> Access | None:
        """Also where a generic address may lead to global memory."""
        spaces = _SPACE.findall(self.opcode) or ["global"]
        for index, address in enumerate(ADDRESS.finditer(self.operands)):
            if spaces[index : index + 1] == ["global"] and "prefetch" not in self.opcode:
                return Access(
                    address, self._width(), bool(_WRITES.match(self.opcode)) and not index
                )
        return None

    def _width(self) -> int:
        if self.name == "cp":
            size = re.search(r"\],\s*(\d+)", self.operands)
            return int(size[1]) if size else 1
        bits = re.search(r"\.(?:[bsuf]|bf)(\d+)(?:x(\d))?$", self.opcode)
        lanes = re.search(r"\.v(\d)\b", self.opcode)
        width = int(bits[1]) // 8 * int(bits[2] or 1) if bits else 1
        return max(width, 1) * (int(lanes[1]) if lanes else 1)


def instructions(function: str) -> Iterator[Instruction]:
    return (Instruction(*match.groups()) for match in _INSTRUCTION.finditer(function))


class Ptx:
    def __init__(self, text: str) -> None:
        # Inline PTX may close a brace at the start of a line, as only a function otherwise does.
        text = re.sub(r"// begin inline asm.*?// end inline asm", _indented, text, flags=re.DOTALL)
        self.text = text = _COMMENT.sub(r"\1", text)
        functions = list(_FUNCTION.finditer(text))
        self.functions = {match[2]: match[0] for match in functions}
        self.entries = [match[2] for match in functions if match[1] == "entry"]
        self.managed = set(re.findall(r"\.attribute\(\.managed\)[^;=]*?([\w$]+)\s*[\[;=]", text))
        self._bodies = dict(_INITIALISED.findall(text)) | self.functions

    def reach(self, symbol: str) -> "KernelCode":
        words, fresh, bodies = set[str](), {symbol}, []
        while fresh:
            words |= fresh
            found = [self._bodies[word] for word in fresh if word in self._bodies]
            bodies += found
            fresh = set(re.findall(r"[\w$]+", "\n".join(found))) - words
        return KernelCode("\n".join(bodies), words)

    def spaces(self) -> dict[str, str]:
        """The state space of each variable."""
        declared = r"^[. \w\t]*?\.(global|const|shared|local)\s[^=;\[]*?([\w$]+)\s*[\[;=]"
        return {name: space for space, name in re.findall(declared, self.text, re.MULTILINE)}

    def rewritten(self, rewrite: Callable[[Instruction], str]) -> str:
        def in_function(function: re.Match[str]) -> str:
            return _INSTRUCTION.sub(lambda m: rewrite(Instruction(*m.groups())), function[0])

        return _FUNCTION.sub(in_function, self.text)


def _indented(match: re.Match[str]) -> str:
    return match[0].replace("\n", "\n\t")


class KernelCode:
    def __init__(self, text: str, words: set[str]) -> None:
        self.text, self.words = text, words

    def traits(self) -> dict[str, Any]:
        """The fields of KernelInfo that the code decides."""
        return {
            "thread_axes": "".join(axis for axis in "xyz" if f"%tid.{axis}" in self.text),
            "block_axes": "".join(axis for axis in "xyz" if f"%ctaid.{axis}" in self.text),
            "block_sensitive": ".shared" in self.text or bool(_BLOCK_BARRIER.search(self.text)),
            "prints": "vprintf" in self.words,
            "cooperative": self.has_grid_barrier,
        }

    @property
    def has_grid_barrier(self) -> bool:
        """The driver passes the barrier's workspace in these registers."""
        return "%envreg" in self.text

    @property
    def launches_kernels(self) -> bool:
        return any("LaunchDevice" in word for word in self.words)

    @property
    def assumes_lockstep(self) -> bool:
        """Lanes talk through volatile shared memory, with nothing that makes them wait."""
        exchanges = re.search(
            r"st\.volatile\.shared(?:(?!bar).)*?ld\.volatile\.shared", self.text, re.S
        )
        return bool(exchanges) and not _WARP_EXCHANGE.search(self.text)
