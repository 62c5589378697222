"""The daemon's side of a client: what it may ask, and what is freed when it leaves."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpusched.daemon import inquiries
from gpusched.daemon.compilers import Outcome, Request
from gpusched.daemon.loop import Peer
from gpusched.errors import CompileError, Denied, Error, ProtocolError, Unavailable
from gpusched.protocol import messages
from gpusched.protocol.codec import Decoder
from gpusched.protocol.side import Credentials
from gpusched.scheduler import events
from gpusched.scheduler.admission import MAX_ARRAYS, MAX_KERNELS

if TYPE_CHECKING:
    from gpusched.daemon.server import Daemon

_MAX_COMPILES = 64  # that one client has waiting


class Client(Peer):
    decoder = Decoder[messages.FromClient](messages.FromClient)

    def __init__(
        self,
        daemon: "Daemon",
        user: str,
        credentials: Credentials | None,
        disconnect: Callable[[], None],
        is_resuming: bool,
        is_keepers: bool,
    ) -> None:
        """An agent's client has no credentials of its own."""
        super().__init__(daemon.loop)
        self._daemon, self.user, self.credentials = daemon, user, credentials
        self.id, self.disconnect = next(daemon.client_numbers), disconnect
        self.segments: set[int] = set()
        self._compiles, self._is_late = 0, daemon.is_stopping
        # While it resumes, its messages are taken one at a time.
        self._backlog = deque[messages.FromClient]() if is_resuming else None
        self._definitions: int | None = None
        daemon.clients[self.id] = self
        quota = daemon.config.quota_of(user)
        daemon.tell(events.ClientJoined(self.id, user, quota, is_keepers, is_resuming))

    def welcome(self) -> messages.Welcome:
        config, state = self._daemon.config, self._daemon.state
        jobs = state.credit_of(state.users[self.user])
        sizes = int(config.max_queued_memory), int(config.spill_memory)
        return messages.Welcome(self.token, jobs, *sizes, self.id, self.user)

    def send(self, message: messages.Message) -> bool:
        """One that is still connecting may miss a Credit, and then keeps its earlier one."""
        if not (sent := super().send(message)) and type(message) is not messages.Credit:
            self.disconnect()  # a lost result would leave it waiting for ever
        return sent

    def receive(self, message: messages.FromClient) -> None:
        if self._backlog is None:
            self._obey(message)
        elif isinstance(message, messages.Resume):
            self._daemon.fleet.when_started(partial(self._resume, message.definitions))
        elif len(self._backlog) < self._daemon.config.max_queued_jobs + MAX_ARRAYS:
            self._backlog.append(message)
            self._catch_up()
        else:
            self.disconnect()

    def _resume(self, definitions: int) -> None:
        self._definitions = definitions
        self._catch_up()

    def _catch_up(self) -> None:
        while (backlog := self._backlog) is not None and self._definitions is not None:
            if self._compiles or self.id not in self._daemon.clients:
                return
            if not backlog:
                self._backlog = backlog if self._definitions > 0 else None
                return
            self._definitions -= 1
            self._obey(backlog.popleft())

    def _obey(self, message: messages.FromClient) -> None:
        match message:
            case messages.Submit() if self._is_late:
                problem = messages.Problem.of(Unavailable("The daemon is stopping."))
                self.send(messages.Failed([job.id for job in message.jobs], problem))
            case messages.Submit():
                if not self._daemon.is_stopping:  # or its client sends it to the next daemon
                    self._daemon.tell(events.ClientSent(self.id, message))
            case messages.Resume():
                self.refuse(0, ProtocolError("Resume is not expected here."))
            case messages.ListDevices():
                self._daemon.fleet.when_started(partial(self.list_devices, message.request))
            case messages.Compile() | messages.Inspect():
                self._compile(message)
            case messages.Keeping():
                self._daemon.agents.pass_to_keeper(self, message)
            case _ if isinstance(message, messages.Inquiry):
                try:
                    inquiries.answer(self._daemon, self.user, message, self.send)
                except Error as error:
                    self.refuse(message.request, error)
            case _:
                self._daemon.tell(events.ClientSent(self.id, message))

    def leave(self) -> None:
        daemon = self._daemon
        self.forget()
        del daemon.clients[self.id]
        daemon.compilers.abandon(self)
        daemon.agents.forget(self.id)
        daemon.tell(events.ClientLeft(self.id))
        for segment in self.segments:
            daemon.segments.remove(segment)

    def refuse(self, request: int, error: Error) -> None:
        self.send(messages.Refused.of(error, request))

    def list_devices(self, request: int) -> None:
        if failure := self._daemon.fleet.failure:
            return self.refuse(request, failure)
        quota = self._daemon.config.quota_of(self.user).device_memory or 1 << 60
        devices = [
            replace(d, memory=min(d.memory, int(quota))) for d in inquiries.statuses(self._daemon)
        ]
        self.send(messages.Devices(request, devices))
        return None

    def _compile(self, message: messages.Compile | messages.Inspect) -> None:
        targets = sorted(self._daemon.state.targets)
        if self._compiles >= _MAX_COMPILES:
            error = Denied(f"A client may have {_MAX_COMPILES} compiles waiting.")
            return self.refuse(message.request, error)
        if len(self._daemon.state.clients[self.id].kernels) > MAX_KERNELS:
            return self.refuse(
                message.request, Denied(f"A client may hold {MAX_KERNELS:,} kernels.")
            )
        if isinstance(message, messages.Compile) and not targets:
            return self.refuse(message.request, self._daemon.fleet.lack())
        self._compiles += 1
        work = (
            message
            if isinstance(message, messages.Inspect)
            else messages.Build(message.source, targets)
        )
        return self._daemon.compilers.ask(Request(self, work, partial(self._answer, message)))

    def _answer(self, asked: messages.Compile | messages.Inspect, outcome: Outcome) -> None:
        request, self._compiles = asked.request, self._compiles - 1
        if self.id not in self._daemon.clients:
            return
        if not isinstance(outcome, messages.Built):
            outcome.request = request
            self.send(outcome)
        elif not outcome.binaries:
            self.refuse(request, CompileError("\n".join(dict.fromkeys(outcome.errors.values()))))
        elif isinstance(asked, messages.Compile):
            kernel = asked.kernel
            self._daemon.tell(events.KernelBuilt(self.id, kernel, outcome.binaries))
            infos = {target: binary.info for target, binary in outcome.binaries.items()}
            self.send(messages.Compiled(request, kernel, infos, outcome.errors))
        self._catch_up()
