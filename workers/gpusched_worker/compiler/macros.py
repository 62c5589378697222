"""What the macros of a source expand to, as far as their definitions tell."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from gpusched.protocol.kernels import Source
from gpusched_worker.compiler.tokens import TOKEN

_MAX_DEPTH = 8  # of macros that pass a pragma or a brace on
_PACKING = re.compile(r'"?\s*pack\b')
_DEFINE = re.compile(r"#\s*define\s+(\w+)(?:\([^)]*\))?(.*)", re.DOTALL)
_PASTED_OR_TOKEN = re.compile(rf"\#\#|\#|{TOKEN.pattern}", TOKEN.flags)


class Macros:
    def __init__(self, source: Source) -> None:
        self.words = defaultdict[str, set[str]](set)
        self._outer = defaultdict[str, set[str]](set)  # those of them outside any brackets
        self.whole = {"_Pragma"}  # those that need no semicolon after them
        self._structural = {"_Pragma"}  # and those that are only pragmas, or have an odd brace
        directives = [
            *(re.sub(r"-D(\w+)=", r"#define \1 ", option) for option in source.options),
            *(
                t[0]
                for text in source.files.values()
                for t in TOKEN.finditer(text)
                if t["directive"]
            ),
        ]
        bodies: list[tuple[str, set[str], Counter[str]]] = []
        users = defaultdict[str, list[str]](list)  # by the macro that they end in
        for name, text in (d.groups() for d in map(_DEFINE.match, directives) if d):
            tokens = _PASTED_OR_TOKEN.finditer(text.replace("\\\n", ""))
            body = [token[0] for token in tokens if not token["comment"]]
            self.words[name].update(word for word in body if len(word) > 1 or word.isidentifier())
            self._outer[name].update(_outside(body, "({<", ")}>"))
            if outer := list(_outside(body, "(", ")")):
                users[outer[-1]].append(name)
                bodies.append((name, set(outer), Counter(body)))
        opens = Counter({"{": 1, "}": -1})  # how many braces each leaves open, by any definition
        for _ in range(_MAX_DEPTH):
            sums = ((name, sum(opens[w] * n for w, n in body.items())) for name, _, body in bodies)
            opens = Counter({"{": 1, "}": -1} | {name: total for name, total in sums if total})
            self._structural |= {name for name, outer, _ in bodies if outer <= self._structural}
        self._structural |= opens.keys() - {"{", "}"}
        fresh = [";", "{", "}", *self.whole]
        while fresh:
            found = users.pop(fresh.pop(), [])
            self.whole.update(found)
            fresh += found

    def is_structural(self, word: str) -> bool:
        """It shapes the declarations around it, as a brace or a packing pragma does."""
        words = self.expanded([word])
        is_packing = "_Pragma" in words and any(map(_PACKING.match, words))
        return is_packing or word in self._structural

    def outer_words(self, word: str) -> set[str]:
        """Of its expansion, without the bodies of functions and the parameters of templates."""
        return _closure([word], self._outer, set())

    def expanded(self, words: Iterable[str], known: set[str] | None = None) -> set[str]:
        """The words, and those of the macros among them, that are not `known` already."""
        return _closure(words, self.words, known or set())


def _closure(words: Iterable[str], meanings: dict[str, set[str]], known: set[str]) -> set[str]:
    found, fresh = set[str](), set(words)
    while fresh := fresh - found - known:
        found |= fresh
        fresh = set().union(*(meanings[word] for word in fresh & meanings.keys()))
    return found


def _outside(body: list[str], openers: str, closers: str) -> Iterator[str]:
    """Within other brackets, < and > are taken for comparisons."""
    opened: list[str] = []
    for word in body:
        if word in [*openers] and (word != "<" or "<" in opened[-1:] or not opened):
            opened.append(word)
        elif not opened:
            yield word
        elif word == closers[openers.index(opened[-1])]:
            opened.pop()
