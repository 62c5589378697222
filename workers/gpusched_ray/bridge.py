"""The daemon's agent in a Ray cluster: it asks for actors, and carries far workers' messages."""

import logging
import signal
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import count
from time import monotonic, sleep
from typing import Any, Literal

import ray

from gpusched.config import host_and_port
from gpusched.errors import Error, Unavailable
from gpusched.protocol import keys, messages, sockets, tcp
from gpusched.protocol.stream import Header, Kind
from gpusched_agents.base import Agent, log, run
from gpusched_ray.line import Line
from gpusched_ray.outpost import Route
from gpusched_ray.post import Post
from gpusched_ray.shelf import Shelf

_REVIEW_SECONDS, _REST_SECONDS, _PACKETS_A_TURN = 0.5, 5.0, 16


def _join(address: str) -> None:
    on_term = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":  # Ray itself would try for minutes
            socket.create_connection(host_and_port(address), timeout=5).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray raises many kinds
        raise Unavailable(
            f"No Ray cluster can be joined at {address}: {error}\nThe daemon must run on one of "
            "its nodes. See `ray start --help`."
        ) from None
    signal.signal(signal.SIGTERM, on_term)  # Ray's own would print a stack


class Bridge(Agent):
    carries_jobs = True

    def __init__(self, orders: dict[str, Any]) -> None:
        super().__init__(orders)
        self._is_under_systemd = orders["is_under_systemd"]
        self._posts: dict[str, Post] = {}  # by their keys
        self._numbers, self._wanted, self._next_review, self._rests_until = count(), 0, 0.0, 0.0
        self._secret = keys.new_secret()
        self.head = ThreadPoolExecutor(1)  # for calls that wait for Ray's head, which may stall
        self._is_counting = False
        self.parking: set[Line] = set()  # those with runs whose arrays a client is still staging
        self.guard_with(self._posts.__contains__)
        try:
            _join(str(self.config.ray.address))
            self.node, self.kind = ray.get_runtime_context().get_node_id(), self._choose_kind()
            host = ray.util.get_node_ip_address()
            host = f"[{host}]" if ":" in host else host
            self.router = tcp.listen(f"{host}:{self.config.ray.port or '*'}", self._secret)
        except Error as error:
            self.tell_daemon(messages.Refused.of(error))
            sleep(1)  # so that the daemon has the cause before it sees this process end
            raise
        (own,) = (node for node in ray.nodes() if node["NodeID"] == self.node)
        self.shelf = Shelf(int(own["Resources"].get("object_store_memory", 0)) // 4)
        self.watch(self.router, self._on_packets)

    def serve(self) -> None:
        try:
            super().serve()
        finally:
            for post in list(self._posts.values()):
                post.lose("", is_news=False)
            self.head.shutdown()

    def route_for(self, secret: str) -> Route:
        address = bytes(self.router.last_endpoint).decode().removeprefix("tcp://")  # type: ignore[arg-type]
        return Route(address, keys.public_of(self._secret), secret)

    def on_request(self, message: messages.ToBridge) -> None:
        if isinstance(message, messages.Wanted):
            self._wanted = message.count
            return
        for post in [post for post in self._posts.values() if post.number == message.post]:
            if isinstance(message, messages.Assign):
                post.start(message.token, message.orders)
            else:
                post.lose("it did not answer.")

    def on_lost(self, post: Post, reason: str | None) -> None:
        del self._posts[post.key]
        if reason is not None:
            # Until the daemon has heard of it; or for longer, since it may fail again.
            self._rests_until = monotonic() + (1.0 if post.is_granted else _REST_SECONDS)
            self.tell_daemon(messages.PostLost(post.number, reason))

    def attend(self) -> float:
        may_hire = not self._is_counting and monotonic() > self._rests_until
        while may_hire and len(self._posts) < self._wanted:
            post = Post(self, next(self._numbers))
            self._posts[post.key] = post
        if monotonic() >= self._next_review:
            self._next_review = monotonic() + _REVIEW_SECONDS
            self._review()
        for line in list(self.parking):
            line.unpark()
        return 0.001 if self.parking else max(self._next_review - monotonic(), 0.001)

    def _review(self) -> None:
        if not self._is_counting:
            self._is_counting = True
            counted = self.head.submit(self._capacity)
            self.errands.add_after(counted, partial(self._on_counted, counted))
        for post in reversed(list(self._posts.values())):
            if len(self._posts) > self._wanted and not post.is_granted:
                post.lose("", is_news=False)
            post.courier.stream.signal(Kind.PULSE)
        self.shelf.sweep()

    def _capacity(self) -> messages.Capacity:
        unit = "GPU" if self.kind == "cuda" else "CPU"
        total, free = ray.cluster_resources().get(unit, 0), ray.available_resources().get(unit, 0)
        return messages.Capacity(self.kind, int(total), int(free))

    def _on_counted(self, counted: Future[messages.Capacity]) -> None:
        self._is_counting = False
        self.tell_daemon(counted.result())

    def _choose_kind(self) -> Literal["cuda", "cpu"]:
        settings = self.config.ray
        if settings.kind or settings.max_devices or ray.cluster_resources().get("GPU"):
            return settings.kind or "cuda"
        if self._is_under_systemd:
            raise Unavailable(
                'The Ray cluster has no GPU. Set ray.max_devices, or ray.kind = "cpu".'
            )
        log.warning("The Ray cluster has no GPU, so kernels run on its CPUs.")
        return "cpu"

    def _on_packets(self) -> None:
        for _ in range(_PACKETS_A_TURN):
            if not sockets.is_readable(self.router):
                return
            _, head, payload = self.router.recv_multipart(copy=False)
            if post := self._posts.get(str(head.get("User-Id"))):
                for packet in post.courier.stream.accept(Header.read(head.bytes), payload.buffer):
                    post.courier.on_packet(packet)


try:
    run(Bridge)
finally:
    ray.shutdown()
