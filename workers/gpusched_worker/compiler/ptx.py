"""What a kernel does, read from the PTX of all that it can call."""

import re
from typing import Any

_FUNCTION = re.compile(
    r"^[. \w]*\.(entry|func)\s+(?:\.attribute\(.*?\)\)\s*)?(?:\([^)]*\)\s*)?([\w$]+)[^;{]*\{.*?^\}",
    re.MULTILINE | re.DOTALL,
)
_INITIALISED = re.compile(r"^[. \w]*\.(?:global|const) [^=;]*?([\w$]+)(?:\[\d*\])* = (.*);", re.M)
_BLOCK_BARRIER = re.compile(r"\b(bar|barrier)(\.cta)?\.(sync|red|arrive)")
_WARP_EXCHANGE = re.compile(r"\b(bar\.warp|shfl|vote|match|redux)\.")


class Ptx:
    def __init__(self, text: str) -> None:
        # Inline PTX may close a brace at the start of a line, as only a function otherwise does.
        text = re.sub(r"// begin inline asm.*?// end inline asm", _indented, text, flags=re.DOTALL)
        functions = list(_FUNCTION.finditer(text))
        self.entries = [match[2] for match in functions if match[1] == "entry"]
        self.managed = set(re.findall(r"\.attribute\(\.managed\)[^;=]*?([\w$]+)\s*[\[;=]", text))
        self._bodies = dict(_INITIALISED.findall(text)) | {m[2]: m[0] for m in functions}

    def reach(self, symbol: str) -> "KernelCode":
        words, fresh, bodies = set[str](), {symbol}, []
        while fresh:
            words |= fresh
            found = [self._bodies[word] for word in fresh if word in self._bodies]
            bodies += found
            fresh = set(re.findall(r"[\w$]+", "\n".join(found))) - words
        return KernelCode("\n".join(bodies), words)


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
            "allocates": "malloc" in self.words,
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
