"""Starting gpusched's own processes, so that none outlives its parent."""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from gpusched.linux import libc, pidfd_open

_SET_PARENT_DEATH_SIGNAL = 1
_prestarted: dict[str, subprocess.Popen[bytes]] = {}  # by module


def spawn(module: str, orders: dict[str, Any], **how: Any) -> subprocess.Popen[bytes]:
    """The orders go by its standard input, because other users can read arguments."""
    child = _prestarted.pop(module, None) or _start(module, **how)
    assert child.stdin
    with contextlib.suppress(BrokenPipeError), child.stdin as pipe:  # its exit will be noticed
        pipe.write(json.dumps(orders | {"parent": os.getpid()}).encode() + b"\n")
    return child


@contextlib.contextmanager
def prestarted(module: str) -> Iterator[None]:
    """It imports meanwhile, and the first `spawn` inside gives it its orders."""
    _prestarted[module] = _start(module)
    try:
        yield
    finally:
        if unused := _prestarted.pop(module, None):
            with unused:
                unused.kill()


def _start(
    module: str,
    stderr: int | None = None,
    inherit: tuple[int, ...] = (),
    under: tuple[str, ...] = (),
) -> subprocess.Popen[bytes]:
    """`under` is a command that runs it, and whose output joins its `stderr`."""
    # The child finds the packages that this process does, and not the files beside its script.
    beside = "" if sys.flags.safe_path else sys.path[0]
    path = [folder for folder in sys.path if folder and folder != beside]
    environment = {key: value for key, value in os.environ.items() if key != "NOTIFY_SOCKET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [*path, os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [*under, sys.executable, "-P", "-Wignore::ResourceWarning", "-m", module],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=stderr if under else subprocess.DEVNULL,
        stderr=stderr,
        pass_fds=inherit,
        start_new_session=True,  # Ctrl-C is for the parent to handle
    )


def take_orders() -> dict[str, Any]:
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):  # the parent has died
        sys.exit()
    orders: dict[str, Any] = json.loads(line)
    return orders


def die_with(parent: int) -> None:
    """Even while a kernel spins. It holds for a parent that spawned from its main thread."""
    libc().prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        sys.exit()


def wake_on(*signals: signal.Signals) -> int:
    """A descriptor that these make readable. A handler alone can miss one that precedes a poll."""
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker)
    for number in signals:
        signal.signal(number, lambda *_: None)
    return woken


def stop(children: list[subprocess.Popen[bytes]], seconds: float) -> None:
    """Ask them to end, and kill those that have not in that time."""
    for child in children:
        child.terminate()
    deadline = monotonic() + seconds
    for child in children:
        if child.poll() is None:
            await_exit(child.pid, max(deadline - monotonic(), 0))
        child.kill()
        child.wait()


def await_exit(pid: int, seconds: float) -> None:
    with contextlib.suppress(ProcessLookupError):
        exited, poller = pidfd_open(pid), select.poll()
        poller.register(exited, select.POLLIN)
        poller.poll(1000 * seconds)
        os.close(exited)


def describe_exit(status: int) -> str:
    return f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"


def after_fork(**hooks: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(**hooks)
