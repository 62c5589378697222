"""Kernels that arrive compiled: PTX, cubin and fatbin."""

import re
import struct
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import NamedTuple

from msgspec.structs import replace

from gpusched.errors import CompileError
from gpusched.protocol.kernels import Binary, Field, KernelInfo, Kind, Source, Type, Variable
from gpusched_worker.compiler import nvrtc, toolkit
from gpusched_worker.compiler.cubin import Cubin
from gpusched_worker.compiler.names import demangled, kernel_name
from gpusched_worker.compiler.ptx import Ptx
from gpusched_worker.compiler.tokens import TOKEN
from gpusched_worker.compiler.unit import compile_unit, listing

_ELF, _FATBIN = b"\x7fELF", b"\x50\xed\x55\xba"
_FATBIN_ENTRY = struct.Struct("<H2xIQ12xI")  # kind, header size, payload size, architecture
_PTX_ENTRY = 1
_FOR_ONE_CARD = re.compile(rb"-arch sm_\d+a\b")  # in a cubin's note on the tools that made it
_PROTOTYPE = re.compile(r'(?:__launch_bounds__\s*\([^)]*\)|[\w\s":])*\((.*)\)', re.DOTALL)
_HEADERS_FOR_TYPES = {
    "half": "cuda_fp16.h",
    "bfloat16": "cuda_bf16.h",
    "Complex": "cuComplex.h",
    "std::complex": "complex",
}


class _Entry(NamedTuple):
    architecture: int
    is_ptx: bool
    header: bytes
    image: bytes


class Precompiled:
    def __init__(self, source: Source, target: str, threads: Executor) -> None:
        self._source, self._target, self._threads = source, target, threads
        self.ptx = ""
        try:
            self.image = self._for_target()
            self.cubin = Cubin(self.image)
        except (struct.error, ValueError, IndexError):
            raise CompileError(
                f"{source.path} is damaged, or is no cubin, fatbin or PTX in UTF-8."
            ) from None

    def chosen(self) -> str:
        wanted, names = self._source.kernel, {s: kernel_name(s) for s in self.cubin.kernels}
        found = [
            symbol
            for symbol, name in names.items()
            if wanted is None or wanted.replace(" ", "") in (symbol, name.replace(" ", ""))
        ]
        if len(found) != 1:
            problem = f"has no single kernel {wanted!r}" if wanted else "needs a kernel's name"
            raise CompileError(f"{self._source.path} {problem}. {listing([*names.values()], [])}")
        return found[0]

    def binary(self) -> Binary:
        symbol = self.chosen()
        info = self.describe(symbol)
        if self._source.signature is not None:
            info = replace(info, parameters=self._declared(info, self._source.signature))
        return Binary(info, symbol, self.image)

    def describe(self, symbol: str) -> KernelInfo:
        cubin = self.cubin
        traits = {
            "thread_axes": "xyz",
            "block_axes": "xyz",
            "block_sensitive": cubin.is_block_sensitive(symbol),
            "prints": "vprintf" in cubin.symbols,
        }
        if symbol in (ptx := Ptx(self.ptx)).entries:
            traits = ptx.reach(symbol).traits()
        return KernelInfo(
            name=kernel_name(symbol),
            parameters=tuple(Field("", at, _opaque(size)) for at, size in cubin.parameters(symbol)),
            spilled_bytes=0,
            variables=tuple(
                Variable(demangled(g.symbol), g.symbol, _opaque(g.size), g.constant, used=True)
                for g in cubin.globals
                if g.size and not g.symbol.startswith(("$", "__"))
            ),
            **cubin.resources(symbol),
            **traits,  # type: ignore[arg-type]
        )

    def _declared(self, info: KernelInfo, signature: str) -> tuple[Field, ...]:
        signature = TOKEN.sub(lambda token: " " if token["comment"] else token[0], signature)
        types, semicolon, parameters = signature.rstrip(";{ \t\r\n").rpartition(";")
        if prototype := _PROTOTYPE.fullmatch(parameters):
            parameters = prototype[1]
        headers = [header for word, header in _HEADERS_FOR_TYPES.items() if word in signature]
        text = "".join(f"#include <{header}>\n" for header in headers)
        text += f"{types}{semicolon}\n#define PARAMETERS {' '.join(parameters.split())}\n"
        text += (toolkit.OWN_HEADERS / "declared.cu").read_text()
        source = Source("signature", {"signature": text}, "declared")
        unit = compile_unit(source, self._target, self._threads)
        declared = unit.describe(unit.output.symbol).parameters
        given, actual = ([field.type.size for field in f] for f in (declared, info.parameters))
        if given != actual:
            raise CompileError(
                f"The signature does not fit {info.name} in {self._source.path}: it declares "
                f"parameters of {given} bytes, and the binary takes {actual}."
            )
        return tuple(
            replace(d, offset=p.offset) for d, p in zip(declared, info.parameters, strict=True)
        )

    def _for_target(self) -> bytes:
        code, path = self._source.binary, self._source.path
        if code.startswith(_ELF):
            entries = [_Entry(Cubin(code).architecture, False, b"", code)]
        elif code.startswith(_FATBIN):
            entries = list(_fatbin_entries(code))
        else:
            self.ptx = code.decode("utf-8-sig").rstrip("\0")
            return self._assemble()
        card = int(self._target.removeprefix("sm_"))
        old_enough = sorted((e for e in entries if e.architecture <= card), reverse=True)
        cubins = [e for e in old_enough if not e.is_ptx and e.architecture // 10 == card // 10]
        for entry in cubins:
            if entry.image.startswith(_ELF):
                cubin = Cubin(entry.image)
                if entry.architecture == card or not _FOR_ONE_CARD.search(entry.image):
                    return entry.image if cubin.is_linked else self._link(entry.image)
        # nvJitLink would prefer a compressed cubin, and then leave its kernels out.
        if ptx := b"".join(e.header + e.image for e in old_enough if e.is_ptx):
            return self._link(code[:6] + struct.pack("<HQ", 16, len(ptx)) + ptx)
        if not all(entry.image.startswith(_ELF) for entry in cubins):
            raise CompileError(f"{path} is compressed. Build it with --compress-mode=none.")
        held = ", ".join(
            sorted({f"sm_{e.architecture}{' alone' * (e in cubins)}" for e in entries})
        )
        raise CompileError(
            f"{path} was built for {held}, and the card is {self._target}. "
            f"Build it with -arch={self._target}, or pass its source or PTX."
        )

    def _assemble(self) -> bytes:
        path = self._source.path
        if not (header := re.search(r"\.version\s+([\d.]+).*?\.target\s+sm_(\d+)", self.ptx, re.S)):
            raise ValueError
        if int(header[2]) > int(self._target.removeprefix("sm_")):
            raise CompileError(f"{path} is PTX for sm_{header[2]}, and the card is {self._target}.")
        return nvrtc.assemble(path, self.ptx, self._target)

    def _link(self, code: bytes) -> bytes:
        libraries = [toolkit.device_runtime()] if b"LaunchDevice" in code else []
        return nvrtc.link(self._source.path, code, self._target, libraries)


def _opaque(size: int) -> Type:
    return Type(Kind.OPAQUE, f"<{size} bytes>", size)


def _fatbin_entries(fatbin: bytes) -> Iterator[_Entry]:
    position, size = struct.unpack_from("<6xHQ", fatbin)
    end = position + size
    while position < end:
        kind, header, payload, architecture = _FATBIN_ENTRY.unpack_from(fatbin, position)
        start = position + header
        if not header or start + payload > len(fatbin):
            raise ValueError
        image = fatbin[start : start + payload]
        yield _Entry(architecture, kind == _PTX_ENTRY, fatbin[position:start], image)
        position = start + payload
