"""What the macros of a source expand to, as far as their definitions tell."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from gpusched.protocol.kernels import Source
from gpusched_worker.compiler.tokens import TOKEN

_MAX_DEPTH = 8  # of macros that only pass a pragma on
_DEFINE = re.compile(r"#\s*define\s+(\w+)(?:\([^)]*\))?(.*)", re.DOTALL)
_PASTED_OR_TOKEN = re.compile(rf"\#\#|\#|{TOKEN.pattern}", TOKEN.flags)


class Macros:
    def __init__(self, source: Source) -> None:
        self.words = defaultdict[str, set[str]](set)
        self.whole = {"_Pragma"}  # those that need no semicolon after them
        self.structural = {"_Pragma"}  # those that shape their neighbours, and declare nothing
        directives = [
            *(re.sub(r"-D(\w+)=", r"#define \1 ", option) for option in source.options),
            *(
                t[0]
                for text in source.files.values()
                for t in TOKEN.finditer(text)
                if t["directive"]
            ),
        ]
        bodies: list[tuple[str, set[str]]] = []
        users = defaultdict[str, list[str]](list)  # by the macro that they end in
        for name, text in (d.groups() for d in map(_DEFINE.match, directives) if d):
            tokens = _PASTED_OR_TOKEN.finditer(text.replace("\\\n", ""))
            body = [token[0] for token in tokens if not token["comment"]]
            self.words[name].update(word for word in body if len(word) > 1 or word.isidentifier())
            if body.count("{") != body.count("}"):
                self.structural.add(name)
            if outer := list(_outside_arguments(body)):
                users[outer[-1]].append(name)
                bodies.append((name, set(outer)))
        for _ in range(_MAX_DEPTH):
            self.structural |= {name for name, outer in bodies if outer <= self.structural}
        fresh = [";", "{", "}", *self.whole]
        while fresh:
            found = users.pop(fresh.pop(), [])
            self.whole.update(found)
            fresh += found

    def expanded(self, words: Iterable[str], known: set[str] | None = None) -> set[str]:
        """The words, and those of the macros among them, that are not `known` already."""
        found, fresh = set[str](), set(words)
        while fresh := fresh - found - (known or set()):
            found |= fresh
            fresh = set().union(*(self.words[word] for word in fresh & self.words.keys()))
        return found


def _outside_arguments(body: list[str]) -> Iterator[str]:
    depth = 0
    for word in body:
        depth += (word == "(") - (word == ")")
        if not depth and word != ")":
            yield word
