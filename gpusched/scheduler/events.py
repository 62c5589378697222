"""What the scheduler is told, and what it asks for in return."""

from msgspec import Struct

from gpusched.protocol import messages
from gpusched.protocol.kernels import Binary
from gpusched.quotas import Quota


class WorkerReady(Struct):
    worker: int
    target: str
    memory: int
    uuid: str = ""
    peers: tuple[str, ...] = ()
    threads: int = 0  # that it runs at once
    max_contexts: int = 16
    is_drained: bool = False
    latency: float = 0.0  # to another machine and back
    byte_seconds: float = 0.0


class WorkerLost(Struct):
    worker: int
    returning: bool  # jobs may wait for it, or for another in its place
    loses_memory: bool = False  # as one that is not returning always does


class WorkerQuarantined(Struct):
    """It gets no jobs until it is ready again."""

    worker: int
    is_memory_bad: bool


class WorkerDrained(Struct):
    worker: int
    is_drained: bool


class QuotaChanged(Struct):
    user: str
    quota: Quota


class ClientJoined(Struct):
    client: int
    user: str
    quota: Quota = Quota()
    is_keepers: bool = False
    is_resuming: bool = False  # with as many jobs as an earlier daemon allowed it


class ClientLeft(Struct):
    client: int


class KernelBuilt(Struct):
    client: int
    kernel: int
    binaries: dict[str, Binary]


class ClientSent(Struct):
    client: int
    message: messages.ForScheduler


class RunEnded(Struct):
    context: int
    message: messages.Ran


class RunSigned(Struct):
    """Its receipt has been written. This comes before the loss of its context or its client."""

    context: int
    run: int


class ContextLost(Struct):
    context: int
    cause: messages.Cause
    reason: str
    progress: dict[int, int] | None = None  # by run, where it is known
    overdue: tuple[int, int] | None = None
    overruns: dict[int, list[int]] = {}


class Tick(Struct):
    """Time has passed."""


class ToClient(Struct):
    client: int
    message: messages.ToClient


class ToContext(Struct):
    context: int
    message: messages.ToContext


class OpenContext(Struct):
    context: int
    worker: int
    user: str
    debug: bool


class StopRun(Struct):
    """Close the context if a kernel of this run goes on for that long."""

    context: int
    run: int
    seconds: float


class Accuse(Struct):
    """Answered by WorkerQuarantined."""

    worker: int
    reason: str


class CloseContext(Struct):
    """Answered by ContextLost, once the process has gone."""

    context: int


class OpenSlab(Struct):
    """This user's contexts may now make it and map it."""

    slab: int
    user: str
    worker: int | None  # None is the host


class CloseSlab(Struct):
    slab: int


Event = (
    WorkerReady
    | WorkerLost
    | WorkerQuarantined
    | WorkerDrained
    | QuotaChanged
    | ClientJoined
    | ClientLeft
    | KernelBuilt
    | ClientSent
    | RunEnded
    | RunSigned
    | ContextLost
    | Tick
)
Action = ToClient | ToContext | OpenContext | CloseContext | StopRun | Accuse | OpenSlab | CloseSlab
