"""Stands in for the daemon on another machine, towards one ordinary worker and its contexts.

It holds their slabs, as the daemon would. No place that a user gave reaches a context from here, so
each context meets only memory of its own.
"""

import os
import secrets
import socket
from time import monotonic
from typing import Any

import zmq
from msgspec import Struct

from gpusched.config import Config
from gpusched.daemon.children import Child
from gpusched.daemon.loop import Loop, Peer
from gpusched.daemon.segments import Segments
from gpusched.daemon.side_connection import SideConnection
from gpusched.errors import Denied
from gpusched.protocol import keys, messages, side, sockets, tcp
from gpusched.protocol.codec import Decoder, encode
from gpusched.protocol.stream import PULSE_SECONDS, Kind
from gpusched_agents.errands import Errands
from gpusched_client.markers import Array
from gpusched_ray.courier import Courier, Delivery
from gpusched_ray.freight import Parcel
from gpusched_ray.hold import Hold
from gpusched_ray.views import Parts

_CONNECT_SECONDS = 30
_for_worker = Decoder[messages.ToWorker](messages.ToWorker)
_for_context = Decoder[messages.ToContext](messages.ToContext)


class Route(Struct):
    """To the bridge."""

    address: str
    server_key: str
    secret: str


class _Door(SideConnection):
    def __init__(self, outpost: "Outpost", connection: socket.socket) -> None:
        super().__init__(outpost.loop, connection)
        self._outpost = outpost
        self._hold: Hold | None = None

    def _serve(self, request: messages.SideRequest, descriptors: list[int]) -> None:
        outpost = self._outpost
        if isinstance(request, messages.Hello) and (hold := outpost.holds.get(request.token)):
            self._hold = hold
            self._send(messages.Welcome(hold.token, 0, 0, 0))
        elif isinstance(request, messages.Fetch | messages.Keep) and self._hold:
            outpost.segments.expect(request.segment, "")
            self._send(*outpost.segments.serve(request, descriptors, "", self._hold))
        else:
            raise Denied("The credential is unknown.")


class Outpost(Peer):
    """As a peer, it is the worker."""

    decoder = Decoder[messages.FromWorker](messages.FromWorker)

    def __init__(self, token: bytes, route: Route, orders: dict[str, Any]) -> None:
        super().__init__(Loop(max_unread=0), token)
        self.errands, self.holds = Errands(), dict[bytes, Hold]()
        self.segments = Segments(Config, self.loop.peers)
        self.outbound: dict[int, Array] = {}  # results, until the bridge has fetched them
        self._route, self._ending, self._has_heard = route, "", False
        address, self._listener = f"ipc://@gpusched-{secrets.token_hex(12)}", side.new_socket()
        self._listener.bind(side.side_path(address))
        self._listener.listen()
        self.loop.router.bind(address)
        identity = keys.public_of(route.secret).encode()
        self._bridge = tcp.Caller(route.secret, route.server_key, identity)
        self._courier = Courier(self._bridge.stream, self._on_parcel)
        self._hang_ups = self._bridge.dealers[0].get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._watch(self._hang_ups)
        self._bridge.dial(f"tcp://{route.address}", self._watch)
        self.loop.watch(self._listener.fileno(), lambda: self._let_in(self._listener.accept()[0]))
        self.loop.watch(self.errands.doorbell, self.errands.run)
        self._worker = Child(self, self._on_worker_exit, "gpusched_worker", address, **orders)

    def serve(self) -> str:
        """Gives the reason why it ended."""
        self._started = monotonic()
        self._keep_house()
        try:
            while not self._ending:
                self._read_bridge()  # ZeroMQ's descriptor tells only of changes
                self.loop.turn(None, is_busy=False)
        finally:
            self._worker.kill()
        return self._ending

    def receive(self, message: messages.FromWorker) -> None:
        if isinstance(message, messages.ContextExited) and (
            hold := self.holds.pop(message.token, None)
        ):
            hold.on_exit(message)
        self.tell_bridge(self.token, message, [])

    def tell_bridge(self, token: bytes, message: messages.Message, parts: Parts) -> None:
        self._courier.send(Parcel(token, encode(message)), parts)

    def _watch(self, source: sockets.Socket) -> None:
        self.loop.watch(source.fileno(), self._read_bridge)

    def _let_in(self, connection: socket.socket) -> None:
        if side.peer(connection).uid == os.getuid():
            _Door(self, connection)
        else:
            connection.close()

    def _read_bridge(self) -> None:
        if sockets.is_readable(self._hang_ups):
            self._ending = f"its connection to {self._route.address} broke."
        for packet in self._bridge.packets():
            self._courier.on_packet(packet)

    def _on_parcel(self, parcel: Parcel) -> Delivery | None:
        self._has_heard = True
        if parcel.token == self.token:
            self._obey(_for_worker.decode(parcel.body))
        elif parcel.fetched:
            del self.outbound[parcel.fetched]
        elif hold := self.holds.get(parcel.token):
            return hold.deliver(_for_context.decode(parcel.body), parcel)
        return None

    def _obey(self, message: messages.ToWorker) -> None:
        if isinstance(message, messages.Unshare):
            self.segments.remove(message.segment)
            return
        if isinstance(message, messages.StartContext):
            self.holds[message.token] = Hold(self, message.token)
        self.send(message)

    def _on_worker_exit(self, how: str) -> None:
        self._ending = f"its worker {how}."

    def _keep_house(self) -> None:
        if not self._has_heard and monotonic() > self._started + _CONNECT_SECONDS:
            self._ending = f"it cannot reach {self._route.address}. Open that port (ray.port)."
        for hold in self.holds.values():
            hold.pool.trim()
        self._bridge.stream.signal(Kind.PULSE)
        self.loop.call_later(PULSE_SECONDS, self._keep_house)
