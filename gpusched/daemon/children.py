"""A process that the daemon starts and talks to."""

import contextlib
import os
import signal
from typing import Any

from gpusched.daemon.loop import Loop, Peer
from gpusched.processes import describe_exit, spawn


class Child(Peer):
    def __init__(self, loop: Loop, module: str, address: str, **orders: Any) -> None:
        super().__init__(loop)
        orders |= {"address": address, "token": self.token.decode()}
        self.process = spawn(module, orders)
        self._descriptor = os.pidfd_open(self.process.pid)
        loop.watch(self._descriptor, self._reap)

    def on_exit(self, how: str) -> None:
        raise NotImplementedError

    def kill(self) -> None:
        """With its process group, which holds a compiler's g++."""
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def _reap(self) -> None:
        self.kill()
        self.loop.unwatch(self._descriptor)
        os.close(self._descriptor)
        self.forget()
        self.on_exit(describe_exit(self.process.wait()))
