"""One source, compiled: as it is where NVRTC takes it, and else without its host code."""

import re
from concurrent.futures import Executor
from dataclasses import dataclass

from gpusched.errors import CompileError
from gpusched.protocol.kernels import Field, KernelInfo, Kind, Source, Type, Variable
from gpusched_worker.compiler import nvrtc, toolkit
from gpusched_worker.compiler.cubin import Cubin, Global
from gpusched_worker.compiler.names import demangled, kernel_name
from gpusched_worker.compiler.prune import Program
from gpusched_worker.compiler.ptx import Ptx
from gpusched_worker.compiler.signature import DebugInfo
from gpusched_worker.compiler.tokens import has_token

_NAME_FILE = "__nv_name_map"  # where NVRTC places its complaints about the kernel's name
_DEVICE_RUNTIME = (
    r"<<<|cuda(Malloc|Free|Mem(cpy|set)\w*Async|GetLastError|Stream(Create|Destroy)\w*)"
)
_FIRST_ERROR = re.compile(r"^(.*?)\(\d+\): (?:catastrophic )?error: (.*)", re.MULTILINE)


@dataclass(frozen=True)
class Unit:
    files: dict[str, str]  # as they were compiled
    output: nvrtc.Output
    image: bytes
    cubin: Cubin
    ptx: Ptx
    debug: DebugInfo

    def describe(self, symbol: str) -> KernelInfo:
        if symbol not in self.ptx.entries:
            raise CompileError(f"{demangled(symbol)} is no __global__ function.")
        name, code = kernel_name(symbol), self.ptx.reach(symbol)
        declared, placed = self.debug.parameters(symbol), self.cubin.parameters(symbol)
        if [held.size for _, held in declared] != [size for _, size in placed]:
            raise CompileError(
                f"{name} has a parameter that cannot be passed from Python, such as a reference."
            )
        if managed := code.words & self.ptx.managed:
            raise CompileError(
                f"{name} uses the __managed__ variable {demangled(min(managed))}, which no host "
                "code here could share. Declare it __device__, or pass it as an array."
            )
        spills = re.search(
            rf"properties for {re.escape(symbol)}\n.*?(\d+) bytes spill stores", self.output.log
        )
        variables = (
            Variable(demangled(g.symbol), g.symbol, held, g.constant, g.symbol in code.words)
            for g in self.cubin.globals
            if (held := self.debug.variable(g.symbol) or _function_static(g)) and not held.const
        )
        return KernelInfo(
            name=name,
            parameters=tuple(
                Field(parameter, offset, held)
                for (parameter, held), (offset, _) in zip(declared, placed, strict=True)
            ),
            spilled_bytes=int(spills[1]) if spills else 0,
            variables=tuple(variables),
            **self.cubin.resources(symbol),
            **code.traits(),
        )


def _function_static(found: Global) -> Type | None:
    """Debug information leaves these out, and they too must start each job afresh."""
    is_one = found.symbol.startswith("_ZZ") and not found.constant
    return Type(Kind.OPAQUE, "static", found.size) if is_one else None


def compile_unit(source: Source, target: str, threads: Executor) -> Unit:
    try:
        return _attempt(source, source.files, target, threads, whole_file=False)
    except CompileError:
        program = Program(source)
    try:
        return _attempt(source, program.pruned(source.kernel), target, threads, whole_file=True)
    except CompileError as error:
        first = _FIRST_ERROR.search(str(error))
        if not first or _NAME_FILE not in first[1]:
            raise CompileError(_with_advice(str(error))) from None
    everything = Source(source.path, source.files, None, source.options)
    names = [kernel_name(entry) for entry in compile_unit(everything, target, threads).ptx.entries]
    raise CompileError(
        f"{source.path} has no kernel {source.kernel!r}: {first[2]}. "
        + listing(names, program.templates())
    )


def listing(kernels: list[str], templates: list[str]) -> str:
    names = sorted(kernels) + [f"{name}<...>" for name in templates]
    return f"Its kernels are: {', '.join(names)}." if names else "It has no __global__ function."


def _with_advice(log: str) -> str:
    if "could not open source file" in log or "cannot open source file" in log:
        return (
            f"{log}\nGive the folder that holds the header in include_dirs. A folder that also "
            "holds cuda_runtime.h is taken for NVIDIA's, and left out."
        )
    return log


def _attempt(
    source: Source, files: dict[str, str], target: str, threads: Executor, *, whole_file: bool
) -> Unit:
    wanted = {name: toolkit.stand_in(name) for name in toolkit.included(files)}
    stand_ins = {name: text for name, text in wanted.items() if text is not None}
    options = ["--device-int128", "--disable-warnings", *source.options]
    if whole_file or stand_ins:
        options.append(f"--pre-include={toolkit.OWN_HEADERS / 'gpusched_prelude.h'}")
    if whole_file:
        options.append("--device-as-default-execution-space")
    if is_linked := any(has_token(text, _DEVICE_RUNTIME) for text in files.values()):
        options.append("--relocatable-device-code=true")

    def start(*more: str) -> nvrtc.Output:
        return nvrtc.compile_files(source.path, files | stand_ins, source.kernel, [*options, *more])

    # Only debug information holds types and names, and only optimised code is worth running.
    debugging = [] if {"-G", "--device-debug"} & set(options) else ["-G"]
    described = threads.submit(start, f"-arch={target.replace('sm', 'compute')}", *debugging)
    optimised = threads.submit(start, f"-arch={target}", "-Xptxas=-v")
    described.exception()
    output = optimised.result()
    image = output.cubin
    if is_linked:
        image = nvrtc.link(source.path, image, target, [toolkit.device_runtime()])
    debug = DebugInfo(described.result().ptx)
    return Unit(files, output, image, Cubin(image), Ptx(output.ptx), debug)
