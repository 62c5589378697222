"""Segments: memory that a client shares with the contexts that run its jobs."""

import ctypes
import mmap
import os
import sys

from gpusched.linux import memfd_create

if sys.platform == "linux":  # a client elsewhere makes no segments
    import fcntl

_ADD_SEALS, _GET_SEALS = 1033, 1034
_SEALS = 7  # against more seals, shrinking and growing


def create_segment(size: int, is_lazy: bool = False) -> int:
    """It cannot shrink, or a reader could die of SIGBUS. Making its pages takes a second a GiB."""
    descriptor = memfd_create("gpusched")
    try:
        os.ftruncate(descriptor, size) if is_lazy else os.posix_fallocate(descriptor, 0, size)
        fcntl.fcntl(descriptor, _ADD_SEALS, _SEALS)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def is_segment(descriptor: int, size: int) -> bool:
    try:
        sealed = fcntl.fcntl(descriptor, _GET_SEALS) & _SEALS == _SEALS
    except OSError:
        return False
    return sealed and 0 < size == os.fstat(descriptor).st_size


def address_of(buffer: mmap.mmap | bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def address_of_bytes(data: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
