"""Starts a daemon, whose first worker imports while the daemon does."""

import logging
import resource
from collections.abc import Callable
from typing import TYPE_CHECKING

from gpusched.processes import prestarted

if TYPE_CHECKING:
    from gpusched.config import Config
    from gpusched.daemon.server import Daemon


def start_daemon(read_config: Callable[[], "Config"], is_service: bool) -> "Daemon":
    """One that is no service is a program's private daemon."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with prestarted("gpusched_worker"):
        from gpusched.daemon.server import Daemon
        from gpusched.daemon.systemd import set_up_logging

        set_up_logging(logging.INFO if is_service else logging.WARNING)
        return Daemon(read_config, is_service)
