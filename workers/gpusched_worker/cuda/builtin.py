"""Launches the kernels of builtin.ptx."""

import ctypes
from pathlib import Path

from cuda.bindings import driver

from gpusched_worker.cuda.calls import checked
from gpusched_worker.device import CHORE, GUARD_PATTERN, Stream

_TABLE_BYTES = 64 * CHORE.size
_CHORE_THREADS, _STIR_THREADS = 1024, 8


class Builtins:
    def __init__(self) -> None:
        code = Path(__file__).with_suffix(".ptx").read_bytes() + b"\0"
        module = checked(driver.cuModuleLoadData(code))
        self._chores = checked(driver.cuModuleGetFunction(module, b"chores"))
        self._stir = checked(driver.cuModuleGetFunction(module, b"stir"))
        self._pointer, self._pattern = ctypes.c_uint64(), ctypes.c_uint64(GUARD_PATTERN)
        self._table = ctypes.create_string_buffer(_TABLE_BYTES)
        values = map(ctypes.addressof, (self._pointer, self._pattern, self._table))
        self._arguments = (ctypes.c_void_p * 3)(*values)
        self._address = ctypes.addressof(self._arguments)

    def do_chores(self, chores: bytes, overruns: int, stream: Stream) -> None:
        self._pointer.value = overruns
        for start in range(0, len(chores), _TABLE_BYTES):
            self._table.raw = table = chores[start : start + _TABLE_BYTES]
            self._launch(self._chores, len(table) // CHORE.size, _CHORE_THREADS, stream)

    def stir(self, address: int, count: int, stream: Stream) -> None:
        """In small blocks, so that it reaches many multiprocessors."""
        self._pointer.value = address
        self._launch(self._stir, count // _STIR_THREADS, _STIR_THREADS, stream)

    def _launch(self, kernel: object, blocks: int, threads: int, stream: Stream) -> None:
        checked(
            driver.cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, self._address, 0)
        )
