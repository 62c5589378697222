"""Blanks the host code of a whole `.cu` file, and what no chosen kernel reaches.

Lines and columns stay where they were, so the compiler's messages fit the user's file.
"""

import re
from bisect import bisect, insort
from collections import defaultdict
from collections.abc import Iterator

from gpusched.protocol.kernels import Source
from gpusched_worker.compiler.fragments import inner_includes, with_includes
from gpusched_worker.compiler.macros import STRUCTURAL, Macros
from gpusched_worker.compiler.scanner import KEYWORDS, Declaration, scan

_FOR_DEVICE = {"__global__", "__device__", "__constant__", "__shared__", "__managed__"}
_COMPILE_TIME = {"constexpr", "consteval"}
_NO_STORAGE = {"const", "typedef", "using", "namespace", "concept", *_COMPILE_TIME}
_LIBRARY_NAMESPACES = {"std", "cuda", "cub", "thrust", "nvcuda", "wmma", "cooperative_groups"}
_HOST_NAMESPACES = {"chrono", "filesystem", "literals", "chrono_literals", "placeholders"}


class Program:
    def __init__(self, source: Source) -> None:
        self._files = source.files
        macros = Macros(source)
        self._macros, self._expanded = macros.words, macros.expanded
        self._scanned = {path: scan(text, macros) for path, text in source.files.items()}
        self._declarations = [d for file in self._scanned.values() for d in file.declarations]
        self._namespaces = _LIBRARY_NAMESPACES.union(
            *(f.namespaces for f in self._scanned.values())
        )
        self._namespaces -= _HOST_NAMESPACES
        for alias in (d.tokens for d in self._declarations if d.tokens[0].text == "namespace"):
            if len(alias) > 3 and alias[-2].text in self._namespaces:
                self._namespaces.add(alias[1].text)
        self._fragments: dict[str, set[str]] = {}  # which stay whole, with their words
        for file in self._scanned.values():
            for around, path, directive in inner_includes(file):
                insort(file.left_out, directive, key=lambda token: token.start)
                for each in with_includes(path, self._scanned):
                    if each not in self._fragments:
                        self._fragments[each] = set(re.findall(r"\w+", source.files[each]))
                    if around.is_type:  # they may be an enum's names
                        around.names |= self._fragments[each]

    def templates(self) -> list[str]:
        """The kernels that are templates."""
        kernels = (d for d in self._declarations if self._is_kernel(d) and "template" in d.head)
        return list(dict.fromkeys(d.scope + d.function for d in kernels))

    def pruned(self, kernel: str | None) -> dict[str, str]:
        """The files with only what this kernel needs; with None, what any kernel needs."""
        kept = self._reach(kernel)
        files = {}
        for path, file in self._scanned.items():
            characters = list(self._files[path])
            for declaration in self._dropped(
                [] if path in self._fragments else file.declarations, kept
            ):
                first, last = (
                    bisect(file.left_out, declaration.tokens[end].start, key=lambda t: t.start)
                    for end in (0, -1)
                )
                for text, start in declaration.tokens + file.left_out[first:last]:
                    characters[start : start + len(text)] = re.sub(r"[^\n]", " ", text)
            files[path] = "".join(characters)
        return files

    def _is_kernel(self, declaration: Declaration) -> bool:
        return "__global__" in self._expanded(declaration.head)

    def _is_generated(self, declaration: Declaration) -> bool:
        """A macro writes it, or pastes a device's name together, so what it declares is unknown."""
        if declaration.function in self._macros:
            is_first = declaration.tokens[0].text == declaration.function
            if is_first or self._expanded([declaration.function]) & _FOR_DEVICE:
                return True
        is_pasted = "##" in self._expanded(declaration.names)
        return is_pasted and bool(self._expanded(declaration.head) & _FOR_DEVICE)

    def _is_host_function(self, declaration: Declaration) -> bool:
        """A virtual or defaulted member stays, since it decides the layout of its class."""
        stays = _FOR_DEVICE | _COMPILE_TIME | {"virtual", "default", "typedef", "static_assert"}
        return bool(declaration.function) and not self._expanded(declaration.head) & stays

    def _is_for_host(self, declaration: Declaration) -> bool:
        head = self._expanded(declaration.head)
        if STRUCTURAL in head and not declaration.function:
            return False
        if self._is_generated(declaration):
            return not head & (_FOR_DEVICE | _NO_STORAGE | {"struct", "class", "enum"})
        if declaration.function:
            return self._is_host_function(declaration) and "const" not in declaration.tokens[0]
        if "using" in head and "namespace" in head:
            return declaration.tokens[-2].text not in self._namespaces
        return not declaration.is_type and not head & (_FOR_DEVICE | _NO_STORAGE)

    def _is_root(self, declaration: Declaration, every_kernel: bool) -> bool:
        """Whether it may matter without being named."""
        head = self._expanded(declaration.head)
        if self._is_generated(declaration) or not declaration.names:
            return "static_assert" not in head
        if "__global__" in head and declaration.function:
            return every_kernel
        is_variable = not declaration.function and not declaration.is_type
        implicit = declaration.function == "operator" or {"using", "namespace"} <= head
        implicit |= STRUCTURAL in head and not declaration.function
        return implicit or (is_variable and bool(head & _FOR_DEVICE))

    def _reach(self, kernel: str | None) -> set[Declaration]:
        candidates = [d for d in self._declarations if not self._is_for_host(d)]
        by_name = defaultdict(list)
        for declaration in candidates:
            for name in self._expanded(declaration.names) - KEYWORDS:
                by_name[name].append(declaration)
        kept: set[Declaration] = set()
        seen: set[str] = set()
        fresh = {d for d in candidates if self._is_root(d, kernel is None)}
        words = set(re.findall(r"\w+", kernel or "")).union(*self._fragments.values())
        while fresh or words:
            kept |= fresh
            for declaration in fresh:
                hidden = {t for d in self._dropped([declaration], kept) for t in d.tokens}
                words.update(token.text for token in declaration.tokens if token not in hidden)
            new = self._expanded(words, seen)
            seen |= new
            fresh, words = {d for word in new for d in by_name.get(word, ())} - kept, set()
        return kept

    def _dropped(self, among: list[Declaration], kept: set[Declaration]) -> Iterator[Declaration]:
        for declaration in among:
            if declaration in kept:
                yield from self._host_members(declaration)
            else:
                yield declaration

    def _host_members(self, declaration: Declaration) -> Iterator[Declaration]:
        for member in declaration.members:
            if self._is_host_function(member) and member.function not in self._macros:
                yield member
            else:
                yield from self._host_members(member)
