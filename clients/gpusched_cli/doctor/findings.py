"""One line of the doctor's report."""

from typing import Literal

from msgspec import Struct


class Finding(Struct):
    grade: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
    fix: str = ""

    def __str__(self) -> str:
        lines = [*self.text.splitlines(), *[f"Fix: {self.fix}"] * bool(self.fix)]
        return f"{self.grade:<6}{self.subject:<16}" + f"\n{'':22}".join(lines)
