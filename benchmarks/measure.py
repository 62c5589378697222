"""Keeps one system in a process of its own, which measures each row that it is asked for."""

import json
import subprocess
import sys
from collections.abc import Sequence
from importlib import import_module
from time import perf_counter
from typing import Self

from benchmarks.rows import ROWS, START, Row

_MARK = "figure:"  # since peers print too


class Contender:
    def __init__(self, name: str, devices: list[str], prefix: Sequence[str] = ()) -> None:
        command, pipe = [*prefix, sys.executable, "-m", __name__, name, *devices], subprocess.PIPE
        self._name = name
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1)
        self.start = self._read()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def measure(self, row: Row, budget: float) -> float | None:
        """None where it has no such feature, or has failed."""
        if self._process.returncode is not None:
            return None
        print(row.key, budget, file=self._process.stdin)
        return self._read()

    def _read(self) -> float | None:
        for line in self._process.stdout or ():
            if line.startswith(_MARK):
                return json.loads(line.removeprefix(_MARK))  # type: ignore[no-any-return]
        self._process.wait()
        if self._name == "gpusched":
            sys.exit("gpusched failed.")
        print(f"{self._name} failed, so its column is incomplete.", file=sys.stderr)
        return None


def shown(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    digits = 0 if value >= 100 else 1 if value >= 3 else 2
    return f"{value:,.{digits}f} {unit}".replace(" /", "/")


def serve(name: str, *devices: str) -> None:
    started, rows = perf_counter(), {row.key: row for row in ROWS}
    system = import_module(f"benchmarks.systems.{name}").System(list(devices))
    try:
        print(_MARK, START.measure(system, started), flush=True)
        for key, budget in map(str.split, sys.stdin):
            is_able = hasattr(system, rows[key].needs)
            figure = rows[key].measure(system, float(budget)) if is_able else None
            print(_MARK, json.dumps(figure), flush=True)
    finally:
        system.close()


if __name__ == "__main__":
    serve(*sys.argv[1:])
