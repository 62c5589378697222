"""Whole programs against one daemon: the command line, and several clients at once."""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.systems.service import System
from benchmarks.work import SOURCE, averages, require
from gpusched.config import has_cards

_WITH_CUPY = """
import sys, cupy, numpy as np
a, b = (cupy.asarray(np.load(f"{name}.npy")) for name in "ab")
kernel, out = cupy.RawKernel(open(sys.argv[1]).read(), "average"), cupy.empty_like(a)
kernel((-(-a.size // 256),), (256,), (a, b, out, np.uint64(a.size)))
np.save("out.out.npy", out.get())"""
_MAPPER = """
import sys, time, gpusched as gs
from benchmarks.systems.gpusched import System
from benchmarks.work import averages
system, work = System.__new__(System), averages(1024)
system.client = gs.connect(sys.argv[1])
(run := system.mapper(work))(2000)
input("ready\\n")
work.check(0, run(int(sys.argv[2])))
print("done", flush=True)"""


def seconds(words: list[str], folder: str) -> float:
    times = []
    for _ in range(2):
        start = perf_counter()
        subprocess.run(words, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        times.append(perf_counter() - start)
    return min(times)


def time_commands(address: str, folder: str) -> None:
    command = ["env", f"GPUSCHED_ADDRESS={address}", sys.executable, "-m", "gpusched_cli"]
    print(f"gpusched status: {seconds([*command, 'status'], folder):.2f} s")
    for n in (1001, 50_000_001):
        for name, array in (work := averages(n)).cases[0].items():
            np.save(Path(folder, name), array)
        run = ["run", str(SOURCE), "average", "a=a.npy", "b=b.npy", f"out=out:{n}", f"n={n}"]
        line = f"gpusched run, {n:,} floats: {seconds(command + run, folder):.2f} s"
        work.check(0, np.load(Path(folder, "out.out.npy")))
        if has_cards() and find_spec("cupy"):
            script = [sys.executable, "-c", _WITH_CUPY, str(SOURCE)]
            line += f"; a CuPy script {seconds(script, folder):.2f} s"
        print(line)


def time_clients(address: str, count: int, jobs: int) -> None:
    words = [sys.executable, "-c", _MAPPER, address, str(jobs)]
    pipes = subprocess.PIPE
    programs = [
        subprocess.Popen(words, stdin=pipes, stdout=pipes, text=True, bufsize=1)
        for _ in range(count)
    ]
    for program in programs:
        program.stdout.readline()
    start = perf_counter()
    for program in programs:
        program.stdin.write("\n")
    require([program.stdout.readline() == "done\n" for program in programs])
    print(f"map from {count} processes: {count * jobs / (perf_counter() - start):,.0f} jobs/s")
    for program in programs:
        program.wait()


def main() -> None:
    system = System(["cuda:0" if has_cards() else "cpu"])
    try:
        with tempfile.TemporaryDirectory() as folder:
            time_commands(system.client.address, folder)
        for count in (1, 4, 12):
            time_clients(system.client.address, count, 100_000 // count)
    finally:
        system.close()


main()
