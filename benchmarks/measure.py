"""Measures one system in a process of its own, and prints a line of JSON for each row."""

import json
import subprocess
import sys
from collections.abc import Sequence
from importlib import import_module
from time import perf_counter

from benchmarks.rows import ROWS, START, Row


def measure(
    name: str, devices: list[str], rows: list[Row], budget: float, prefix: Sequence[str] = ()
) -> dict[str, float]:
    orders = json.dumps([name, devices, [row.key for row in rows], budget])
    command = [*prefix, sys.executable, "-m", "benchmarks.measure", orders]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode and name == "gpusched":
        sys.exit("gpusched failed.")
    if done.returncode:
        print(f"{name} failed, so its column is incomplete.", file=sys.stderr)
    return dict(json.loads(line) for line in done.stdout.splitlines() if line.startswith('["'))


def shown(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    digits = 0 if value >= 100 else 1 if value >= 3 else 2
    return f"{value:,.{digits}f} {unit}".replace(" /", "/")


if __name__ == "__main__":
    name, devices, keys, budget = json.loads(sys.argv[1])
    started = perf_counter()
    system = import_module(f"benchmarks.systems.{name}").System(devices)
    try:
        print(json.dumps([START.key, START.measure(system, started)]), flush=True)
        for row in ROWS:
            if row.key in keys and hasattr(system, row.needs):
                print(json.dumps([row.key, row.measure(system, budget)]), flush=True)
    finally:
        system.close()
