"""Jobs of many kinds that nothing was tuned on. Each kernel takes its arguments, `out` and `n`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.work import Array

_INDEX = "size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;"
_BODY = np.dtype([("x", "f4"), ("y", "f4"), ("mass", "f8")], align=True)


class Job(NamedTuple):
    source: str
    arguments: dict[str, Any]
    expected: Callable[[], Array]
    n: int


def _source(parameters: str, value: str, before: str = "") -> str:
    signature = f"{parameters}float* out, size_t n"
    body = f"{_INDEX} if (i < n) out[i] = {value};"
    return f'{before} extern "C" __global__ void k({signature}) {{ {body} }}'


def _values(n: int) -> Array:
    return np.resize(np.arange(min(n, 8191), dtype=np.float32), n)


def _plus(x: Array, number: int = 1) -> Job:
    source = _source("const float* x, ", f"x[i] + {number}")
    return Job(source, {"x": x}, lambda: (x + number).ravel(), x.size)


def _arrays(count: int, n: int) -> Job:
    arrays = {f"a{i}": _values(n) + i for i in range(count)}
    parameters = "".join(f"const float* {name}, " for name in arrays)
    source = _source(parameters, " + ".join(["0", *(f"{name}[i]" for name in arrays)]))
    return Job(source, arrays, lambda: sum(arrays.values(), np.zeros(n)), n)


def _scalars(count: int, n: int) -> Job:
    numbers = {f"s{i}": np.float32(i) for i in range(count)}
    source = _source("".join(f"float {name}, " for name in numbers), " + ".join(numbers))
    return Job(source, numbers, lambda: np.full(n, sum(numbers.values())), n)


def _structs(n: int) -> Job:
    bodies, pull = np.zeros(n, _BODY), np.array((2, 3, 4), _BODY)[()]
    bodies["x"] = bodies["mass"] = _values(n)
    source = _source(
        "const Body* b, Body pull, ",
        "b[i].x * pull.y + b[i].mass",
        "struct Body { float x, y; double mass; };",
    )
    return Job(source, {"b": bodies, "pull": pull}, lambda: 4 * _values(n), n)


def _sizes(least: int, most: int, count: int) -> list[Job]:
    return [_plus(_values(n)) for n in np.random.default_rng(0).integers(least, most, count)]


CASES: dict[str, Callable[[], list[Job]]] = {
    "4 B": lambda: [_plus(_values(1))],
    "67 KB": lambda: [_plus(_values(16_777))],
    "670 KB": lambda: [_plus(_values(167_777))],
    "6.7 MB": lambda: [_plus(_values(1_677_777))],
    "67 MB": lambda: [_plus(_values(16_777_777))],
    "Strided, 40 KB": lambda: [_plus(_values(30_003)[::3])],
    "Strided, 40 MB": lambda: [_plus(_values(30_000_003)[::3])],
    "Transposed, 36 MB": lambda: [_plus(_values(3001 * 2999).reshape(3001, 2999).T)],
    "Big-endian, 40 KB": lambda: [_plus(_values(10_001).astype(">f4"))],
    "Big-endian, 40 MB": lambda: [_plus(_values(10_000_001).astype(">f4"))],
    "No input": lambda: [_arrays(0, 999)],
    "28 arrays of 4 KB": lambda: [_arrays(28, 999)],
    "28 arrays of 400 KB": lambda: [_arrays(28, 99_999)],
    "28 scalars": lambda: [_scalars(28, 999)],
    "Structs, 160 KB": lambda: [_structs(9999)],
    "A new size each job, to 40 KB": lambda: _sizes(1, 10_000, 1000),
    "A new size each job, to 4 MB": lambda: _sizes(1, 1_000_000, 100),
    "500 kernels in turn": lambda: [_plus(_values(999), number) for number in range(500)],
    "8 GiB": lambda: [_plus(_values(2**31 - 3))],
}
