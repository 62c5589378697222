"""Describes and measures each device, through ordinary jobs."""

from collections.abc import Iterator
from concurrent.futures import CancelledError

import numpy as np

import gpusched_client as gs
from gpusched.protocol.devices import DeviceStatus
from gpusched.units import size_text
from gpusched_cli.burning import KERNELS, Burn, WrongBit, filling_grid
from gpusched_cli.doctor.findings import Finding

_LINK_BYTES, _PEAK_SECONDS, _OPERATIONS_A_STEP = 64 << 20, 0.005, 128


def examine(client: gs.Client) -> Iterator[Finding]:
    devices = client.devices()
    has_any = any(device.state != "gone" for device in devices)
    for index, device in enumerate(devices):
        subject = f"device {index}"
        if device.state == "gone" and has_any:
            continue
        if device.state != "ready":
            text = device.problem or f"{device.name} is {device.state}."
            is_chosen = device.state in ("draining", "drained")
            fix = f"gpusched resume {index}" if is_chosen else "See the daemon's log, and dmesg."
            yield Finding("FAIL", subject, text, fix)
            continue
        try:
            Burn(client, index, 0).compute(jobs=1)
            yield Finding("ok", subject, "\n".join([*_properties(device), *_speeds(client, index)]))
        except (WrongBit, gs.Error, CancelledError) as error:
            fix = f"Test it at length: gpusched burn --device {index}" * isinstance(error, WrongBit)
            yield Finding("FAIL", subject, f"{device.name}: {error}", fix)
        if device.traits and device.traits.has_watchdog:
            text = "A display's watchdog ends kernels after a few seconds."
            yield Finding("note", subject, text, "Move the display to another card.")
        if device.traits and device.traits.is_exclusive:
            text = "It allows one process at a time, so a spare context cannot start."
            yield Finding("note", subject, text, "sudo nvidia-smi --compute-mode=DEFAULT")


def _properties(device: DeviceStatus) -> Iterator[str]:
    limits = device.limits
    yield f"{device.name} gave the right answers. Jobs may use {size_text(device.memory)}."
    if traits := device.traits:
        yield f"{device.uuid} at {traits.bus_id}"
        yield f"{device.target}, {limits.processors} multiprocessors, {traits.clock / 1e9:.2f} GHz"
        yield (
            f"Memory: {traits.memory_bandwidth / 1e9:,.0f} GB/s in theory, "
            f"{size_text(traits.cache)} of L2, ECC {'on' if traits.has_ecc else 'off'}"
        )
        yield f"Kernel time: {'limited by a display' if traits.has_watchdog else 'unlimited'}"
    yield (
        f"A block: {limits.threads_per_block:,} threads within {limits.block}, "
        f"{limits.registers_per_block:,} registers, {size_text(limits.shared_per_block)} shared"
    )
    yield f"A grid: {limits.grid}"


def _speeds(client: gs.Client, index: int) -> Iterator[str]:
    size = min(_LINK_BYTES, client.known_devices[index].memory // 2)
    words = client.empty(size // 8, np.uint64)
    copy = client.kernel(KERNELS, "fill")[1, 1].options(device=index)
    timings = [copy(words, 0, 0, 0).timings for _ in range(4)]
    up, down = min(each.upload for each in timings), min(each.download for each in timings)
    yield f"Link: {size / up / 1e9:.1f} GB/s up, {size / down / 1e9:.1f} GB/s down"
    single, double = (_operations(client, index, real) / 1e9 for real in ("float", "double"))
    yield f"Speed: {single:,.0f} GFLOP/s in FP32, {double:,.0f} in FP64"


def _operations(client: gs.Client, index: int, real: str) -> float:
    blocks, threads = filling_grid(client.known_devices[index])
    peak = client.kernel(KERNELS, f"peak<{real}>")[blocks, threads].options(device=index)
    steps, best = 16, 0.0
    for _ in range(6):
        seconds = peak(0.5, steps, gs.out(1)).timings.kernel
        best = max(best, _OPERATIONS_A_STEP * steps * blocks * threads / seconds)
        steps = max(int(steps * min(_PEAK_SECONDS / seconds, 100)), 1)
    return best
