"""Texture objects, each over a CUDA array of its own."""

from typing import Any

from cuda.bindings import driver

from gpusched.errors import Error, LaunchError
from gpusched.protocol.jobs import Texture
from gpusched_worker.cuda.calls import checked
from gpusched_worker.device import Stream

_FORMATS = {"f2": "HALF", "f4": "FLOAT"} | {
    f"{kind}{size}": f"{sign}_INT{8 * size}"
    for kind, sign in (("u", "UNSIGNED"), ("i", "SIGNED"))
    for size in (1, 2, 4)
}


class Textures:
    def __init__(self) -> None:
        self._held: dict[int, tuple[Any, Any]] = {}

    def create(self, texture: Texture, source: int, stream: Stream) -> int:
        array = _new_array(texture)
        try:
            _upload(texture, source, array, stream)
            made = _new_object(texture, array)
        except Error:
            checked(driver.cuArrayDestroy(array))
            raise
        self._held[int(made)] = made, array
        return int(made)

    def free(self, handle: int) -> None:
        made, array = self._held.pop(handle)
        checked(driver.cuTexObjectDestroy(made))
        checked(driver.cuArrayDestroy(array))


def _new_array(texture: Texture) -> Any:
    shape = driver.CUDA_ARRAY3D_DESCRIPTOR()
    shape.Width, shape.Height, shape.Depth = texture.extent
    shape.Format = getattr(driver.CUarray_format, f"CU_AD_FORMAT_{_FORMATS[texture.element]}")
    shape.NumChannels = texture.channels
    try:
        return checked(driver.cuArray3DCreate(shape))
    except LaunchError:
        extent = " x ".join(f"{length:,}" for length in texture.extent if length)
        raise LaunchError(
            f"A texture of {extent} texels is larger than the card allows. Cards take at least "
            "131,072 in one dimension, 131,072 x 65,536 in two, and 16,384 a side in three."
        ) from None


def _upload(texture: Texture, source: int, array: Any, stream: Stream) -> None:
    copy = driver.CUDA_MEMCPY3D()
    copy.srcMemoryType, copy.srcHost = driver.CUmemorytype.CU_MEMORYTYPE_HOST, source
    copy.dstMemoryType, copy.dstArray = driver.CUmemorytype.CU_MEMORYTYPE_ARRAY, array
    height, depth = texture.extent[1] or 1, texture.extent[2] or 1
    copy.WidthInBytes = copy.srcPitch = texture.size // (height * depth)
    copy.Height = copy.srcHeight = height
    copy.Depth = depth
    checked(driver.cuMemcpy3DAsync(copy, stream))


def _new_object(texture: Texture, array: Any) -> Any:
    resource = driver.CUDA_RESOURCE_DESC()
    resource.resType = driver.CUresourcetype.CU_RESOURCE_TYPE_ARRAY
    resource.res.array.hArray = array
    reading = driver.CUDA_TEXTURE_DESC()
    address = getattr(driver.CUaddress_mode, f"CU_TR_ADDRESS_MODE_{texture.address.upper()}")
    reading.addressMode = [address] * 3
    reading.filterMode = getattr(
        driver.CUfilter_mode, f"CU_TR_FILTER_MODE_{texture.filter.upper()}"
    )
    reading.flags = (driver.CU_TRSF_NORMALIZED_COORDINATES if texture.normalized else 0) | (
        0 if texture.as_float or texture.element[0] == "f" else driver.CU_TRSF_READ_AS_INTEGER
    )
    return checked(driver.cuTexObjectCreate(resource, reading, None))
