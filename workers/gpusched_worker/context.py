"""The context: a disposable process that runs one user's jobs on one device."""

import contextlib
import ctypes
import os
import resource
import threading

from gpusched.processes import die_with, take_orders


def wake_driver() -> None:
    """Whatever is wrong with it shows again when the card is opened."""
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuInit(0)


def main() -> None:
    orders = take_orders()
    die_with(os.getppid() if orders["is_wrapped"] else orders["parent"])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crashed kernel is no reason to dump core
    if orders["device"] != "cpu":  # it takes as long as the imports, and needs no GIL
        threading.Thread(target=wake_driver, daemon=True).start()
    from gpusched_worker.serving import serve_until_ruined

    serve_until_ruined(orders)


main()
