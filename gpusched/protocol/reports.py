"""What the daemon tells people about itself."""

from typing import Literal

from msgspec import Struct

from gpusched.protocol.devices import DeviceStatus

STAGES = ("upload", "kernel", "download")
MAX_SPANS = 1000  # in one answer


class DeviceLoad(Struct, frozen=True):
    status: DeviceStatus
    used: int  # bytes
    contexts: int
    running: int  # jobs


class UserLoad(Struct, frozen=True):
    name: str
    weight: float
    clients: int
    waiting: int
    running: int
    device_memory: int
    gpu_seconds: float


class Status(Struct, frozen=True):
    devices: list[DeviceLoad]
    users: list[UserLoad]
    is_stopping: bool = False


class JobSummary(Struct, frozen=True):
    id: str
    user: str
    name: str
    kernel: str
    state: Literal["blocked", "queued", "running", "failed", "done", "cancelled"]
    age: float  # seconds since it was submitted
    priority: int = 0
    devices: list[int] = []
    detail: str = ""


class Explanation(Struct, frozen=True):
    job: JobSummary
    reason: str
    story: list[tuple[float, str]]  # seconds ago, and what happened


class KernelStats(Struct, frozen=True):
    """Times are seconds. A shard counts as a job, and a plan's replays count as "The plan"."""

    user: str
    kernel: str
    device: int
    count: int
    median: float
    p99: float
    computing: float  # in all
    copying: float


class Stats(Struct, frozen=True):
    kernels: list[KernelStats]  # those that have taken longest first
    gpu_seconds: dict[str, float]  # by user


class Span(Struct, frozen=True, array_like=True, gc=False):
    """Jobs that ran together on one stream. A stage is its start and its seconds."""

    number: int  # it rises as they end
    user: str
    kernel: str
    name: str
    jobs: int
    device: int
    stream: int
    stages: tuple[tuple[float, float] | None, ...]  # in the order of STAGES


class Program(Struct, frozen=True):
    pid: int
    name: str
    memory: int | None


class Sensors(Struct, frozen=True):
    """From NVML, for the whole card. None is what it cannot tell."""

    use: int | None  # percent of the time
    used: int | None  # bytes
    memory: int | None
    temperature: int | None  # Celsius
    power: float | None  # watts
    power_limit: float | None
    others: list[Program]


class Fault(Struct, frozen=True):
    ago: float
    subject: str  # a job or a device
    kind: str
    message: str


class Activity(Struct, frozen=True):
    now: float  # on the clock of the spans
    status: Status
    sensors: list[Sensors | None]  # for each device
    jobs: list[JobSummary]
    faults: list[Fault]  # the latest first


class Tallies(Struct, frozen=True):
    """Since the daemon started, for Prometheus."""

    status: Status
    outcomes: dict[str, int]  # "done", or an error's name
    stages: dict[str, tuple[list[tuple[float, int]], float]]  # jobs up to each bound, and the sum
    incidents: list[dict[str, int]]  # for each device
    pinned: int
    spilled: int
