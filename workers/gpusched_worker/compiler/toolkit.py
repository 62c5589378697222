"""Where NVIDIA's headers and libraries are, and what stands in for the host's headers."""

import re
from functools import cache
from pathlib import Path

from cuda import pathfinder

OWN_HEADERS = Path(__file__).parent / "include"

# NVRTC has no standard library. libcu++ has the part of it that kernels can use.
_IN_LIBCUDACXX = (
    *("array", "bit", "complex", "concepts", "functional", "initializer_list", "limits"),
    *("numbers", "optional", "span", "tuple", "type_traits", "utility"),
)
_STANDARD = re.compile(
    r"""c?(assert|ctype|errno|fenv|float|inttypes|limits|locale|math|setjmp|signal|stdarg|stdbool
    |stddef|stdalign|stdatomic|stdnoreturn|complex|iso646|tgmath|threads|uchar|wctype
    |stdint|stdio|stdlib|string|time|wchar)(\.h)?
    |algorithm|any|atomic|bitset|charconv|chrono|codecvt|condition_variable|deque|exception
    |execution|filesystem|format|forward_list|fstream|future|iomanip|ios|iosfwd|iostream|istream
    |iterator|list|locale|map|memory|mutex|new|numeric|ostream|queue|random|ranges|ratio|regex|set
    |shared_mutex|sstream|stack|stdexcept|streambuf|string_view|system_error|thread|typeindex
    |typeinfo|unordered_map|unordered_set|valarray|variant|vector""",
    re.VERBOSE,
)
_FOR_HOST_CODE = re.compile(
    r"""(alloca|conio|direct|dirent|dlfcn|err|fcntl|getopt|io|libgen|malloc|memory|mpi|omp|png
    |pthread|Python|sched|semaphore|strings|tchar|unistd|[wW]indows
    |cuda|cudaE?GL|cuda_(runtime|runtime_api|profiler_api|e?gl_interop)|device_(launch_parameters|functions)
    |(math|device_atomic)_functions|sm_\d+_\w+|cu(blas|sparse)(_v2|_api|Lt|Xt|mp)?|cufft(Xt|Mp|w)?
    |cudnn(_(adv|backend|cnn|frontend|graph|ops|version)\w*)?|cusolver([A-Z]\w+|_common)
    |nccl|npp([is](_\w+)?|core|defs)?|nvml|nvrtc|nvToolsExt\w*)\.h
    |(arpa|ATen|bits|boost|c10|EGL|GL|GLES\d?|GLFW|gtest|netinet|nvtx3|opencv2?|pybind11|sys|torch
    |vulkan|X11)/.*
    |thrust/(?!complex\.h|pair\.h|tuple\.h|functional\.h|swap\.h).*|cub/device/.*""",
    re.VERBOSE,
)
INCLUDE = re.compile(r'(#[ \t]*include[ \t]*|__has_include[ \t(]+)[<"]([^<>"\n]+)[>"]')


@cache
def header_folders() -> tuple[str, ...]:
    found = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl", "curand")]
    if not (found[0] and Path(found[0], "crt").is_dir()):  # these come apart from the runtime's
        found.append(pathfinder.find_nvidia_header_directory("nvcc"))
    return tuple(dict.fromkeys(folder for folder in found if folder))


def library(name: str) -> str:
    return str(pathfinder.load_nvidia_dynamic_lib(name).abs_path)


@cache
def device_runtime() -> bytes:
    return Path(pathfinder.find_static_lib("cudadevrt")).read_bytes()


def included(files: dict[str, str]) -> set[str]:
    found = (each for text in files.values() for each in INCLUDE.findall(text))
    return {name for directive, name in found if directive.startswith("#")} - files.keys()


def is_for_host_code(header: str) -> bool:
    """Only known libraries count: an unknown header may hold a macro that the kernel tests."""
    return bool(_FOR_HOST_CODE.fullmatch(header))


def stand_in(header: str) -> str | None:
    """What NVRTC reads in this header's place, if anything."""
    if header == "cub/cub.cuh":
        return (OWN_HEADERS / "cub_collectives.h").read_text()
    if header == "thrust/complex.h":  # which needs iostreams
        return "#include <cuda/std/complex>\nnamespace thrust { using namespace cuda::std; }\n"
    if header in _IN_LIBCUDACXX:
        return f"#include <cuda/std/{header}>\nnamespace std {{ using namespace cuda::std; }}\n"
    return "" if _STANDARD.fullmatch(header) or is_for_host_code(header) else None
