"""The compiler's two services: build a kernel for a device, and report on a source."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from gpusched.errors import CompileError
from gpusched.protocol.kernels import CPU_TARGET, Binary, Footprint, Inspection, Source
from gpusched.sandbox import confine_thread
from gpusched_worker.compiler import nvrtc, occupancy, sharding, toolkit
from gpusched_worker.compiler.binaries import Precompiled
from gpusched_worker.compiler.cache import Cache, digest
from gpusched_worker.compiler.footprint import footprint
from gpusched_worker.compiler.names import kernel_name
from gpusched_worker.compiler.options import checked_options
from gpusched_worker.compiler.prune import Program
from gpusched_worker.compiler.ptx import Ptx
from gpusched_worker.compiler.unit import Unit, compile_unit, listing
from gpusched_worker.cpu import build as cpu_build

_CPU_POSES_AS = "sm_75"
_NEED_CUDA_12 = ("sm_60", "sm_61", "sm_70")


class Compiler:
    def __init__(self, cache_folder: Path, cache_bytes: int) -> None:
        self._cache = Cache(cache_folder, cache_bytes)
        nvrtc_path = toolkit.library("nvrtc")
        self._architectures = nvrtc.architectures()
        readable = [*toolkit.header_folders(), str(toolkit.OWN_HEADERS)]
        readable += map(str, Path(nvrtc_path).parent.glob("libnvrtc*"))
        self._threads = ThreadPoolExecutor(2, "nvrtc", confine_thread, (readable,))
        self._version = _fingerprint(nvrtc_path)

    def warm_up(self) -> None:
        """NVRTC's first compile takes four times as long as its second."""
        source = Source("warm.cu", {"warm.cu": "__global__ void warm(int* p) { *p = 1; }"})
        compile_unit(source, _CPU_POSES_AS, self._threads)

    def build(self, source: Source, target: str) -> Binary:
        source = replace(source, options=checked_options(source.options))
        host_compiler = cpu_build.fingerprint() if target == CPU_TARGET else None
        key = digest(source, target, self._version, host_compiler)
        if not (binary := self._cache.get(key)):
            binary = self._build(source, target)
            self._cache.put(key, binary)
        return binary

    def inspect(self, source: Source, target: str) -> Inspection:
        source = replace(source, options=checked_options(source.options))
        self._check_target(target)
        templates: list[str] = []
        if source.binary:
            found = Precompiled(source, target, self._threads)
            symbols = [found.chosen()] if source.kernel else found.cubin.kernels
            kernels, ptx = [found.describe(symbol) for symbol in symbols], found.ptx
        else:
            unit = compile_unit(source, target, self._threads)
            symbols = [unit.output.symbol] if source.kernel else unit.ptx.entries
            kernels, ptx = [unit.describe(symbol) for symbol in symbols], unit.output.ptx
            templates = [] if source.kernel else Program(source).templates()
        reports = tuple(occupancy.report(info, target, self._threads) for info in kernels)
        return Inspection(target, reports, tuple(templates), ptx)

    def _check_target(self, target: str) -> None:
        if target not in self._architectures:
            major, minor = nvrtc.version()
            advice = " For that card: pip install 'gpusched[cu12]'" * (target in _NEED_CUDA_12)
            raise CompileError(
                f"NVRTC {major}.{minor} compiles for {', '.join(self._architectures)}, "
                f"and not for {target}.{advice}"
            )

    def _build(self, source: Source, target: str) -> Binary:
        architecture = _CPU_POSES_AS if target == CPU_TARGET else target
        self._check_target(architecture)
        if source.binary and target == CPU_TARGET:
            raise CompileError(f"The CPU device cannot run {source.path}: a binary needs a card.")
        if source.binary:
            found = Precompiled(source, target, self._threads)
            return _in_form(source, found.binary(), Ptx(found.ptx), target)
        unit = compile_unit(source, architecture, self._threads)
        symbol = unit.output.symbol or _only_kernel(source, unit)
        binary = _in_form(
            source, Binary(unit.describe(symbol), symbol, unit.image), unit.ptx, target
        )
        if target != CPU_TARGET:
            return binary
        named = replace(source, kernel=source.kernel or binary.info.name)
        pruned = Program(source).pruned(named.kernel)
        versions = [pruned] if pruned == unit.files else [unit.files, pruned]
        return cpu_build.build(named, versions, binary.info, unit.ptx.reach(symbol))


def _in_form(source: Source, whole: Binary, ptx: Ptx, target: str) -> Binary:
    if source.form == "whole":
        return whole
    if whole.symbol in ptx.entries:
        found = footprint(ptx, whole.symbol, whole.info)
    else:
        found = Footprint("it is a binary with no PTX to rewrite. Pass its source or its PTX")
    binary = replace(whole, info=replace(whole.info, footprint=found))
    if not found.obstacle and target != CPU_TARGET:
        image = sharding.assemble(source.path, ptx, whole, target, source.form == "checked")
        binary = replace(binary, image=image)
    return binary


def _only_kernel(source: Source, unit: Unit) -> str:
    entries, templates = unit.ptx.entries, Program(source).templates()
    if len(entries) == 1 and (not templates or "<" in kernel_name(entries[0])):
        return entries[0]
    names = [kernel_name(entry) for entry in entries]
    advice = (
        f"Name the kernel to take from {source.path}." if names or templates else source.path + ":"
    )
    raise CompileError(f"{advice} {listing(names, templates)}")


def _fingerprint(nvrtc_path: str) -> str:
    """Changes with NVRTC, NVIDIA's headers and the code here."""
    package = Path(__file__).parent.parent
    own = sorted(path for end in ("py", "h", "cu", "ptx") for path in package.rglob(f"*.{end}"))
    installed = [
        (path, os.stat(path).st_mtime_ns) for path in (nvrtc_path, *toolkit.header_folders())
    ]
    return digest(nvrtc.version(), installed, [path.read_bytes() for path in own])
