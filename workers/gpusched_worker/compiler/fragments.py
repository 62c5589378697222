"""Files that are included inside a declaration, such as a table's values or a kernel's body."""

from bisect import bisect
from collections.abc import Iterator

from gpusched_worker.compiler.scanner import Declaration, ScannedFile, Token


def inner_includes(file: ScannedFile) -> Iterator[tuple[Declaration, str, Token]]:
    """Each with the declaration around it, the included file, and the directive."""
    for path, directive in file.includes:
        count = bisect(file.declarations, directive.start, key=lambda d: d.tokens[0].start)
        if count and (around := file.declarations[count - 1]).tokens[-1].start > directive.start:
            before = [text for text, start in around.tokens if start < directive.start]
            if "=" in before or "{" in before or before.count("(") > before.count(")"):
                yield around, path, directive


def with_includes(path: str, files: dict[str, ScannedFile]) -> set[str]:
    found, fresh = set[str](), {path}
    while fresh := (fresh & files.keys()) - found:
        found |= fresh
        fresh = {included for each in fresh for included, _ in files[each].includes}
    return found
