"""A process that the daemon starts and talks to."""

import contextlib
import os
import signal
from collections.abc import Callable
from typing import Any

from gpusched.daemon.loop import Peer
from gpusched.linux import pidfd_open
from gpusched.processes import describe_exit, spawn


class Child:
    def __init__(
        self, peer: Peer, on_exit: Callable[[str], None], module: str, address: str, **orders: Any
    ) -> None:
        self._peer, self._on_exit = peer, on_exit
        self.process = spawn(module, orders | {"address": address, "token": peer.token.decode()})
        self._descriptor = pidfd_open(self.process.pid)
        peer.loop.watch(self._descriptor, self._reap)

    def kill(self) -> None:
        """With its process group, which holds a compiler's g++."""
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def _reap(self) -> None:
        self.kill()
        self._peer.loop.unwatch(self._descriptor)
        os.close(self._descriptor)
        self._peer.forget()
        self._on_exit(describe_exit(self.process.wait()))
