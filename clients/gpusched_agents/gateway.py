"""The TCP port. It is open only while some key is authorised, and only to such keys."""

import resource
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from time import monotonic
from typing import Any

from gpusched.errors import Error, OutOfMemory, ProtocolError
from gpusched.protocol import keys, sockets, tcp
from gpusched.protocol.memory import create_segment
from gpusched.protocol.stream import PULSE_SECONDS, Header, Kind, Stream
from gpusched.units import size_text
from gpusched_agents.base import Agent, log, run
from gpusched_agents.relay import Relay

_SILENT_SECONDS = 120  # before a client counts as dead
_MAX_RELAYS = 200  # of one user
_PACKETS_A_TURN = 16


class Gateway(Agent):
    carries_jobs = True

    def __init__(self, orders: dict[str, Any]) -> None:
        super().__init__(orders)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # it holds the secret key
        self._keyring, self._users = keys.Keyring(self.config.state_folder), dict[str, str]()
        self._relays: dict[bytes, Relay] = {}
        self._router: sockets.Socket | None = None
        self._allocator, self._next_pulse = ThreadPoolExecutor(2), 0.0
        self.guard_with(self._is_known)
        self._review_keys()
        if not self._router:
            log.warning("The TCP port stays closed until a key is authorised: gpusched keys --help")

    def attend(self) -> float:
        if is_due := monotonic() >= self._next_pulse:
            self._next_pulse = monotonic() + PULSE_SECONDS
            self._review_keys()
        for name, relay in list(self._relays.items()):
            relay.finish_sharing()
            is_silent = monotonic() > relay.stream.last_heard + _SILENT_SECONDS
            if relay.is_over or is_silent or self._users.get(relay.key) != relay.user:
                relay.stream.signal(Kind.GONE)
                self._relays.pop(name).close()
            elif is_due:
                relay.stream.signal(Kind.PULSE)
        return 0.001 if any(relay.sharing for relay in self._relays.values()) else PULSE_SECONDS

    def _review_keys(self) -> None:
        self._users = self._keyring.users()
        if self._users and not self._router:
            self._open_port()
        elif self._router and not self._users and not self._relays:
            self.unwatch(self._router)
            self._router.close(linger=200)
            self._router = None

    def _open_port(self) -> None:
        address, secret = str(self.config.tcp_address), keys.read_secret(self._keyring.secret_path)
        self._router = router = tcp.listen(address, secret)
        self.watch(router, partial(self._receive, router))
        log.info("Serving remote clients at %s", address)

    def _is_known(self, key: str) -> bool:
        if key not in self._users:
            self._users = self._keyring.users()
        return key in self._users

    def _receive(self, router: sockets.Socket) -> None:
        for _ in range(_PACKETS_A_TURN):
            if not sockets.is_readable(router):
                return
            identity, *frames = router.recv_multipart(copy=False)
            try:
                header, (_, payload) = Header.read(frames[0].bytes), frames
            except (ProtocolError, ValueError):  # another version, which gets no answer
                continue
            key = str(payload.get("User-Id"))
            if relay := self._relay_for(router, identity.bytes[:-1], key, header):
                try:
                    for packet in relay.stream.accept(header, payload.buffer):
                        relay.on_packet(packet)
                except (Error, OSError) as error:
                    log.warning("A client of %s was dropped. %s", relay.user, error)
                    relay.is_over = True

    def _relay_for(
        self, router: sockets.Socket, name: bytes, key: str, header: Header
    ) -> Relay | None:
        if relay := self._relays.get(name):
            return relay if relay.key == key and not relay.is_over else None
        answer, user = partial(tcp.answer, router, name), self._users.get(key)
        is_new = header.kind != Kind.GONE and not (header.received or header.strand)
        if (
            not (user and is_new)
            or sum(r.user == user for r in self._relays.values()) >= _MAX_RELAYS
        ):
            answer(header.strand, Header(Kind.GONE).packed(), b"" if user else b"revoked")
            return None
        relay = self._relays[name] = Relay(self, key, user, Stream(answer), self._allocate)
        return relay

    def _allocate(self, asker: Relay, size: int) -> Future[int]:
        """On another thread, since a gigabyte takes a while."""
        held = sum(relay.size for relay in self._relays.values() if relay.user == asker.user)
        if held + size > (most := self.config.remote_memory):
            raise OutOfMemory(
                f"A remote user's arrays may take {size_text(most)} of the daemon's machine "
                f"(remote_memory). These would take {size_text(held + size)}."
            )
        return self._allocator.submit(create_segment, size)


run(Gateway)
