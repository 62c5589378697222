"""The private daemon of `gs.local`."""

import logging
import os
import sys

from gpusched.config import make_config
from gpusched.daemon.server import Daemon
from gpusched.daemon.systemd import set_up_logging
from gpusched.errors import Error
from gpusched.linux import pidfd_open
from gpusched.processes import take_orders


def main() -> None:
    orders = take_orders()
    set_up_logging(logging.WARNING)
    # A death signal would follow the thread that started us, where this follows the program.
    program = pidfd_open(orders["parent"])
    if os.getppid() == orders["parent"]:
        daemon = Daemon(lambda: make_config(orders["settings"]), is_service=False)
        daemon.loop.watch(program, daemon.stop)
        daemon.serve()


try:
    main()
except Error as error:
    sys.exit(f"gpusched: {error}")
