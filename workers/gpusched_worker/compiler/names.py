"""From the linker's symbols back to the names that the user wrote."""

import ctypes
import re

_demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
_demangle.restype = ctypes.c_void_p
_free = ctypes.CDLL(None).free


def demangled(symbol: str) -> str:
    if not symbol.startswith("_Z") or not (text := _demangle(symbol.encode(), None, None, None)):
        return symbol
    name = ctypes.string_at(text).decode()
    _free(ctypes.c_void_p(text))
    return re.sub(r"(_INTERNAL_\w+|_GLOBAL__N_\w+|\(anonymous namespace\))::", "", name)


def kernel_name(symbol: str) -> str:
    """`ns::fill<float>`, without the return type and the parameters."""
    name, depth = demangled(symbol).removeprefix("void "), 0
    for index, character in enumerate(name):
        depth += (character == "<") - (character == ">")
        if character == "(" and not depth:
            return name[:index]
    return name
