"""Blanks the host code of a whole `.cu` file, and what no chosen kernel reaches.

Lines and columns stay where they were, so the compiler's messages fit the user's file.
"""

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from gpusched.protocol.kernels import Source
from gpusched_worker.compiler.fragments import Fragment, fragments_in, with_includes
from gpusched_worker.compiler.macros import Macros
from gpusched_worker.compiler.scanner import KEYWORDS, TYPE_KEYWORDS, Declaration, scan
from gpusched_worker.compiler.tokens import TOKEN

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
        self._is_structural, self._outer_words = cache(macros.is_structural), macros.outer_words
        self._scanned = {path: scan(text, macros) for path, text in source.files.items()}
        self._declarations = [d for file in self._scanned.values() for d in file.declarations]
        self._namespaces = _LIBRARY_NAMESPACES.union(
            *(f.namespaces for f in self._scanned.values())
        )
        self._namespaces -= _HOST_NAMESPACES
        for alias in (d.tokens for d in self._declarations if d.tokens[0].text == "namespace"):
            if len(alias) > 3 and alias[-2].text in self._namespaces:
                self._namespaces.add(alias[1].text)
        self._fragments = defaultdict[Declaration, list[Fragment]](list)
        for file in self._scanned.values():
            for fragment in fragments_in(file):
                self._fragments[fragment.around].append(fragment)
                file.left_out.append(fragment.directive)
            file.left_out.sort(key=lambda token: token.start)
        for enum in [each for each in self._fragments if "enum" in each.head]:
            enum.names |= self._words_of(enum)

    def templates(self) -> list[str]:
        """The kernels that are templates."""
        kernels = (d for d in self._declarations if self._is_kernel(d) and "template" in d.head)
        return list(dict.fromkeys(d.scope + d.function for d in kernels))

    def pruned(self, kernel: str | None) -> dict[str, str]:
        """The files with only what this kernel needs; with None, what any kernel needs."""
        kept = self._reach(kernel)
        files, included = {}, self._included_by(*kept)
        for path, file in self._scanned.items():
            characters = list(self._files[path])
            for declaration in included.get(path, self._dropped(file.declarations, kept)):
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
        if self._type_made_by(declaration) & {"template", "##"}:
            return True
        is_pasted = "##" in self._expanded(declaration.names)
        return is_pasted and bool(self._expanded(declaration.head) & _FOR_DEVICE)

    def _type_made_by(self, declaration: Declaration) -> set[str]:
        """Its outer words, where it is one macro that defines a type."""
        words = self._outer_words(*declaration.head) if len(declaration.head) == 1 else set()
        return words if words & TYPE_KEYWORDS else set()

    def _is_host_function(self, declaration: Declaration) -> bool:
        """A virtual or defaulted member stays, since it decides the layout of its class."""
        stays = _FOR_DEVICE | _COMPILE_TIME | {"virtual", "default", "typedef", "static_assert"}
        return bool(declaration.function) and not self._expanded(declaration.head) & stays

    def _is_for_host(self, declaration: Declaration) -> bool:
        head = self._expanded(declaration.head)
        if self._is_structural(declaration.tokens[0].text) or self._type_made_by(declaration):
            return False
        if self._is_generated(declaration):
            return not head & (_FOR_DEVICE | _NO_STORAGE | TYPE_KEYWORDS)
        if declaration.function:
            return self._is_host_function(declaration) and "const" not in declaration.tokens[0]
        if "using" in head and "namespace" in head:
            if "using" in declaration.head:
                return declaration.tokens[-2:][0].text not in self._namespaces
            named = self._expanded(declaration.names)
            return bool(named & _HOST_NAMESPACES) or not named & self._namespaces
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
        implicit |= self._is_structural(declaration.tokens[0].text)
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
        words = set(re.findall(r"\w+", kernel or ""))
        while fresh or words:
            kept |= fresh
            words = words.union(*map(self._words_of, fresh))
            new = self._expanded(words, seen)
            seen |= new
            fresh, words = {d for word in new for d in by_name.get(word, ())} - kept, set()
        return kept

    def _words_of(self, declaration: Declaration) -> set[str]:
        """Of what stays of it, and of its fragments."""
        hidden = {t for d in self._host_members(declaration.members) for t in d.tokens}
        words = {token.text for token in declaration.tokens if token not in hidden}
        for path, dropped in self._included_by(declaration).items():
            blanked = {token.start for member in dropped for token in member.tokens}
            words.update(
                t[0] for t in TOKEN.finditer(self._files[path]) if t.start() not in blanked
            )
        return words

    def _included_by(self, *declarations: Declaration) -> dict[str, list[Declaration]]:
        """The files of their fragments, which stay whole but for these host members."""
        distinct = {
            (f.path, f.is_members) for d in declarations for f in self._fragments.get(d, ())
        }
        files: dict[str, list[Declaration]] = {}
        for path, is_members in sorted(distinct, reverse=True):
            files |= {each: [] for each in with_includes(path, self._scanned)}
            if is_members and path in files:
                files[path] = list(self._host_members(self._scanned[path].declarations))
        return files

    def _dropped(self, among: list[Declaration], kept: set[Declaration]) -> Iterator[Declaration]:
        for declaration in among:
            if declaration in kept:
                yield from self._host_members(declaration.members)
            else:
                yield declaration

    def _host_members(self, members: list[Declaration]) -> Iterator[Declaration]:
        for member in members:
            is_whole = member.tokens[-1].text in (";", "}")  # or it may be an initialiser's value
            if is_whole and self._is_host_function(member) and member.function not in self._macros:
                yield member
            else:
                yield from self._host_members(member.members)
