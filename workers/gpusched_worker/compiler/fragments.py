"""Files that are included inside a declaration, such as a table's values or a kernel's body."""

from bisect import bisect
from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import NamedTuple

from gpusched_worker.compiler.scanner import Declaration, ScannedFile, Token

_DEPTHS = {"{": 1, "(": 1, "}": -1, ")": -1}


class Fragment(NamedTuple):
    around: Declaration
    path: str
    directive: Token
    is_members: bool  # it stands right in a class


def fragments_in(file: ScannedFile) -> Iterator[Fragment]:
    def before(include: tuple[str, Token]) -> int:
        return bisect(file.declarations, include[1].start, key=lambda d: d.tokens[0].start)

    for count, includes in groupby(file.includes, before):
        if not count:
            continue
        tokens = (around := file.declarations[count - 1]).tokens
        depths = list(accumulate(_DEPTHS.get(text, 0) for text, _ in tokens))
        for path, directive in includes:
            last = bisect(tokens, directive.start, key=lambda token: token.start) - 1
            if last + 1 < len(tokens) and (depths[last] or "=" in around.head):
                is_members = depths[last] == 1 and around.is_type and "enum" not in around.head
                yield Fragment(around, path, directive, is_members and "=" not in around.head)


def with_includes(path: str, files: dict[str, ScannedFile]) -> set[str]:
    found, fresh = set[str](), {path}
    while fresh := (fresh & files.keys()) - found:
        found |= fresh
        fresh = {included for each in fresh for included, _ in files[each].includes}
    return found
