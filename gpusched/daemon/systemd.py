"""The service manager's notices, its watchdog, and lines for its journal."""

import contextlib
import logging
import os
import re
import socket

from gpusched.daemon.loop import Loop
from gpusched.protocol.side import unix_name

_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


def notify(*lines: str) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices,
            contextlib.suppress(OSError),
        ):
            notices.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, unix_name(path))


def feed_watchdog(loop: Loop) -> None:
    """From the scheduler's own loop, so that it starves when that is stuck."""
    is_ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    if is_ours and (microseconds := int(os.environ.get("WATCHDOG_USEC") or 0)):
        notify("WATCHDOG=1")
        loop.call_later(microseconds / 3e6, lambda: feed_watchdog(loop))


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = re.sub(r"[\0-\x1f\x7f-\x9f]+", " ", super().format(record))
        if "JOURNAL_STREAM" in os.environ and not os.isatty(2):
            return f"<{_PRIORITIES.get(record.levelno, 3)}>{line}"
        return f"gpusched: {line}"


def set_up_logging(level: int) -> None:
    (handler := logging.StreamHandler()).setFormatter(_OneLine())
    logging.basicConfig(level=level, handlers=[handler])
