"""Finds a card, and reads what it can do."""

import uuid
from functools import partial
from typing import Any

from cuda.bindings import driver
from cuda.pathfinder import DynamicLibNotFoundError

from gpusched.errors import Unavailable
from gpusched.protocol.devices import DeviceInfo, Limits, Traits
from gpusched_worker.cuda.calls import checked, describe

_BINDINGS = driver.CUDA_VERSION // 1000  # whose major version the driver must support
OLD_DRIVER_FIX = "Install driver 580 or later, or for 525 and later: pip install 'gpusched[cu12]'"
_FIXES = {
    34: "Take the toolkit's stubs folder out of LD_LIBRARY_PATH.",
    100: "Check CUDA_VISIBLE_DEVICES, and that nvidia-smi lists a card.",
    802: "Start nvidia-fabricmanager.",
    803: "The driver has been updated since it was loaded. Reboot.",
    804: "The driver has been updated since it was loaded. Reboot.",
    999: "After a suspend, reload nvidia_uvm. Otherwise see dmesg.",
}


def _uuid(card: Any) -> str:
    return f"GPU-{uuid.UUID(bytes=bytes(checked(driver.cuDeviceGetUuid(card)).bytes))}"


def _visible_cards() -> list[Any]:
    return [checked(driver.cuDeviceGet(i)) for i in range(checked(driver.cuDeviceGetCount()))]


def _can_read(card: Any, other: Any) -> bool:
    return int(card) == int(other) or bool(checked(driver.cuDeviceCanAccessPeer(card, other)))


def _attribute(card: Any, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(driver.cuDeviceGetAttribute(attribute, card)))


def start_driver() -> int:
    """Gives the newest CUDA that it supports: 13020 for 13.2."""
    try:
        (result,) = driver.cuInit(0)
    except (DynamicLibNotFoundError, RuntimeError):
        raise Unavailable(
            "NVIDIA's driver (libcuda.so.1) is not installed. Install driver 580 or later, or in a "
            "container, start it with --gpus all."
        ) from None
    if result:
        raise Unavailable(f"CUDA does not start: {describe(result)} {_FIXES.get(int(result), '')}")
    return int(checked(driver.cuDriverGetVersion()))


def open_card(name: str) -> Any:
    """By its CUDA index or its UUID. Its context becomes this thread's."""
    if (version := start_driver()) // 1000 < _BINDINGS:
        raise Unavailable(f"its driver is for CUDA {version // 1000}. {OLD_DRIVER_FIX}")
    cards = _visible_cards()
    for index, card in enumerate(cards):
        if name in (str(index), _uuid(card)):
            if not _attribute(card, "MEMORY_POOLS_SUPPORTED"):
                raise Unavailable(
                    "it has no memory pools, which cards before sm_60 and some virtual ones lack."
                )
            checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(card))))
            return card
    visible = ", ".join(f"cuda:{index} ({_uuid(card)})" for index, card in enumerate(cards))
    raise Unavailable(f"there is no such card. The visible ones are {visible}.")


def read_info(card: Any) -> DeviceInfo:
    read = partial(_attribute, card)
    limits = Limits(
        block=(read("MAX_BLOCK_DIM_X"), read("MAX_BLOCK_DIM_Y"), read("MAX_BLOCK_DIM_Z")),
        grid=(read("MAX_GRID_DIM_X"), read("MAX_GRID_DIM_Y"), read("MAX_GRID_DIM_Z")),
        threads_per_block=read("MAX_THREADS_PER_BLOCK"),
        registers_per_block=read("MAX_REGISTERS_PER_BLOCK"),
        shared_per_block=read("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        threads_per_processor=read("MAX_THREADS_PER_MULTIPROCESSOR"),
        processors=read("MULTIPROCESSOR_COUNT"),
    )
    cards = _visible_cards()
    result, free, total = driver.cuMemGetInfo()
    checked((result,))
    return DeviceInfo(
        name=checked(driver.cuDeviceGetName(256, card)).partition(b"\0")[0].decode(),
        kind="cuda",
        uuid=_uuid(card),
        target=f"sm_{read('COMPUTE_CAPABILITY_MAJOR')}{read('COMPUTE_CAPABILITY_MINOR')}",
        memory=total,
        free_memory=free,
        limits=limits,
        peers=tuple(_uuid(other) for other in cards if _can_read(card, other)),
        visible_cards=len(cards),
        traits=Traits(
            f"{read('PCI_DOMAIN_ID'):04x}:{read('PCI_BUS_ID'):02x}:{read('PCI_DEVICE_ID'):02x}.0",
            clock=1000 * read("CLOCK_RATE"),
            memory_bandwidth=2000
            * read("MEMORY_CLOCK_RATE")
            * read("GLOBAL_MEMORY_BUS_WIDTH")
            // 8,
            cache=read("L2_CACHE_SIZE"),
            has_ecc=bool(read("ECC_ENABLED")),
            has_watchdog=bool(read("KERNEL_EXEC_TIMEOUT")),
            is_exclusive=read("COMPUTE_MODE") != 0,
        ),
    )
