"""What the daemon tells people about itself."""

from typing import Literal

from msgspec import Struct

from gpusched.protocol.devices import DeviceStatus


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
