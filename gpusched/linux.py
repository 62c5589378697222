"""System calls that Python leaves out when it is built for an old C library, as conda's is."""

import ctypes
import os
from functools import cache

_PIDFD_OPEN = 434
_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2


@cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memfd_create(name: str) -> int:
    return checked(libc().memfd_create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING))


def pidfd_open(pid: int) -> int:
    return checked(libc().syscall(_PIDFD_OPEN, pid, 0))
