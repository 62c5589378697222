"""What every agent has: the daemon's settings, a socket to it, and the right to name a user."""

import logging
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import zmq

from gpusched.config import make_config
from gpusched.daemon.systemd import set_up_logging
from gpusched.errors import Error
from gpusched.processes import die_with, take_orders, wake_on
from gpusched.protocol import messages, sockets, spinning, tcp
from gpusched.protocol.codec import Decoder, encode
from gpusched_agents.errands import Errands

log = logging.getLogger("gpusched")
_decoder = Decoder[messages.ToAgent](messages.ToAgent)


class Agent:
    carries_jobs = False  # so that its delay shows in each round trip

    def __init__(self, orders: dict[str, Any]) -> None:
        self.address: str = orders["address"]
        self.token: bytes = orders["token"].encode()
        self.config = make_config(orders["settings"])
        self._daemon = sockets.connect(self.address, self.token)
        self._poller, self._handlers = zmq.Poller(), dict[Any, Callable[[], object]]()
        self._is_running = True
        self.errands = Errands()
        self.watch(self.errands.doorbell, self.errands.run)
        self.watch(self._daemon, self._obey)
        self.watch(wake_on(signal.SIGTERM), lambda: setattr(self, "_is_running", False))

    def watch(self, source: Any, on_readable: Callable[[], object]) -> None:
        self._handlers[source] = on_readable
        self._poller.register(source, zmq.POLLIN)

    def unwatch(self, source: Any) -> None:
        del self._handlers[source]
        self._poller.unregister(source)

    def guard_with(self, is_known: Callable[[str], bool]) -> None:
        """Let in only those CURVE keys, by ZeroMQ's authentication protocol, RFC 27."""
        authenticator = tcp.open_beside(zmq.REP)
        authenticator.bind("inproc://zeromq.zap.01")

        def answer() -> None:
            version, request, _, address, _, mechanism, *given = authenticator.recv_multipart()
            key = given[0].hex() if mechanism == b"CURVE" else ""
            if not (is_admitted := is_known(key)):
                log.warning("An unknown key from %s was refused.", address.decode())
            status = b"200" if is_admitted else b"400"
            authenticator.send_multipart([version, request, status, b"", key.encode(), b""])

        self.watch(authenticator, answer)

    def tell_daemon(self, message: messages.FromAgent) -> None:
        self._daemon.send(encode(message))

    def on_request(self, message: Any) -> None:
        raise NotImplementedError

    def attend(self) -> float:
        """After each round of news. Gives the seconds until it is due again."""
        raise NotImplementedError

    def serve(self) -> None:
        seconds, ready = self.attend(), list[Any]()
        self.tell_daemon(messages.Ready())
        while self._is_running:
            if self.carries_jobs and ready:
                spinning.spin(partial(self._poller.poll, 0), spinning.SPIN_SECONDS)
            for source, _ in (ready := self._poller.poll(int(1000 * seconds))):
                self._handlers.get(source, bool)()
            seconds = self.attend()

    def _obey(self) -> None:
        while sockets.is_readable(self._daemon):
            if isinstance(message := _decoder.decode(self._daemon.recv()), messages.Configure):
                self.config = make_config(message.settings)
            else:
                self.on_request(message)


def run(kind: type[Agent]) -> None:
    orders = take_orders()
    die_with(orders["parent"])
    set_up_logging(logging.INFO)
    try:
        kind(orders).serve()
    except Error as error:
        log.error("%s", error)
        sys.exit(1)
