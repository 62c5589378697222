"""Messages to msgpack and back. What arrives is checked against the types that may arrive."""

from typing import Annotated, Any, Generic, TypeVar

import msgspec

from gpusched.errors import ProtocolError

MAX_MESSAGE_BYTES = 192 << 20
T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=1 << 48)]


encode = msgspec.msgpack.encode


class Decoder(Generic[T]):
    def __init__(self, expected: Any) -> None:
        # It decodes and checks in one pass, several times faster than unpacking and converting.
        self._decoder = msgspec.msgpack.Decoder(expected)

    def decode(self, data: bytes) -> T:
        if len(data) > MAX_MESSAGE_BYTES:
            raise ProtocolError(f"A message is over {MAX_MESSAGE_BYTES >> 20} MiB, the limit.")
        try:
            message: T = self._decoder.decode(data)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ProtocolError(f"A message is malformed: {error}.") from None
        return message
