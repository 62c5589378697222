"""The compiler processes. Each takes one request at a time, and is killed if it overruns."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from gpusched.config import Config
from gpusched.daemon.children import Child
from gpusched.daemon.loop import Loop, Peer
from gpusched.errors import CompileError
from gpusched.protocol import messages, spinning
from gpusched.protocol.codec import Decoder
from gpusched.units import size_text

_MAX_PROCESSES = max(2, min(4, spinning.CORES // 2))
Outcome = messages.Built | messages.Inspected | messages.Refused


@dataclass
class Request:
    asker: Peer
    message: messages.ToCompiler
    on_outcome: Callable[[Outcome], None]


class Compiler(Peer):
    decoder = Decoder[messages.FromCompiler](messages.FromCompiler)

    def __init__(self, pool: "Compilers") -> None:
        config = pool.config
        super().__init__(pool.loop)
        self.child = Child(
            self,
            self.on_exit,
            "gpusched_worker.compiler",
            pool.address,
            cache_folder=str(config.cache_folder),
            cache_bytes=int(config.cache_size),
            memory_bytes=int(config.compile_memory),
        )
        self._pool = pool
        self.ready = False
        self.request: Request | None = None
        self.deadline = 0.0

    def receive(self, message: messages.FromCompiler) -> None:
        request, self.request, self.ready = self.request, None, True
        if request and not isinstance(message, messages.Ready):
            request.on_outcome(message)
        self._pool.hand_out()

    def on_exit(self, how: str) -> None:
        pool = self._pool
        pool.processes.remove(self)
        if not self.ready and pool.waiting:
            _refuse(
                pool.waiting.popleft(), f"The compiler {how} as it started. See the daemon's log."
            )
        elif self.request and monotonic() >= self.deadline:
            seconds = pool.config.compile_time
            _refuse(self.request, f"Compiling took over {seconds:g} s, the limit (compile_time).")
        elif self.request:
            limit = size_text(pool.config.compile_memory)
            _refuse(
                self.request,
                f"The compiler {how}. The source may nest too deeply, or need more than "
                f"{limit} (compile_memory).",
            )
        pool.hand_out()


def _refuse(request: Request, reason: str) -> None:
    request.on_outcome(messages.Refused.of(CompileError(reason)))


class Compilers:
    def __init__(self, loop: Loop, address: str, config: Config) -> None:
        self.loop, self.address, self.config = loop, address, config
        self.waiting: deque[Request] = deque()
        self.processes = [Compiler(self)]

    def ask(self, request: Request) -> None:
        self.waiting.append(request)
        self.hand_out()

    def abandon(self, asker: Peer) -> None:
        self.waiting = deque(request for request in self.waiting if request.asker is not asker)
        for process in self.processes:
            if process.request and process.request.asker is asker:
                process.child.kill()

    def hand_out(self) -> None:
        for process in self.processes:
            if self.waiting and process.ready and not process.request:
                process.request = self.waiting.popleft()
                process.deadline = monotonic() + self.config.compile_time
                process.send(process.request.message)
        starting = sum(not process.ready for process in self.processes)
        if len(self.waiting) > starting and len(self.processes) < _MAX_PROCESSES:
            self.processes.append(Compiler(self))

    def enforce_deadlines(self) -> float | None:
        """Seconds until the next one."""
        soonest = None
        for process in self.processes:
            if process.request and (left := process.deadline - monotonic()) <= 0:
                process.child.kill()
            elif process.request:
                soonest = min(left, soonest or left)
        return soonest
