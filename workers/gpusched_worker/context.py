"""The context: a disposable process that runs one user's jobs on one device."""

import os
import resource
import select
import sys
from time import monotonic

from gpusched.errors import Error
from gpusched.processes import die_with, take_orders
from gpusched.protocol import messages, side, sockets, spinning
from gpusched.protocol.codec import Decoder, encode
from gpusched_worker.device import Device, Ruined
from gpusched_worker.mappings import Mappings
from gpusched_worker.pipeline import Pipeline
from gpusched_worker.progress import Board
from gpusched_worker.work import Resources

_TRIM_AFTER_SECONDS = 2.0
_LONGEST_NAP = 0.002
_NAP_SHARE = 1 / 64  # of the time since anything happened, which bounds the delay that it adds


def open_device(name: str) -> Device:
    if name == "cpu":
        from gpusched_worker.cpu.device import CpuDevice

        return CpuDevice()
    from gpusched_worker.cuda.device import CudaDevice

    return CudaDevice(name.removeprefix("cuda:"))


def serve(address: str, token: bytes, device_name: str, board: int) -> None:
    socket = sockets.connect(address, token)
    doorbell = [socket.fileno()]
    side_socket = side.new_socket()
    side_socket.connect(side.side_path(address))
    side.ask(side_socket, messages.Hello(messages.VERSION, token))
    device = open_device(device_name)
    resources = Resources(device, Mappings(device, side_socket), Board(device, board))

    def report(ran: messages.Ran) -> None:
        socket.send(encode(ran))
        spinning.after_send()

    pipeline = Pipeline(resources, report)
    decoder = Decoder[messages.ToContext](messages.ToContext)
    socket.send(encode(messages.Ready(device.info)))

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


def main() -> None:
    orders = take_orders()
    die_with(orders["parent"])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crashed kernel is no reason to dump core
    try:
        serve(orders["address"], orders["token"].encode(), orders["device"], orders["board"])
    except (Ruined, Error) as error:
        print(error, file=sys.stderr, flush=True)
        if isinstance(error, Ruined):
            os.eventfd_write(orders["ruined"], 1)
        os._exit(1)


if __name__ == "__main__":
    main()
