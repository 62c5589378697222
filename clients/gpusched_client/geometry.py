"""Grids and blocks: choosing them, and saying why one cannot launch."""

import operator
from math import prod
from typing import Any

from gpusched.errors import LaunchError
from gpusched.protocol.devices import (
    WARP,
    DeviceStatus,
    Dim3,
    Limits,
    most_threads,
    threads_by_registers,
)
from gpusched.protocol.kernels import KernelInfo

_BLOCK_SIZES = (256, 128, 512, 64, 1024, 32)  # by preference, where occupancy is equal


def as_dim3(value: Any, what: str, least: int) -> Dim3:
    try:
        extents = [*map(operator.index, value if isinstance(value, tuple | list) else [value])]
    except TypeError:
        extents = []
    if not 1 <= len(extents) <= 3 or min(extents) < least:
        raise LaunchError(
            f"The {what} is {value!r:.80}. It must be one to three whole numbers from {least} up."
        )
    x, y, z = (*extents, 1, 1)[:3]
    return x, y, z


def whole_number(option: str, value: Any, most: int) -> int:
    if not hasattr(value, "__index__") or not 0 <= operator.index(value) <= most:
        raise LaunchError(f"{option}={value!r:.40} must be a whole number from 0 to {most:,}.")
    return operator.index(value)


def why_not(
    info: KernelInfo, device: DeviceStatus, grid: Dim3, block: Dim3, shared: int
) -> str | None:
    limits, threads, name = device.limits, prod(block), info.name
    for what, extents, most in (("grid", grid, limits.grid), ("block", block, limits.block)):
        for axis, extent, limit in zip("xyz", extents, most, strict=True):
            if extent > limit:
                advice = (
                    "Use a smaller block." if what == "block" else "Use larger blocks, or loop."
                )
                return (
                    f"The {what} of {name} is {extent:,} along {axis}, and {device.name} allows "
                    f"{limit:,}. {advice}"
                )
    if threads > (most_allowed := most_threads(info, limits)):
        if most_allowed == info.launch_bound:
            cause = "declares __launch_bounds__"
        elif most_allowed == limits.threads_per_block:
            cause = "is bound by the limit for every kernel"
        else:
            total = limits.registers_per_block
            cause = f"needs {info.registers} registers a thread, of {total:,} a block"
        return (
            f"{name} {cause}, so a block of {threads:,} threads does not fit on {device.name}. "
            f"Use at most {most_allowed:,} threads, or let .over() choose."
        )
    if info.static_shared + shared > limits.shared_per_block:
        return (
            f"{name} asks for {shared:,} bytes of dynamic shared memory beside "
            f"{info.static_shared:,} of static, and {device.name} allows "
            f"{limits.shared_per_block:,} a block. Use smaller tiles."
        )
    return None


def cover(info: KernelInfo, limits: Limits, shape: Any, block: Any) -> tuple[Dim3, Dim3]:
    """A grid and a block with at least one thread for each element."""
    in_order = shape[::-1] if isinstance(shape, tuple | list) else shape
    extents = as_dim3(in_order, "shape", least=0)
    for axis, extent in zip("xyz", extents, strict=True):
        if extent > 1 and 0 not in extents and axis not in info.thread_axes + info.block_axes:
            raise LaunchError(
                f"The shape {shape} is {extent:,} long along {axis}, but {info.name} never reads "
                f"threadIdx.{axis} or blockIdx.{axis}. A shape's last axis is x. For a kernel with "
                "one flat index, give the number of elements."
            )
    if block is not None:
        chosen = as_dim3(block, "block", least=1)
    elif info.block_sensitive:
        raise LaunchError(
            f"{info.name} uses shared memory or barriers, so its result may depend on the block's "
            "size. Give the one that it was written for: .over(shape, block=...)."
        )
    else:
        chosen = _choose_block(info, limits, extents)
    x, y, z = (-(-extent // threads) for extent, threads in zip(extents, chosen, strict=True))
    return (x, y, z), chosen


def _best_size(info: KernelInfo, limits: Limits) -> int:
    most = most_threads(info, limits)
    resident = min(limits.threads_per_processor, threads_by_registers(info, limits))
    fitting = [size for size in _BLOCK_SIZES if size <= most] or [most]
    return max(fitting, key=lambda size: min(resident // size, 16) * size)


def _choose_block(info: KernelInfo, limits: Limits, extents: Dim3) -> Dim3:
    room = _best_size(info, limits)
    block, free = [1, 1, 1], []
    for index, (axis, extent) in enumerate(zip("xyz", extents, strict=True)):
        if axis in info.thread_axes and axis not in info.block_axes:
            block[index] = max(extent, 1)  # a second block would repeat the first
        elif axis in info.thread_axes:
            free.append(index)

    def widen(index: int, up_to: int) -> None:
        while (
            index in free
            and block[index] < min(up_to, limits.block[index])
            and 2 * prod(block) <= room
        ):
            block[index] *= 2

    for index in (1, 2):  # whatever it takes to keep the grid within its limits
        widen(index, -(-extents[index] // limits.grid[index]))
    widen(0, min(WARP, extents[0]) if prod(extents[1:]) > 1 else WARP)
    for index in (1, 2, 0):
        widen(index, extents[index])
    return block[0], block[1], block[2]
