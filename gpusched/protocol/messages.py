"""Every message. Each process accepts only its own union of them."""

from typing import Annotated

from msgspec import Meta, Struct

from gpusched.protocol.devices import DeviceInfo, DeviceStatus
from gpusched.protocol.jobs import Count, Job, Launch, Measured
from gpusched.protocol.kernels import Binary, Inspection, KernelInfo, Source

VERSION = 1
Jobs = Annotated[list[Job], Meta(min_length=1)]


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
    token: bytes = b""  # a context's, from its worker


class Welcome(Message):
    token: bytes  # the identity to use on the ZeroMQ socket
    max_jobs: int  # unfinished at one time
    max_bytes: int


class Share(Message):
    """Comes with a memfd."""

    size: Count


class Fetch(Message):
    segment: int


class Shared(Message):
    segment: int
    size: int
    pinned: bool


class Unshare(Message):
    segment: int


class Refused(Message):
    request: int  # 0 where no request is to blame
    problem: Problem


SideRequest = Hello | Share | Fetch | Unshare
SideAnswer = Welcome | Shared | Refused


# Between a client and the scheduler.


class ListDevices(Message):
    request: int


class Devices(Message):
    request: int
    devices: list[DeviceStatus]


class Compile(Message):
    request: int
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
    launch: Launch
    jobs: Jobs


class Cancel(Message):
    request: int
    jobs: list[int]


class Acknowledged(Message):
    request: int


class ReleaseKernel(Message):
    kernel: int


class ReleaseFixed(Message):
    fixed: int


class Finished(Message):
    jobs: list[int]
    device: int
    measured: Measured


class Failed(Message):
    jobs: list[int]
    problem: Problem


FromClient = Submit | Cancel | ListDevices | Compile | Inspect | ReleaseKernel | ReleaseFixed
Answer = Devices | Compiled | Inspected | Acknowledged | Refused
ToClient = Finished | Failed | Answer


# Between the scheduler and its processes.


class Ready(Message):
    device: DeviceInfo | None = None  # from a context


class StartContext(Message):
    token: bytes


class StopContext(Message):
    token: bytes


class ContextExited(Message):
    token: bytes
    faulted: bool  # a kernel did it
    reason: str


class Load(Message):
    kernel: int
    binary: Binary


class Run(Message):
    run: int
    launch: Launch
    jobs: Jobs


class Ran(Message):
    run: int
    measured: Measured | None
    problem: Problem | None = None


class Build(Message):
    source: Source
    targets: list[str]


class Built(Message):
    binaries: dict[str, Binary]
    errors: dict[str, str]


FromWorker = Ready | ContextExited
ToWorker = StartContext | StopContext
FromContext = Ready | Ran
ToContext = Run | Load | ReleaseKernel | ReleaseFixed | Unshare
FromCompiler = Ready | Built | Inspected | Refused
ToCompiler = Build | Inspect
