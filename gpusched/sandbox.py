"""Landlock, which keeps one thread and its children to the files that they need.

`#include` and `.incbin` would otherwise let a source quote any file of the daemon's.
"""

import ctypes
import os
import struct
from collections.abc import Iterable

from gpusched.linux import checked, libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_SET_NO_NEW_PRIVS, _PATH_BENEATH, _ASK_VERSION = 38, 1, 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER = 1, 2, 4, 8
_EVERYTHING = (1 << 13) - 1


def is_available() -> bool:
    return bool(libc().syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION) > 0)


def confine_thread(readable: Iterable[str], writable: Iterable[str] = ()) -> None:
    if not is_available():
        return
    handled = struct.pack("Q", _EVERYTHING)
    ruleset = checked(libc().syscall(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0))
    rights = dict.fromkeys(readable, _EXECUTE | _READ_FILE | _READ_FOLDER)
    for path, access in (rights | dict.fromkeys(writable, _EVERYTHING)).items():
        if os.path.exists(path):
            access &= _EVERYTHING if os.path.isdir(path) else _EXECUTE | _WRITE_FILE | _READ_FILE
            descriptor = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", access, descriptor)
            checked(libc().syscall(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0))
            os.close(descriptor)
    checked(libc().prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    checked(libc().syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)
