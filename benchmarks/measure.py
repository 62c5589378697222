"""Measures one system in a process of its own, and prints a line of JSON for each row."""

import json
import sys
from importlib import import_module
from time import perf_counter

from benchmarks.rows import ROWS, START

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
