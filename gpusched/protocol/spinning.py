"""Waiting for a message without paying for a wake-up.

Waking an idle core costs about as much as a small job, and each message would wake three: the
sender's ZeroMQ thread, the receiver's, and the receiver itself. So a process looks out for a moment
before it sleeps, and meanwhile keeps its ZeroMQ thread on its own core, which is awake already.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from gpusched.processes import after_fork
from gpusched.protocol.sockets import THREAD_PREFIX

if sys.platform == "linux":
    CORES, _libc = len(os.sched_getaffinity(0)), ctypes.CDLL(None)
    _current_core, _yield = _libc.sched_getcpu, _libc.sched_yield
else:  # a remote client, which never spins
    CORES = os.cpu_count() or 1
SPIN_SECONDS = 0.001 if CORES >= 8 else 0.0  # with few cores it would hold up the awaited process
# While a device works. Waking from a sleep would show in the time of jobs this short.
BUSY_SPIN_SECONDS = 25 * SPIN_SECONDS
DEFERRED_SECONDS = SPIN_SECONDS / 10  # for a caller that has its receipt to send its next job


class _Companion:
    """ZeroMQ's I/O thread."""

    def __init__(self) -> None:
        self.core: int | None = None
        self._threads: list[int] = []

    def move_to(self, core: int | None) -> None:
        self.core = core
        with contextlib.suppress(OSError):  # it is only a matter of speed
            self._threads = self._threads or [
                int(task.name)
                for task in Path("/proc/self/task").iterdir()
                if (task / "comm").read_bytes().startswith(b"%d/ZMQbg/IO" % THREAD_PREFIX)
            ]
            for thread in self._threads:
                os.sched_setaffinity(thread, os.sched_getaffinity(0) if core is None else {core})


_companion = _Companion()
after_fork(after_in_child=_companion.__init__)  # type: ignore[misc]


def pause() -> None:
    """One turn of a spin."""
    if (core := _current_core()) != _companion.core:
        _companion.move_to(core)
    _yield()


def after_send() -> None:
    """For a caller that may now keep its core busy."""
    if _companion.core is not None:
        _yield()


def before_sleep() -> None:
    if _companion.core is not None:
        _companion.move_to(None)


def spin(has_news: Callable[[], object], seconds: float) -> bool:
    """Whether news came in that time."""
    deadline = monotonic() + seconds
    while not has_news():
        if monotonic() >= deadline:
            before_sleep()
            return False
        pause()
    return True
