"""The worker: starts and ends one device's contexts. It runs no user code, so it always answers."""

import os
import select
import signal

import zmq

from gpusched.processes import describe_exit, die_with, spawn, take_orders, wake_on
from gpusched.protocol import messages, sockets
from gpusched.protocol.codec import Decoder, encode
from gpusched_worker import progress

_REASON_BYTES = 2000
# How a kernel on the CPU device takes its process down.
_FAULT_SIGNALS = {
    -signal.SIGSEGV: "it used an illegal or misaligned address, or overflowed its stack.",
    -signal.SIGBUS: "it used an illegal address.",
    -signal.SIGFPE: "it divided an integer by zero.",
    -signal.SIGILL: "it used an illegal address, or trapped.",
    -signal.SIGTRAP: "it trapped.",
    -signal.SIGABRT: "it aborted.",
}


class ContextProcess:
    def __init__(self, token: bytes, address: str, device: str) -> None:
        self.token = token
        self._stderr = os.memfd_create("stderr")  # a failed assert's text arrives here
        self._board = progress.create_board()
        # A ruined context says so here, since ending a CUDA process takes a tenth of a second.
        self.ruined = os.eventfd(0)
        orders = {"address": address, "device": device, "token": token.decode()}
        shared = {"board": self._board, "ruined": self.ruined}
        self.process = spawn(
            "gpusched_worker.context", orders | shared, self._stderr, (*shared.values(),)
        )
        self.exited = os.pidfd_open(self.process.pid)

    def last_words(self) -> messages.ContextExited:
        is_ruined = bool(select.select([self.ruined], [], [], 0)[0])
        status = 0 if is_ruined else self.process.wait()
        start = max(0, os.fstat(self._stderr).st_size - _REASON_BYTES)
        lines = os.pread(self._stderr, _REASON_BYTES, start).decode(errors="replace").splitlines()
        if status in _FAULT_SIGNALS:
            lines.append(_FAULT_SIGNALS[status])
        elif status < 0 or not lines:
            lines.append(f"the context {describe_exit(status)}.")
        faulted, reason = is_ruined or status in _FAULT_SIGNALS, "\n".join(reversed(lines[-2:]))
        return messages.ContextExited(self.token, faulted, reason, progress.read_board(self._board))

    def close(self) -> None:
        self.process.wait()
        for descriptor in (self._stderr, self._board, self.ruined, self.exited):
            os.close(descriptor)


def main() -> None:
    orders = take_orders()
    die_with(orders["parent"])
    terminated = wake_on(signal.SIGTERM)
    socket = sockets.connect(orders["address"], orders["token"].encode())
    decoder = Decoder[messages.ToWorker](messages.ToWorker)
    poller = zmq.Poller()
    poller.register(terminated, zmq.POLLIN)
    poller.register(socket, zmq.POLLIN)
    contexts: dict[int, ContextProcess] = {}  # by each descriptor that is watched
    socket.send(encode(messages.Ready()))
    try:
        while (ready := poller.poll()[0][0]) != terminated:
            if ready is not socket:
                context = contexts[ready]
                if contexts.pop(context.ruined, None):
                    poller.unregister(context.ruined)
                    socket.send(encode(context.last_words()))
                if ready == context.exited:
                    poller.unregister(ready)
                    contexts.pop(ready).close()
            elif isinstance(message := decoder.decode(socket.recv()), messages.StartContext):
                context = ContextProcess(message.token, orders["address"], orders["device"])
                for descriptor in (context.ruined, context.exited):
                    contexts[descriptor] = context
                    poller.register(descriptor, zmq.POLLIN)
            else:
                for context in contexts.values():
                    if context.token == message.token:
                        context.process.kill()
    finally:
        for context in contexts.values():
            context.process.kill()
        for context in contexts.values():
            context.process.wait()


main()
