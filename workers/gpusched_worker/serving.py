"""A context's loop: it takes runs from the daemon, and reports how they ended."""

import itertools
import os
import select
import sys
import threading
from time import monotonic
from typing import Any

from gpusched.errors import Crowded, Error
from gpusched.protocol import messages, side, sockets, spinning
from gpusched.protocol.codec import Decoder, encode
from gpusched.protocol.messages import Cause
from gpusched_worker import known_answer, progress
from gpusched_worker.device import Device, Ruined
from gpusched_worker.mappings import Mappings
from gpusched_worker.pipeline import Pipeline
from gpusched_worker.work import Resources

_TRIM_AFTER_SECONDS = 2.0
_PULSE_MILLISECONDS = 500
_LONGEST_NAP = 0.002
_NAP_SHARE = 1 / 64  # of the time since anything happened, which bounds the delay that it adds


def open_device(name: str, is_sanitized: bool) -> Device:
    if name == "cpu":
        from gpusched_worker.cpu.device import CpuDevice

        return CpuDevice()
    from gpusched_worker.cuda.device import CudaDevice

    return CudaDevice(name.removeprefix("cuda:"), is_sanitized)


def keep_pulse(board: int, side_socket: Any) -> None:
    """It also ends a context whose daemon has gone, where no death signal reaches it."""
    poller = select.poll()
    poller.register(side_socket, select.POLLHUP)
    for count in itertools.count(1):
        progress.beat(board, count)
        if poller.poll(_PULSE_MILLISECONDS):
            os._exit(1)


def serve(orders: dict[str, Any]) -> None:
    address, token, board = orders["address"], orders["token"].encode(), orders["board"]
    socket = sockets.connect(address, token)
    doorbell = [socket.fileno()]
    side_socket = side.join_as_context(address, token)
    threading.Thread(target=keep_pulse, args=(board, side_socket), daemon=True).start()
    device = open_device(orders["device"], orders["is_wrapped"])
    known_answer.run_test(device)
    resources = Resources(
        device, Mappings(device, side_socket), progress.Board(board, orders["timed"], device.pin)
    )

    def report(ran: messages.Ran) -> None:
        socket.send(encode(ran))
        spinning.after_send()

    pipeline = Pipeline(resources, report)
    decoder = Decoder[messages.ToContext](messages.ToContext)
    socket.send(encode(messages.Ready(device.info, os.getpid())))

    last_news = monotonic()
    while True:
        if pipeline.advance():
            last_news = monotonic()
        if sockets.is_readable(socket):
            pipeline.accept(decoder.decode(socket.recv()))
            last_news = monotonic()
            continue
        quiet = monotonic() - last_news
        if quiet < (spinning.BUSY_SPIN_SECONDS if pipeline.is_busy else spinning.SPIN_SECONDS):
            spinning.pause()
            continue
        spinning.before_sleep()
        if pipeline.is_busy:
            select.select(doorbell, [], [], min(quiet * _NAP_SHARE, _LONGEST_NAP))
        elif not socket.poll(int(_TRIM_AFTER_SECONDS * 1000)):
            device.trim()
            socket.poll()


def serve_until_ruined(orders: dict[str, Any]) -> None:
    try:
        serve(orders)
    except (Ruined, Error) as error:
        print(error, file=sys.stderr, flush=True)
        cause = Cause.CROWDED if isinstance(error, Crowded) else Cause.CARD
        cause = error.cause if isinstance(error, Ruined) else cause
        os.eventfd_write(orders["ruined"], 1 + list(Cause).index(cause))
        os._exit(1)
