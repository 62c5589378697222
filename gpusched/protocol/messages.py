"""Every message. Each process accepts only its own union of them."""

from enum import StrEnum
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from gpusched.protocol.codec import Count
from gpusched.protocol.devices import DeviceInfo, DeviceStatus
from gpusched.protocol.jobs import MAX_GUARD_BYTES, OFFSET_BITS, Home, Job, Launch, Measured
from gpusched.protocol.kernels import Binary, Inspection, KernelInfo, Source
from gpusched.protocol.reports import (
    Activity,
    Explanation,
    JobSummary,
    Sensors,
    Span,
    Stats,
    Status,
    Tallies,
)
from gpusched.protocol.splits import SplitReport

VERSION = 1
Jobs = Annotated[list[Job], Meta(min_length=1)]
KernelId = Annotated[int, Meta(gt=0)]  # random, since a user's clients share contexts


class Message(Struct, tag=True, array_like=True):
    pass


class Problem(Struct, frozen=True, array_like=True):
    kind: str  # the name of a class in gpusched.errors
    message: str

    @classmethod
    def of(cls, error: Exception) -> "Problem":
        return cls(type(error).__name__, str(error))


# On the side socket, which tells who a peer is and carries descriptors.


class Hello(Message):
    version: int
    token: bytes = b""  # a context's, from its worker; or an agent's
    is_resuming: bool = False
    user: str = ""  # for whom an agent connects


class Welcome(Message):
    token: bytes  # the identity to use on the ZeroMQ socket
    max_jobs: int  # unfinished at one time
    max_bytes: int
    spill_bytes: int
    client: int = 0
    user: str = ""


class Share(Message):
    """Comes with a memfd. The client picks its number, so that jobs outlive a daemon."""

    segment: Annotated[int, Meta(gt=0, lt=1 << 64 - OFFSET_BITS)]
    size: Count


class Fetch(Message):
    segment: int


class Keep(Message):
    """Comes with a new slab, which the daemon holds so that it outlives the context."""

    segment: int
    size: Count
    on_host: bool


class Shared(Message):
    """Answers Fetch and Keep with the descriptor, where there is one yet."""

    segment: int
    size: int
    pinned: bool


class Unshare(Message):
    segment: int


class Refused(Message):
    request: int  # 0 where no request is to blame
    problem: Problem

    @classmethod
    def of(cls, error: Exception, request: int = 0) -> "Refused":
        return cls(request, Problem.of(error))


SideRequest = Hello | Share | Fetch | Keep | Unshare
SideAnswer = Welcome | Shared | Refused


# Between a client and the scheduler.


class ListDevices(Message):
    request: int


class Devices(Message):
    request: int  # 0: unasked, since a cluster has changed
    devices: list[DeviceStatus]


class AskStatus(Message):
    request: int


class StatusIs(Message):
    request: int
    status: Status


class ListJobs(Message):
    """An admin gets everyone's."""

    request: int
    most: Annotated[int, Meta(ge=1, le=10_000)]


class JobsAre(Message):
    request: int
    jobs: list[JobSummary]


class Explain(Message):
    request: int
    job: str  # its id or its name


class Explained(Message):
    request: int
    explanation: Explanation | None


class AskStats(Message):
    request: int


class StatsAre(Message):
    request: int
    stats: Stats


class AskActivity(Message):
    request: int


class ActivityIs(Message):
    request: int
    activity: Activity


class AskSpans(Message):
    request: int
    after: Count | None  # a span's number; None asks for the latest


class SpansAre(Message):
    request: int
    spans: list[Span]
    latest: int  # the highest number so far


class Condemn(Message):
    """The device has given a wrong bit."""

    request: int
    device: Count
    reason: Annotated[str, Meta(max_length=1000)]


class CancelNamed(Message):
    request: int
    job: str
    user: str = ""  # for an admin: whose jobs of that name


class Drain(Message):
    request: int
    device: Count
    is_drained: bool


class Keeping(Message):
    """For the keeper of detached jobs, or from it. The daemon only passes it on."""

    request: int
    body: Annotated[bytes, Meta(max_length=64 << 20)]  # none: there is no store, or no such client
    creates: bool = False  # the store, if there is none
    client: int = 0
    user: str = ""
    is_admin: bool = False


class NotKept(Message):
    """The keeper's refusal."""

    request: int
    client: int
    problem: Problem


class Resume(Message):
    """After a restart: this many messages define things again, and others wait for them."""

    definitions: Count


class Compile(Message):
    request: int
    kernel: KernelId
    source: Source


class Compiled(Message):
    request: int
    kernel: int
    infos: dict[str, KernelInfo]  # by target
    errors: dict[str, str]  # for the targets that cannot run it


class Inspect(Message):
    request: int
    source: Source
    target: str


class Inspected(Message):
    request: int
    inspection: Inspection


class Submit(Message):
    launches: list[Launch]
    jobs: Jobs


class CreateArray(Message):
    """A resident array of zeros."""

    array: Count
    size: Count
    guard: Annotated[int, Meta(ge=0, le=MAX_GUARD_BYTES)] = 0
    is_lost: bool = False  # with an earlier daemon


class ReleaseArray(Message):
    array: int  # resident, or from client.empty


class DefinePlan(Message):
    request: int
    kernel: KernelId
    launches: list[Launch]
    steps: list[Job]


class Planned(Message):
    request: int
    kernel: int


class FailureSeen(Message):
    """The user has been told, so later jobs may use what the failed one left untouched."""

    cause: int


class Cancel(Message):
    request: int
    jobs: list[int]
    stops_running: bool = True


class Acknowledged(Message):
    request: int
    count: int = 0


class ReleaseKernel(Message):
    kernel: int


class ReleaseFixed(Message):
    fixed: int


class Finished(Message):
    jobs: list[int]
    device: int
    measured: Measured
    split: SplitReport | None = None


class Failed(Message):
    jobs: list[int]
    problem: Problem
    cause: int = 0  # for FailureSeen, where the failure holds arrays up


class Progressed(Message):
    job: int
    repeats: int


class Credit(Message):
    """It replaces the Welcome's."""

    max_jobs: int


Release = ReleaseKernel | ReleaseFixed | ReleaseArray
ForScheduler = Submit | Cancel | CreateArray | DefinePlan | FailureSeen | Release
Question = AskStatus | AskStats | AskActivity | AskSpans | ListJobs | Explain
Inquiry = Question | CancelNamed | Drain | Condemn
FromClient = ForScheduler | Inquiry | Keeping | ListDevices | Resume | Compile | Inspect
Report = StatusIs | StatsAre | ActivityIs | SpansAre | JobsAre | Explained
Answer = Devices | Compiled | Inspected | Planned | Report | Keeping | Acknowledged | Refused
ToClient = Finished | Failed | Progressed | Credit | Answer


# Between the scheduler and its processes.


class Ready(Message):
    device: DeviceInfo | None = None  # from a context
    pid: int = 0  # on its own machine


class Ping(Message):
    """A worker sends it back."""


class Watch(Message):
    """For errors of the card itself."""

    uuid: str


class Sense(Message):
    uuid: str


class Sensed(Message):
    sensors: Sensors | None


class CardFailed(Message):
    reason: str


class StartContext(Message):
    token: bytes
    debug: bool = False


class StopContext(Message):
    token: bytes


class StopRun(Message):
    """End the context once a kernel of this run has run for that long."""

    token: bytes
    run: int
    seconds: float


class Cause(StrEnum):
    """Why a context ended."""

    KERNEL = "kernel"
    STOPPED = "stopped"  # by a timeout or a cancel
    CROWDED = "crowded"  # it could not start, for want of the card's memory
    CARD = "card"
    CARD_MEMORY = "card memory"  # so that resident arrays there cannot be trusted
    UNKNOWN = "unknown"


class ContextExited(Message):
    token: bytes
    cause: Cause
    reason: str
    progress: dict[int, int]  # of its latest runs
    overdue: tuple[int, int] | None = None  # the run that passed its timeout, and its progress
    overruns: dict[int, list[int]] = {}  # by run, the indices of the jobs


class Load(Message):
    kernel: int
    binary: Binary


class LoadPlan(Message):
    kernel: int
    launches: list[Launch]
    steps: list[Job]


class Run(Message):
    run: int
    launches: list[Launch]
    jobs: list[Job]
    homes: dict[int, Home]  # by the resident array's id
    after: list[int]  # runs in the same context whose work on those arrays comes first
    repeat: int = 1
    problem: Problem | None = None  # its arrays did not reach the context's machine
    signs_as: int | None = None  # a device's index, if it is to write its one job's receipt


class Move(Message):
    """A run that copies a resident array, or fills it with zeros."""

    run: int
    source: Home | None
    target: Home
    version: int = 0  # of the source's bytes
    problem: Problem | None = None


class Ran(Message):
    """With neither timings nor a problem, it did not run, because one that it came after failed."""

    run: int
    measured: Measured | None
    problem: Problem | None = None
    had_effects: bool = False  # before the problem, on resident arrays
    overruns: dict[int, Problem] = {}  # by the job's index in the run
    is_signed: bool = False


class Configure(Message):
    """For an agent: the daemon's settings."""

    settings: dict[str, Any]


class Tallied(Message):
    tallies: Tallies


class Capacity(Message):
    """Of the Ray cluster, in devices."""

    kind: Literal["cuda", "cpu"]
    total: int
    free: int


class Wanted(Message):
    """How many actors to have, with those that wait for a device."""

    count: int


class Granted(Message):
    """An actor has its device. A *post* is that place, until the actor ends."""

    post: int
    node: str
    is_near: bool  # it shares the daemon's memory
    latency: float
    byte_seconds: float


class Assign(Message):
    post: int
    token: bytes
    orders: dict[str, Any]  # for its worker


class Dismiss(Message):
    post: int


class PostLost(Message):
    post: int
    reason: str


class Build(Message):
    source: Source
    targets: list[str]


class Built(Message):
    binaries: dict[str, Binary]
    errors: dict[str, str]


FromWorker = Ready | Ping | ContextExited | CardFailed | Sensed
ToWorker = Unshare | Ping | Watch | Sense | StartContext | StopContext | StopRun
FromContext = Ready | Ran
ToContext = Run | Move | Load | LoadPlan | ReleaseKernel | ReleaseFixed | Unshare
FromCompiler = Ready | Built | Inspected | Refused
ToCompiler = Build | Inspect
FromBridge = Capacity | Granted | PostLost | Refused
ToBridge = Wanted | Assign | Dismiss
FromAgent = Ready | Keeping | NotKept | FromBridge
ToAgent = Configure | Keeping | Tallied | ToBridge
