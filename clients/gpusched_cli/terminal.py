"""Output that a source, a file name or a kernel's printf cannot turn into terminal commands."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from gpusched.errors import Error

_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _as_text(text: str) -> str:
    shown = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = sys.__stdout__.encoding if sys.__stdout__ else "utf-8"  # rich replaces sys.stdout
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str) -> None:
    print(_as_text(text))


def say_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value)))  # it escapes all but ASCII


def table_lines(headings: str, rows: list[list[Any]]) -> list[str]:
    cells = [headings.split(), *([_as_text(" ".join(str(c).split())) for c in r] for r in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def say_table(headings: str, rows: list[list[Any]]) -> None:
    print("\n".join(table_lines(headings, rows)))


@contextmanager
def errors_as_messages() -> Iterator[None]:
    try:
        yield
    except Error as error:
        sys.exit(_as_text(f"{type(error).__name__}: {error}"))
