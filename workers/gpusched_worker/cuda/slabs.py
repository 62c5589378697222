"""Device memory from the virtual memory API, which a file descriptor keeps alive."""

from contextlib import ExitStack
from typing import Any

from cuda.bindings import driver

from gpusched_worker.cuda.calls import checked

_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _place_on(described: Any, card: int) -> None:
    described.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    described.location.id = card


def create(card: int, size: int) -> int:
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = _DESCRIPTOR
    _place_on(properties, card)
    handle = checked(driver.cuMemCreate(size, properties, 0))
    try:
        return int(checked(driver.cuMemExportToShareableHandle(handle, _DESCRIPTOR, 0)))
    finally:
        checked(driver.cuMemRelease(handle))


def map_for(card: int, descriptor: int, size: int) -> int:
    """Granting this card access is all that a peer's slab needs: no cuCtxEnablePeerAccess."""
    access = driver.CUmemAccessDesc()
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    _place_on(access, card)
    handle = checked(driver.cuMemImportFromShareableHandle(descriptor, _DESCRIPTOR))
    with ExitStack() as always, ExitStack() as on_error:
        always.callback(
            lambda: checked(driver.cuMemRelease(handle))
        )  # the mapping holds the memory
        address = checked(driver.cuMemAddressReserve(size, 0, 0, 0))
        on_error.callback(driver.cuMemAddressFree, address, size)
        checked(driver.cuMemMap(address, size, 0, handle, 0))
        on_error.callback(driver.cuMemUnmap, address, size)
        checked(driver.cuMemSetAccess(address, size, [access], 1))
        on_error.pop_all()
    return int(address)


def unmap(address: int, size: int) -> None:
    checked(driver.cuMemUnmap(address, size))
    checked(driver.cuMemAddressFree(address, size))
