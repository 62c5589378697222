"""Compiles a kernel for the CPU device, with the host's C++ compiler."""

import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from gpusched.errors import CompileError
from gpusched.protocol.kernels import Binary, KernelInfo, Kind, Source, Type
from gpusched.sandbox import confine_thread
from gpusched_worker.compiler import nvrtc, toolkit
from gpusched_worker.compiler.ptx import KernelCode
from gpusched_worker.compiler.tokens import has_token

_OWN_HEADERS = Path(__file__).parent / "include"
_SYSTEM = ("/usr", "/lib", "/lib64", "/bin", "/etc/ld.so.cache")
_OTHER_TYPES = "a parameter whose type has another size for g++ than for a card"
_FLAGS = (
    *("-std=gnu++17", "-O2", "-shared", "-fPIC", "-fwhole-program", "-w", "-fpermissive", "-pipe"),
    *("-fno-strict-aliasing", "-fwrapv", "-fno-math-errno", "-fsigned-char"),
    *("-fno-gnu-unique", "-fcf-protection=none", "-U_FORTIFY_SOURCE", "-fno-threadsafe-statics"),
    *("-fmax-errors=3", "-Wl,-z,defs", "-s"),
)
_CHECK_FLAGS = (  # each access calls a hook in gpusched_shards.h; -Wp leaves out the real library
    *("-DGPUSCHED_CHECKED", "-Wp,-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"),
    *("-fno-builtin-memcpy", "-fno-builtin-memset", "-fno-tree-loop-distribute-patterns"),
    "-Wl,--wrap=memcpy,--wrap=memset",
)
# What the preprocessor cannot do for us. Each keeps the lines where they were.
_REWRITES = (
    (
        r"(?:extern\b([^;{}()#]*?(?:__align__\(.*?\))?\s*)__shared__|__shared__(\s+)extern)\b"
        r"([^;\[]*?)(\w+)\s*(\[\s*\][^;]*);",
        r"static\1\2\3(&\4)\5 = gpusched::DynamicShared{};",
    ),
    (r"\b(?:asm|__asm__|__asm)\b(\s*)(?:volatile|__volatile__)?(\s*)\(", r"GPUSCHED_PTX\1\2("),
    (r"\b__CUDA_ARCH__\b", "GPUSCHED_ARCH"),  # NVIDIA's headers must see a host compile
    (r"\b__CUDACC(_RTC)?__\b", "GPUSCHED_ARCH"),
    (r"\b__CUDACC_VER_(MAJOR|MINOR)__\b", r"GPUSCHED_\1"),
    (r"\b__(GNUC|GNUG|linux|unix|x86_64|amd64|aarch64|SSE\w*|ARM_NEON)__\b", r"GPUSCHED_NO_\1"),
    (r"\b(u?int)_fast(16|32)_t\b", r"\1\2_t"),  # as wide as on a card
    (r"\bclock(?=\s*\(\s*\))", "clock64"),  # the C library's counts something else
    (r"\b__noinline__\b", "GPUSCHED_NOINLINE"),  # the standard library uses this word
    (r"\btypedef[ \t]+(?:unsigned |signed )?long long(?: int)?[ \t]+u?int64_t[ \t]*;", ""),
)


def _host_compiler() -> Path:
    if not (found := shutil.which("g++")):
        raise CompileError("The CPU device needs the C++ compiler g++. Install it: apt install g++")
    return Path(found)


def fingerprint() -> tuple[str, int]:
    compiler = _host_compiler().resolve()
    return str(compiler), compiler.stat().st_mtime_ns


def build(
    source: Source, versions: list[dict[str, str]], info: KernelInfo, code: KernelCode
) -> Binary:
    """`versions` holds the source's files in the forms to try, the most pruned last."""
    if unfaithful := _unfaithful(info, code, "\n".join(versions[-1].values())):
        raise CompileError(f"The CPU device cannot run {info.name}: it uses {unfaithful}.")
    info = replace(info, variables=tuple(v for v in info.variables if "(" not in v.name))
    for files in versions:
        with tempfile.TemporaryDirectory(prefix="gpusched-") as folder:
            _write(Path(folder), replace(source, files=files), info)
            if not (error := _compile(folder, source)):
                return Binary(info, "gpusched_launch", Path(folder, "kernel.so").read_bytes())
    for known in ("inline PTX", _OTHER_TYPES):
        if known in error:
            raise CompileError(f"The CPU device cannot run {info.name}: it uses {known}.")
    raise CompileError(
        f"The CPU device cannot run {info.name}: it uses something that only a card has.\n" + error
    )


def _unfaithful(info: KernelInfo, code: KernelCode, text: str) -> str | None:
    statics = [v.name.rpartition("::")[2] for v in info.variables if v.used and "(" in v.name]
    features = {
        "textures": re.search(r"\b(tex|tld4|txq|suld|sust)\.", code.text),
        "tensor cores": re.search(r"\b(wmma|mma|wgmma)\.", code.text),
        "a grid-wide barrier": code.has_grid_barrier,
        "dynamic parallelism": code.launches_kernels,
        "CUB": "<cub/" in text and has_token(text, "cub"),
        "volatile shared memory that counts on a warp's lockstep": code.assumes_lockstep,
        "a static variable in a function": any(
            re.search(rf"\bstatic\b((?!const)[^;=(])*\b{re.escape(name)}\b", text)
            for name in statics
        ),
    }
    return next((feature for feature, is_used in features.items() if is_used), None)


def _write(folder: Path, source: Source, info: KernelInfo) -> None:
    local = {path: f"source{index}.h" for index, path in enumerate(source.files)}
    for path, text in source.files.items():
        for pattern, replacement in _REWRITES:
            text = re.sub(pattern, replacement, text)
        text = toolkit.INCLUDE.sub(lambda match: _include(match, local), text)
        quoted = path.replace("\\", "\\\\").replace('"', '\\"')
        (folder / local[path]).write_text(f'#line 1 "{quoted}"\n{text}\n')
    addresses = ", ".join(f"(void*)&{variable.name}" for variable in info.variables)
    sizes = (size for field in info.parameters for size in _sizes(field.type))
    (folder / "main.cpp").write_text(
        f'#include <gpusched_cpu.h>\n#include "{local[source.path]}"\n'
        f"GPUSCHED_EXPORT(({source.kernel}), {addresses})\n"
        f"static_assert(gpusched::has_sizes<{', '.join(map(str, sizes))}>(&({source.kernel})), "
        f'"{_OTHER_TYPES}");\n'
    )


def _sizes(held: Type) -> tuple[int, int]:
    """Its own, and that of what it points to."""
    return held.size, held.element.size if held.kind == Kind.POINTER and held.element else 0


def _include(directive: re.Match[str], local: dict[str, str]) -> str:
    if directive[2] in local:
        return f'{directive[1]}"{local[directive[2]]}"'
    is_skipped = directive[1].startswith("#") and toolkit.is_for_host_code(directive[2])
    return "" if is_skipped else directive[0]


def _compile(folder: str, source: Source) -> str:
    """The compiler's complaints, which are empty where it succeeds."""
    compiler, headers = _host_compiler(), [str(_OWN_HEADERS), *toolkit.header_folders()]
    command = [
        str(compiler),
        *_FLAGS,
        *(_CHECK_FLAGS if source.form == "checked" else ()),
        *"-DGPUSCHED_MAJOR={} -DGPUSCHED_MINOR={}".format(*nvrtc.version()).split(),
        *(f"-I{path}" for path in headers),
        "main.cpp",
        "-okernel.so",
    ]
    for option in source.options:
        if re.match(r"-[DU]|--?std=c\+\+2", option):
            command.append(option.replace("--std", "-std"))
    readable = [*_SYSTEM, *headers, str(compiler.resolve().parent.parent)]
    with ThreadPoolExecutor(1, "g++", confine_thread, (readable, [folder])) as thread:
        done = thread.submit(
            subprocess.run,
            command,
            cwd=folder,
            env=os.environ | {"TMPDIR": folder, "LC_ALL": "C"},
            capture_output=True,
        ).result()
    if not done.returncode:
        return ""
    lines = done.stderr.decode(errors="replace").splitlines()
    return (
        "\n".join([line for line in lines if "error" in line or "undefined" in line][:6])
        or "g++ failed"
    )
