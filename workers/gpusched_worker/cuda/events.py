"""Listens to NVML for errors of the card itself."""

import contextlib
from collections.abc import Iterator

from cuda.bindings import nvml
from cuda.pathfinder import DynamicLibNotFoundError

# From NVIDIA's Xid catalogue, those that no program can cause. A bad kernel gives 13, 31 or 43.
_HARDWARE_XIDS = {
    48: "a double-bit ECC error",
    64: "a failure to retire bad memory",
    74: "an NVLink error",
    79: "that it has fallen off the bus",
    94: "a contained ECC error",
    95: "an uncontained ECC error",
    119: "that its firmware does not answer",
    120: "a firmware error",
    140: "an unrecovered ECC error",
}
_DOUBLE_BIT, _XID = nvml.EventType.DOUBLE_BIT_ECC_ERROR, nvml.EventType.XID_CRITICAL_ERROR
_WAIT_MILLISECONDS = 3_600_000


def card_error(kind: int, xid: int) -> str | None:
    if kind == _DOUBLE_BIT:
        return f"it reported {_HARDWARE_XIDS[48]}."
    return f"it reported {_HARDWARE_XIDS[xid]} (Xid {xid})." if xid in _HARDWARE_XIDS else None


def events(uuid: str) -> Iterator[tuple[int, int]]:
    """The kind and the Xid of each. There are none where NVML cannot tell, as under WSL."""
    with contextlib.suppress(nvml.NvmlError, DynamicLibNotFoundError):
        nvml.init_v2()
        card, waiting = nvml.device_get_handle_by_uuid(uuid), nvml.event_set_create()
        kinds = nvml.device_get_supported_event_types(card) & (_DOUBLE_BIT | _XID)
        nvml.device_register_events(card, kinds, waiting)
        while kinds:
            try:
                event = nvml.event_set_wait_v2(waiting, _WAIT_MILLISECONDS)
            except nvml.TimeoutError:
                continue
            except nvml.GpuIsLostError:
                yield _XID, 79
                return
            yield event.event_type, event.event_data
