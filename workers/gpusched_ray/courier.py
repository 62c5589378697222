"""Parcels on a stream, each followed by its inline bytes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpusched.protocol.codec import Decoder, encode
from gpusched.protocol.stream import Kind, Packet, Stream
from gpusched_client.markers import Array
from gpusched_ray.freight import Parcel
from gpusched_ray.views import Parts

_parcels = Decoder[Parcel](Parcel)


class Delivery(NamedTuple):
    write: Callable[[int, Array], object] = lambda offset, data: None
    finish: Callable[[], object] = lambda: None


class Courier:
    def __init__(self, stream: Stream, receive: Callable[[Parcel], Delivery | None]) -> None:
        """`receive` gives None if it has done all that the parcel needs."""
        self.stream, self._receive = stream, receive
        self._delivery, self._awaited = Delivery(), 0

    def send(self, parcel: Parcel, parts: Parts | None = None) -> None:
        parcel.inline = sum(len(part) for _, part in parts or ())
        self.stream.post(Kind.MESSAGE, encode(parcel))
        for offset, part in parts or ():
            self.stream.post_chunks(part.data, offset)

    def on_packet(self, packet: Packet) -> None:
        if packet.kind == Kind.MESSAGE:
            parcel = _parcels.decode(bytes(packet.payload))
            self._delivery, self._awaited = self._receive(parcel) or Delivery(), parcel.inline
        else:
            self._delivery.write(packet.place, np.frombuffer(packet.payload, np.uint8))
            self._awaited -= len(packet.payload)
        if not self._awaited:
            delivery, self._delivery = self._delivery, Delivery()
            delivery.finish()
