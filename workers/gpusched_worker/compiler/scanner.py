"""Cuts C++ text into declarations, without preprocessing or understanding it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gpusched_worker.compiler.macros import Macros
from gpusched_worker.compiler.tokens import TOKEN

_INCLUDE = re.compile(r'#\s*include\s*"([^"\n]+)"')
_BRANCH = re.compile(r"#\s*(if|el|endif)(\s+0\b)?")
TYPE_KEYWORDS = {"struct", "class", "union", "enum"}
KEYWORDS = {*TYPE_KEYWORDS, "template", "typedef", "const", "int", "void"}
_ATTRIBUTES = {  # words that take brackets and name no function
    *("__launch_bounds__", "__align__", "__attribute__", "__declspec", "__cluster_dims__"),
    *("__maxnreg__", "__builtin_align__", "__typeof__", "__typeof", "typeof", "_Alignas"),
    *("alignas", "decltype", "noexcept", "throw"),
}
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
MAX_NESTING = 64


class Token(NamedTuple):
    text: str
    start: int


@dataclass(eq=False)
class Declaration:
    tokens: list[Token]
    names: set[str] = field(default_factory=set)  # what it may declare
    head: set[str] = field(default_factory=set)  # its tokens outside any brackets
    function: str = ""  # its name, where it is one
    is_type: bool = False
    scope: str = ""  # "ns::"
    members: "list[Declaration]" = field(default_factory=list)


@dataclass
class ScannedFile:
    declarations: list[Declaration]
    namespaces: set[str]
    left_out: list[Token]  # see `_code`
    includes: list[tuple[str, Token]]  # each file, with its directive


def scan(text: str, macros: Macros) -> ScannedFile:
    scanned = ScannedFile([], set(), [], [])
    tokens = list(_code(text, scanned))
    splitter = _Splitter(text, tokens, scanned, macros)
    scanned.declarations = list(splitter.split(0, len(tokens), "", 0))
    return scanned


def _code(text: str, scanned: ScannedFile) -> Iterator[Token]:
    """Leaves out `#if 0`, and the later branches of an `#if` whose first one opens a bracket."""
    depth, branches, hidden = 0, list[int](), 0  # hidden: the level of `#if` being left out
    for match in TOKEN.finditer(text):
        word = match[0]
        if match["directive"]:
            if include := _INCLUDE.match(word):
                scanned.includes.append((include[1], Token(include[0], match.start())))
            elif branch := _BRANCH.match(word):
                if branch[1] == "if":
                    branches.append(depth)
                    hidden = hidden or (len(branches) if branch[2] else 0)
                elif branches and hidden in (0, len(branches)):
                    unbalanced = branch[1] == "el" and depth != branches[-1]
                    hidden = len(branches) if unbalanced else 0
                if branch[1] == "endif" and branches:
                    branches.pop()
        elif hidden and not match["comment"]:
            scanned.left_out.append(Token(word, match.start()))
        elif not match["comment"]:
            depth += (word in _CLOSERS) - (word in (")", "]", "}"))
            yield Token(word, match.start())


class _Splitter:
    def __init__(
        self, text: str, tokens: list[Token], scanned: ScannedFile, macros: Macros
    ) -> None:
        self.text, self.tokens, self.scanned, self.macros = text, tokens, scanned, macros
        self.words = [token.text for token in tokens] + ["", "", ""]
        self.partner: dict[int, int] = {}
        opened: list[int] = []
        for index, word in enumerate(self.words):
            if word in _CLOSERS:
                opened.append(index)
            elif opened and word == _CLOSERS[self.words[opened[-1]]]:
                self.partner[opened.pop()] = index

    def split(self, index: int, end: int, scope: str, nesting: int) -> Iterator[Declaration]:
        while index < end and nesting < MAX_NESTING:
            if (brace := self._scope_brace(index)) is not None:
                names = [word for word in self.words[index:brace] if word.isidentifier()]
                names = [word for word in names if word not in ("inline", "namespace", "extern")]
                self.scanned.namespaces.update(names)
                inner = scope + "".join(f"{name}::" for name in names)
                closer = self.partner.get(brace, end)  # another file may close it
                yield from self.split(brace + 1, closer, inner, nesting + 1)
                index = closer + 1
            elif self.words[index] == "}":
                index += 1
            elif self.words[index + 1] == ":":  # public:
                index += 2
            else:
                declaration = self._declaration(index, end, nesting)
                declaration.scope = scope
                index += len(declaration.tokens)
                yield declaration

    def _scope_brace(self, index: int) -> int | None:
        """Where the body starts, if a namespace or an `extern "C"` block opens here."""
        words = self.words
        index += words[index] == "inline"
        if words[index] != "namespace" and not (
            words[index] == "extern" and words[index + 2] == "{"
        ):
            return None
        while words[index] not in ("{", "=", ";", ""):
            index += 1
        return index if words[index] == "{" else None

    def _declaration(self, start: int, end: int, nesting: int) -> Declaration:
        found, words, index = Declaration([]), self.words, start
        if (last := self._end_of_macro(start)) is not None:
            names = {word for word in words[start : last + 1] if word.isidentifier()} - KEYWORDS
            return Declaration(self.tokens[start : min(last + 1, end)], names, {words[start]})
        angles, assigned = 0, False
        while index < end and (word := words[index]) != ";":
            previous, closer = words[index - 1], self.partner.get(index, index)
            if word == "operator":
                found.function = word
            elif word in "<>" and not assigned and not found.function:
                angles = max(0, angles + (1 if word == "<" else -1))
            elif angles:
                pass
            elif word == "{":
                if found.function and words[closer + 1] not in (",", "{"):
                    index = closer
                    break
                if "enum" in found.head:
                    found.names.update(words[index + 1 : closer])
                elif found.is_type:
                    found.members += self.split(index + 1, closer, "", nesting + 1)
                    for member in found.members:
                        found.names |= member.names if "friend" in member.head else set()
            elif word == "(" and not assigned and not found.function:
                if words[index + 1] in "*&":  # a pointer to a function
                    found.names.update(words[index + 1 : closer])
                    assigned = True
                elif not self._is_attribute(previous):
                    found.function = self._name_before(index)
            elif word in ("=", ",") and not found.function:
                assigned = word == "="
            elif not assigned and not found.function:
                found.is_type |= word in TYPE_KEYWORDS
                if words[index + 1] in ("{", ":", ";", "=", "[", ",", "<", "(", "final"):
                    found.names.add(word)
            found.head.add(word)
            index = closer + 1
        if found.function:
            found.names, found.is_type = {found.function}, False
        found.names = {name for name in found.names if name.isidentifier()} - KEYWORDS
        found.tokens = self.tokens[start : min(index + 1, end)]
        return found

    def _name_before(self, index: int) -> str:
        """The `f` of `f(` and of `f<int>(`."""
        depth = 0
        for before in range(index - 1, max(index - 100, -1), -1):
            word = self.words[before]
            depth += (word == ">") - (word == "<")
            if not depth and word != "<":
                return word
        return "?"

    def _is_attribute(self, word: str) -> bool:
        return not _ATTRIBUTES.isdisjoint((word, *self.macros.words.get(word, ())))

    def _end_of_macro(self, start: int) -> int | None:
        """Where one stands for whole declarations, with no semicolon to end it."""
        word, has_arguments = self.words[start], self.words[start + 1] == "("
        end = self.partner.get(start + 1, start) if has_arguments else start
        is_declarator = self.words[end + 2] in (";", "=", "[", ",") and self.words[end + 1] != ";"
        if word in self.macros.whole and (not is_declarator or self.macros.is_structural(word)):
            return end + (self.words[end + 1] == ";")
        if self.words[end + 1] in ("{", ":", ";", ""):
            return None
        gap = self.text[self.tokens[end].start : self.tokens[end + 1].start]
        return end if has_arguments and word.isupper() and "\n" in gap else None
