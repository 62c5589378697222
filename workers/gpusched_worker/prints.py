"""Catches what kernels print, which CUDA writes to the process's standard output."""

import ctypes
import os

from gpusched.linux import memfd_create
from gpusched.protocol.jobs import MAX_STDOUT

_STDOUT = 1


class Prints:
    def __init__(self) -> None:
        file = memfd_create("stdout")
        os.dup2(file, _STDOUT)
        os.close(file)
        self._libc = ctypes.CDLL(None)
        self.in_use = False  # by a job, since two jobs' lines could not be told apart

    def take(self) -> str:
        self._libc.fflush(None)
        size = os.lseek(_STDOUT, 0, os.SEEK_CUR)
        text = os.pread(_STDOUT, MAX_STDOUT, 0).decode(errors="replace")
        os.ftruncate(_STDOUT, 0)
        os.lseek(_STDOUT, 0, os.SEEK_SET)
        return (
            text if size <= MAX_STDOUT else f"{text}\n[{size - MAX_STDOUT:,} more bytes were cut]\n"
        )
