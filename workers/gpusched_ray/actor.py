"""The Ray actor that holds one device, and runs the ordinary worker on it."""

import os
from typing import Any

import ray

from gpusched.errors import Error, OutOfMemory
from gpusched.processes import describe_exit, spawn
from gpusched.protocol import messages, side
from gpusched_client.markers import Array
from gpusched_ray.hold import bytes_of
from gpusched_ray.outpost import Outpost, Route


class Actor:
    _outpost: Outpost

    def locate(self, address: str, version: int) -> tuple[str, str, bool]:
        """Its node's id and address, and whether it can reach the daemon's local socket."""
        if version != messages.VERSION:
            raise Error("This node has another version of gpusched than the daemon.")
        context = ray.get_runtime_context()
        if cards := context.get_accelerator_ids().get("GPU"):  # Ray can be told to leave it unset
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
        with side.new_socket() as probe:
            is_reached = not probe.connect_ex(side.side_path(address))
        return context.get_node_id(), ray.util.get_node_ip_address(), is_reached

    def weigh(self, data: Any) -> None:
        """For timing the way here."""

    def serve_near(self, token: bytes, address: str, orders: dict[str, Any]) -> str:
        """Gives the reason why it ended."""
        worker = spawn("gpusched_worker", orders | {"address": address, "token": token.decode()})
        return f"its worker {describe_exit(worker.wait())}."

    def serve_far(self, token: bytes, route: Route, orders: dict[str, Any]) -> str:
        self._outpost = Outpost(token, route, orders)
        return self._outpost.serve()

    def load(self, token: bytes, key: int, size: int, start: int, parts: list[Array]) -> str:
        """A piece of an area of that size. Gives the reason, if there is no room."""
        if hold := self._outpost.holds.get(token):
            try:
                area = bytes_of(hold.block_for(key, size), size)
            except OutOfMemory as error:
                return str(error)
            for part in parts:
                area[start : (start := start + len(part))] = part
        return ""

    def unload(self, run: int, start: int, end: int) -> Array:
        return self._outpost.outbound[run][start:end]
