"""The daemon's side of a client: what it may ask, and what is freed when it leaves."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from gpusched.daemon.compilers import Outcome, Request
from gpusched.daemon.loop import Peer
from gpusched.errors import CompileError, Denied, Error, Unavailable
from gpusched.protocol import messages
from gpusched.protocol.codec import Decoder
from gpusched.scheduler import events

if TYPE_CHECKING:
    from gpusched.daemon.server import Daemon

_MAX_COMPILES = 64  # that one client has waiting


class Client(Peer):
    decoder = Decoder[messages.FromClient](messages.FromClient)

    def __init__(self, daemon: "Daemon", user: int, disconnect: Callable[[], None]) -> None:
        super().__init__(daemon.loop)
        self._daemon, self.user, self.disconnect = daemon, user, disconnect
        self.id = next(daemon.state.ids)
        self.segments: set[int] = set()
        self._compiles = 0
        daemon.clients[self.id] = self
        daemon.tell(events.ClientJoined(self.id, user))

    def send(self, message: messages.Message) -> bool:
        if not (sent := super().send(message)):
            self.disconnect()  # a lost result would leave it waiting for ever
        return sent

    def receive(self, message: messages.FromClient) -> None:
        match message:
            case messages.ListDevices():
                self._daemon.fleet.when_started(partial(self._list_devices, message.request))
            case messages.Compile() | messages.Inspect():
                self._compile(message)
            case _:
                self._daemon.tell(events.ClientSent(self.id, message))

    def leave(self) -> None:
        daemon = self._daemon
        self.forget()
        del daemon.clients[self.id]
        daemon.compilers.abandon(self)
        daemon.tell(events.ClientLeft(self.id))
        for segment in self.segments:
            daemon.segments.remove(segment)

    def _refuse(self, request: int, error: Error) -> None:
        self.send(messages.Refused(request, messages.Problem.of(error)))

    def _list_devices(self, request: int) -> None:
        self.send(
            messages.Devices(request, [worker.status for worker in self._daemon.fleet.workers])
        )

    def _compile(self, message: messages.Compile | messages.Inspect) -> None:
        targets = sorted({worker.target for worker in self._daemon.state.workers.values()})
        if self._compiles >= _MAX_COMPILES:
            error = Denied(f"A client may have {_MAX_COMPILES} compiles waiting.")
            return self._refuse(message.request, error)
        if isinstance(message, messages.Compile) and not targets:
            return self._refuse(message.request, Unavailable("The daemon has no working device."))
        self._compiles += 1
        work = (
            message
            if isinstance(message, messages.Inspect)
            else messages.Build(message.source, targets)
        )
        return self._daemon.compilers.ask(
            Request(self, work, partial(self._answer, message.request))
        )

    def _answer(self, request: int, outcome: Outcome) -> None:
        self._compiles -= 1
        if self.id not in self._daemon.clients:
            return
        if not isinstance(outcome, messages.Built):
            outcome.request = request
            self.send(outcome)
        elif not outcome.binaries:
            self._refuse(request, CompileError("\n".join(dict.fromkeys(outcome.errors.values()))))
        else:
            kernel = next(self._daemon.state.ids)
            self._daemon.tell(events.KernelBuilt(self.id, kernel, outcome.binaries))
            infos = {target: binary.info for target, binary in outcome.binaries.items()}
            self.send(messages.Compiled(request, kernel, infos, outcome.errors))
