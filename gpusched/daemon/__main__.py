"""The private daemon of `gs.local`."""

import os
import sys
from typing import TYPE_CHECKING, Any

from gpusched.daemon.starting import start_daemon
from gpusched.errors import Error
from gpusched.linux import pidfd_open
from gpusched.processes import take_orders

if TYPE_CHECKING:
    from gpusched.config import Config


def read_config(settings: dict[str, Any]) -> "Config":
    from gpusched.config import make_config  # once the worker has been started

    return make_config(settings)


def main() -> None:
    orders = take_orders()
    # A death signal would follow the thread that started us, where this follows the program.
    program = pidfd_open(orders["parent"])
    if os.getppid() == orders["parent"]:
        daemon = start_daemon(lambda: read_config(orders["settings"]), is_service=False)
        daemon.loop.watch(program, daemon.stop)
        daemon.serve()


try:
    main()
except Error as error:
    sys.exit(f"gpusched: {error}")
