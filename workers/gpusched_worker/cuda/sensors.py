"""Reads a card's sensors through NVML."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

from cuda.bindings import nvml
from cuda.pathfinder import DynamicLibNotFoundError

from gpusched.protocol.reports import Program, Sensors

_UNKNOWN_BYTES = (1 << 64) - 1
_THE_CHIP = 0  # NVML_TEMPERATURE_GPU, whose name differs between versions of the bindings


def _read(call: Callable[..., Any], *arguments: Any) -> Any:
    """None where this card, this driver or this user lacks it, or a name is not UTF-8."""
    try:
        return call(*arguments)
    except (nvml.NvmlError, DynamicLibNotFoundError, RuntimeError, UnicodeDecodeError):
        return None


def _programs(card: int) -> list[Program]:
    found = {}
    for listing in (
        nvml.device_get_compute_running_processes_v3,
        nvml.device_get_graphics_running_processes_v3,
    ):
        processes = _read(listing, card) or ()
        for each in (processes[index] for index in range(len(processes))):
            pid, size = int(each.pid), int(each.used_gpu_memory)
            name = os.path.basename(_read(nvml.system_get_process_name, pid) or "")
            found[pid] = Program(pid, name, None if size == _UNKNOWN_BYTES else size)
    return list(found.values())


@cache
def _open(uuid: str) -> Any:
    nvml.init_v2()
    return nvml.device_get_handle_by_uuid(uuid)


def read(uuid: str) -> Sensors | None:
    if (card := _read(_open, uuid)) is None:
        return None
    use = _read(nvml.device_get_utilization_rates, card)
    memory = _read(nvml.device_get_memory_info_v2, card)
    power = _read(nvml.device_get_power_usage, card)
    limit = _read(nvml.device_get_enforced_power_limit, card)
    return Sensors(
        use and use.gpu,
        memory and memory.used,
        memory and memory.total,
        _read(nvml.device_get_temperature_v, card, _THE_CHIP),
        power and power / 1000,
        limit and limit / 1000,
        _programs(card),
    )
