"""NVRTC and nvJitLink."""

import re
from dataclasses import dataclass
from typing import Any

from cuda.bindings import nvjitlink, nvrtc

from gpusched.errors import CompileError
from gpusched_worker.compiler import toolkit

_SUCCESS = nvrtc.nvrtcResult.NVRTC_SUCCESS
_MAX_LOG_CHARACTERS = 20_000
_SHARED_ARRAY = re.compile(r"\.shared \.align [1248] (\.b8 [\w$]+\[(\d+)\])")


@dataclass(frozen=True)
class Output:
    ptx: str
    cubin: bytes
    log: str
    symbol: str  # of the kernel that was asked for


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0] != _SUCCESS:
        raise CompileError(f"NVRTC failed with {returned[0].name}.")
    return returned[-1]


def _read(program: Any, what: str) -> bytes:
    buffer = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
    if buffer:
        _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
    return bytes(buffer)


def _text(buffer: bytes | bytearray) -> str:
    return buffer.decode(errors="replace").rstrip("\0 \n")


def version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def architectures() -> list[str]:
    return [f"sm_{number}" for number in _checked(nvrtc.nvrtcGetSupportedArchs())]


def compile_files(
    path: str, files: dict[str, str], kernel: str | None, options: list[str]
) -> Output:
    headers = {name.encode(): text.encode() for name, text in files.items() if name != path}
    program = _checked(
        nvrtc.nvrtcCreateProgram(
            files[path].encode(), path.encode(), len(headers), [*headers.values()], [*headers]
        )
    )
    try:
        if kernel:
            _checked(nvrtc.nvrtcAddNameExpression(program, kernel.encode()))
        # NVRTC's own cache would load the driver, and leave the register report out of the log.
        flags = [*options, "--no-cache", *(f"-I{folder}" for folder in toolkit.header_folders())]
        (result,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        log = _text(_read(program, "ProgramLog"))
        if result != _SUCCESS:
            raise CompileError(log[:_MAX_LOG_CHARACTERS] or f"NVRTC failed with {result.name}.")
        symbol = _checked(nvrtc.nvrtcGetLoweredName(program, kernel.encode())) if kernel else b""
        return Output(_text(_read(program, "PTX")), _read(program, "CUBIN"), log, symbol.decode())
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def assemble(path: str, ptx: str, target: str, *options: str) -> bytes:
    # nvJitLink places shared arrays after assembling, and joins loads only from aligned ones.
    aligned = _SHARED_ARRAY.sub(
        lambda m: m[0] if int(m[2]) % 16 else f".shared .align 16 {m[1]}", ptx
    )
    libraries = [toolkit.device_runtime()] if re.search(r"\.extern.*\b_*cuda", ptx) else []
    if re.search(rf"\.target\s+{target}a\b", ptx):  # with instructions that only this card has
        target += "a"
    return link(path, aligned.encode() + b"\0", target, libraries, *options)


def link(path: str, code: bytes, target: str, libraries: list[bytes], *more: str) -> bytes:
    """A cubin from PTX, a fatbin that holds PTX, or relocatable code."""
    options = [f"-arch={target}", "-no-cache", *more]
    handle = nvjitlink.create(len(options), options)
    try:
        for data in (code, *libraries):
            nvjitlink.add_data(handle, nvjitlink.InputType.ANY, data, len(data), path)
        nvjitlink.complete(handle)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(handle))
        nvjitlink.get_linked_cubin(handle, cubin)
        return bytes(cubin)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(handle))
        nvjitlink.get_error_log(handle, log)
        reason = _text(log)[:_MAX_LOG_CHARACTERS] or error
        raise CompileError(f"{path} cannot be built for {target}: {reason}") from None
    finally:
        nvjitlink.destroy(handle)
