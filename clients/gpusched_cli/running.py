"""From the words of `gpusched run` to a job, and from its result to files."""

import ast
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

import gpusched_client as gs
from gpusched.protocol.kernels import Kind, Type
from gpusched_cli.options import running_daemon
from gpusched_cli.saving import replacing, write_array
from gpusched_cli.terminal import say
from gpusched_client.dtypes import Mismatch, dtype_of
from gpusched_client.markers import Out
from gpusched_client.values import from_list

_WORDS = {
    "true": True,
    "false": False,
    "null": None,
    "nullptr": None,
    "inf": np.inf,
    "-inf": -np.inf,
    "nan": np.nan,
}


def open_client(device: str | None) -> gs.Client:
    return (running_daemon(None) if device is None else None) or gs.local(device)


def _pairs(words: list[str]) -> dict[str, str]:
    pairs = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals or name in pairs:
            raise gs.ArgumentError(
                f"{name} is given twice." if equals else f"{word!r} is not name=value."
            )
        pairs[name] = text
    return pairs


def _numbers(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d{1,18}([x,]\d{1,18})*", text):
        raise gs.ArgumentError(f"{text!r} is no size. Write it as 1024 or 1080x1920.")
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text):
        whole, axes = text.replace(",", ""), text.replace(",", "x")
        raise gs.ArgumentError(f"{text} may be one number or several. Write {whole} or {axes}.")
    return tuple(map(int, re.split("[x,]", text)))


def read_values(words: list[str]) -> dict[str, Any]:
    return {name: _value(name, text) for name, text in _pairs(words).items()}


def _value(name: str, text: str) -> Any:
    if text.startswith("out:"):
        shape, _, dtype = text.removeprefix("out:").partition(":")
        return gs.out(_numbers(shape), dtype or None)
    if text.endswith(".npy"):
        try:
            with open(os.path.expanduser(text), "rb") as file:
                return np.lib.format.read_array(file)
        except FileNotFoundError:
            advice = f"For an output, write {name}=out:SHAPE --save {name}={text}"
            raise gs.ArgumentError(f"{text} does not exist. {advice}") from None
        except (OSError, ValueError, EOFError, MemoryError) as error:
            raise gs.ArgumentError(f"{text} cannot be read as a .npy file: {error}") from None
    try:
        return _WORDS[text] if text in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise gs.ArgumentError(
            f"{name}={text} is no number, list, .npy file or out:SHAPE."
        ) from None


def _pointees(kernel: gs.Kernel) -> dict[str, Type]:
    leaves = kernel.info.leaves()
    return {name: t.element for name, _, t in leaves if t.kind == Kind.POINTER and t.element}


def _is_written(pointee: Type) -> bool:
    return not (
        pointee.element if pointee.kind == Kind.POINTER and pointee.element else pointee
    ).const


def read_arguments(kernel: gs.Kernel, words: list[str]) -> dict[str, Any]:
    """float32 stands for bfloat16, as it does in the files that are saved."""
    values = read_values(words)
    for name, pointee in _pointees(kernel).items():
        if pointee.kind == Kind.BFLOAT16 and getattr(values.get(name), "dtype", None) == "f4":
            values[name] = values[name].astype(dtype_of(pointee))
    return values


def _default_path(name: str) -> Path:
    return Path(f"{name}.out.npy")


def output_paths(kernel: gs.Kernel, words: list[str]) -> dict[str, Path]:
    """Checked before the kernel runs, so that its work is not lost."""
    outputs = [name for name, pointee in _pointees(kernel).items() if _is_written(pointee)]
    untyped = [name for name, _, held in kernel.info.leaves() if held.kind == Kind.OPAQUE]
    paths = {name: _default_path(name) for name in outputs}
    for name, text in _pairs(words).items():
        if name not in outputs + untyped:
            raise gs.ArgumentError(
                f"--save names {name}, which is no output of {kernel.info.signature}."
            )
        paths[name] = Path(os.path.expanduser(text))
    taken: dict[str, str] = {}
    for name, path in paths.items():
        if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
            continue  # such as /dev/null
        target = os.path.realpath(path)
        is_kept = os.path.exists(target) and not os.access(target, os.W_OK)
        if (
            is_kept
            or os.path.isdir(target)
            or not os.access(f"{os.path.dirname(target)}/.", os.W_OK)
        ):
            raise gs.ArgumentError(
                f"{path} cannot be written. Give another with --save {name}=FILE."
            )
        if (other := taken.setdefault(target, name)) != name:
            raise gs.ArgumentError(f"{other} and {name} would both be saved to {path}.")
    return paths


def size(
    kernel: gs.Kernel,
    values: dict[str, Any],
    over: str | None,
    grid: str | None,
    block: str | None,
    shared: int,
) -> gs.Launch:
    threads = _numbers(block) if block else None
    if grid:
        if over or not threads:
            raise gs.LaunchError("--grid goes with --block, and without --over.")
        return kernel[_numbers(grid), threads, shared]
    if over:
        return kernel.over(_numbers(over), threads, shared)
    pointers = _pointees(kernel)
    shapes = {
        _shape_of(value, pointers[name]) if isinstance(value, list | tuple) else value.shape
        for name, value in values.items()
        if isinstance(value, Out | np.ndarray)
        or (name in pointers and isinstance(value, list | tuple))
    }
    # One small output, such as a sum, says nothing about how many threads its inputs need.
    if len(shapes) != 1:
        raise gs.LaunchError(
            "The arrays have no one shape to cover. Give --over, or --grid and --block."
        )
    shape, used = shapes.pop(), kernel.info.thread_axes + kernel.info.block_axes
    axes = 3 if "z" in used else 2 if "y" in used else 1
    if axes > max(len(shape), 1):
        raise gs.LaunchError(
            f"{kernel.name} counts threads along {axes} axes, and the arrays' shape is {shape}. "
            "Give --over, or --grid and --block."
        )
    return kernel.over(prod(shape) if axes == 1 else shape, threads, shared)


def _shape_of(values: Sequence[Any], pointee: Type) -> tuple[int, ...]:
    """In elements, so the parts of a vector or a struct make no axis."""
    if pointee.kind == Kind.POINTER:
        return (len(values),)
    with suppress(Mismatch):  # the call says what is wrong
        shape, parts = from_list(values, pointee).shape, dtype_of(pointee).shape
        return shape[: -len(parts)] if parts and len(shape) > len(parts) else shape
    return (len(values),)


def report(result: gs.Result, paths: dict[str, Path]) -> None:
    if result.stdout:
        say(result.stdout.removesuffix("\n"))
    for name in result.keys():  # noqa: SIM118
        path, array = paths.get(name, _default_path(name)), result[name]
        if isinstance(array, list):
            array = np.concatenate([piece.ravel() for piece in array] or [[]])
        with replacing(path) as file:
            write_array(file, array)
        say(f"{name}: {array.dtype} {array.shape} saved to {path}")
    say(repr(result))
