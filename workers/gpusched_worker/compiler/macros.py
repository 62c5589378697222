"""What the macros of a source expand to, as far as their definitions tell."""

import re
from collections import defaultdict
from collections.abc import Iterable

from gpusched.protocol.kernels import Source
from gpusched_worker.compiler.tokens import TOKEN

STRUCTURAL = "#structural"  # among the words of one that shapes its neighbours, as a pragma does
_DEFINE = re.compile(r"#\s*define\s+(\w+)(?:\([^)]*\))?(.*)", re.DOTALL)
_PASTED_OR_TOKEN = re.compile(rf"\#\#|\#|{TOKEN.pattern}", TOKEN.flags)


class Macros:
    def __init__(self, source: Source) -> None:
        self.words = defaultdict[str, set[str]](set, _Pragma={STRUCTURAL})
        self.whole = {"_Pragma"}  # those that need no semicolon after them
        directives = [
            *(re.sub(r"-D(\w+)=", r"#define \1 ", option) for option in source.options),
            *(
                t[0]
                for text in source.files.values()
                for t in TOKEN.finditer(text)
                if t["directive"]
            ),
        ]
        users = defaultdict[str, list[str]](list)  # by the macro that they end in
        for name, text in (d.groups() for d in map(_DEFINE.match, directives) if d):
            tokens = _PASTED_OR_TOKEN.finditer(text.replace("\\\n", ""))
            body = [token[0] for token in tokens if not token["comment"]]
            self.words[name].update(word for word in body if len(word) > 1 or word.isidentifier())
            if body.count("{") != body.count("}"):
                self.words[name].add(STRUCTURAL)
            users[_last_word(body)].append(name)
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


def _last_word(body: list[str]) -> str:
    """Before any arguments."""
    depth = 0
    for word in reversed(body):
        depth += (word == ")") - (word == "(")
        if not depth and word != "(":
            return word
    return ""
