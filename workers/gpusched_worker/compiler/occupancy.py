"""Occupancy without a card: NVIDIA's calculator, evaluated by NVRTC as a constant expression."""

import re
from concurrent.futures import Executor
from itertools import islice
from pathlib import Path

from gpusched.errors import CompileError
from gpusched.protocol.devices import WARP
from gpusched.protocol.kernels import KernelInfo, KernelReport, Occupancy
from gpusched_worker.compiler import nvrtc, toolkit

# Threads, and KiB of shared memory, that one multiprocessor holds (CUDA programming guide).
_PROCESSORS = {
    **dict.fromkeys((50, 60), (2048, 64)),
    **dict.fromkeys((52, 61, 70), (2048, 96)),
    75: (1024, 64),
    80: (2048, 164),
    87: (1536, 164),
    110: (1536, 228),
    **dict.fromkeys((86, 89, 120, 121), (1536, 100)),
    **dict.fromkeys((90, 100, 103), (2048, 228)),
}
_FACTORS = {1: "threads", 2: "registers", 4: "shared memory", 8: "blocks", 16: "barriers"}
_SHOWN = (32, 64, 128, 256, 512, 1024)


def _calculator() -> str:
    header = Path(toolkit.header_folders()[0], "cuda_occupancy.h").read_text()
    header = re.sub(r"#define __OCC_INLINE .*", "#define __OCC_INLINE constexpr", header)
    return re.sub(r"#include <.*>", "", header)


def report(info: KernelInfo, target: str, threads: Executor) -> KernelReport:
    number = int(target.removeprefix("sm_"))
    if number not in _PROCESSORS:
        known = ", ".join(f"sm_{known}" for known in sorted(_PROCESSORS))
        raise CompileError(f"Occupancy is known for {known}, and not for {target}.")
    resident, shared = _PROCESSORS[number]
    figures = {
        "ARCHITECTURE": number,
        "RESIDENT_THREADS": resident,
        "PROCESSOR_SHARED": shared << 10,
        "REGISTERS": info.registers,
        "STATIC_SHARED": info.static_shared,
    }
    files = {
        "main": (toolkit.OWN_HEADERS / "occupancy.cu").read_text(),
        "calculator": _calculator(),
    }
    options = ["-std=c++20", "-default-device", *(f"-D{k}={v}" for k, v in figures.items())]
    ptx = threads.submit(nvrtc.compile_files, "main", files, None, options).result().ptx
    table = re.search(r"occupancy\[\d+\] = \{(.*)\}", ptx)
    values = map(int, table[1].split(",") if table else ())
    rows = {}
    for block in range(WARP, (info.launch_bound or 1024) + WARP, WARP):
        blocks, factors = [*islice(values, 2), 0, 0][:2]  # PTX leaves out trailing zeros
        limits = tuple(name for bit, name in _FACTORS.items() if factors & bit)
        rows[block] = Occupancy(block, blocks, blocks * block / resident, limits)
    largest = max((block for block, row in rows.items() if row.blocks), default=0)
    shown = tuple(row for block, row in rows.items() if block in (*_SHOWN, largest))
    return KernelReport(info, min(largest, info.launch_bound or largest), shown)
