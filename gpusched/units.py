"""Sizes and durations, as people write them."""

import re
from typing import Any

_NUMBER = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([a-zA-Z]+)\s*")
_BYTES = {"b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {
    name: seconds
    for names, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hour hours", 3600),
        ("d day days", 86_400),
        ("w week weeks", 604_800),
    )
    for name in names.split()
}


class Size(int):
    """Bytes."""


class Duration(float):
    """Seconds."""


def parse(kind: type, value: Any) -> Any:
    """A plain number counts bytes or seconds."""
    units, example = (_BYTES, '"8 GiB"') if kind is Size else (_SECONDS, '"90s"')
    found = _NUMBER.fullmatch(value) if isinstance(value, str) else None
    number = (
        float(found[1]) * units[found[2].lower()] if found and found[2].lower() in units else value
    )
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 <= number < 1 << 60:
        raise ValueError(f"{value!r:.60} is no {kind.__name__.lower()}. Write it like {example}")
    return kind(number)


def plain_number(value: Any) -> Any:
    return int(value) if isinstance(value, Size) else float(value)


def size_text(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def duration_text(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3)):
        if seconds >= length * (2 if length > 1 else 0.9995):  # which rounds to 1
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds * 1e6:.0f} µs"
