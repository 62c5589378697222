"""From the words of `gpusched run` to a job, and from its result to files."""

import ast
import os
import re
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

import gpusched_client as gs
from gpusched_cli.options import running_daemon
from gpusched_cli.terminal import say
from gpusched_client.markers import Out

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
    return tuple(map(int, re.split("[x,]", text)))


def read_values(words: list[str]) -> dict[str, Any]:
    return {name: _value(name, text) for name, text in _pairs(words).items()}


def _value(name: str, text: str) -> Any:
    if text.startswith("out:"):
        shape, _, dtype = text.removeprefix("out:").partition(":")
        return gs.out(_numbers(shape), dtype or None)
    if text.endswith(".npy"):
        try:
            with Path(text).expanduser().open("rb") as file:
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


def output_paths(kernel: gs.Kernel, words: list[str]) -> dict[str, Path]:
    """Checked before the kernel runs, so that its work is not lost."""
    paths = {name: Path(text).expanduser() for name, text in _pairs(words).items()}
    pointees = dict(
        zip(kernel.binder.names, (f.type.element for f in kernel.info.parameters), strict=True)
    )
    for name, path in paths.items():
        if name not in pointees or (pointees[name] and pointees[name].const):  # type: ignore[union-attr]
            raise gs.ArgumentError(
                f"--save names {name}, which is no output of {kernel.info.signature}."
            )
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise gs.ArgumentError(f"{path} cannot be written.")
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
    arrays = [value for value in values.values() if isinstance(value, Out | np.ndarray)]
    # One small output, such as a sum, says nothing about how many threads its inputs need.
    if len({array.shape for array in arrays}) != 1:
        raise gs.LaunchError(
            "The arrays have no one shape to cover. Give --over, or --grid and --block."
        )
    shape = arrays[0].shape
    is_flat = not {"y", "z"} & set(kernel.info.thread_axes + kernel.info.block_axes)
    return kernel.over(prod(shape) if is_flat else shape, threads, shared)


def report(result: gs.Result, paths: dict[str, Path]) -> None:
    if result.stdout:
        say(result.stdout.removesuffix("\n"))
    for name in result.keys():  # noqa: SIM118
        path, array = paths.get(name, Path(f"{name}.out.npy")), result[name]
        if isinstance(array, list):
            array = np.concatenate([piece.ravel() for piece in array] or [[]])
        try:
            with path.open("wb") as file:
                np.save(file, array)
        except OSError as error:
            raise gs.Error(f"{path} cannot be written: {error.strerror}.") from None
        say(f"{name}: {array.dtype} {array.shape} saved to {path}")
    say(repr(result))
