"""What the scheduler knows.

A job is *blocked* until the jobs that it comes after have ended, then *queued*, then part of a
*run*: jobs of one launch that go to one context together. It leaves its client's table when it
ends, which happens once. A run's memory and predicted time are charged to its worker while the
run is in flight, and a worker with room for another run is *open*.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from itertools import count

from msgspec import Struct

from gpusched.protocol.jobs import Job, Launch
from gpusched.protocol.kernels import Binary
from gpusched.scheduler.costs import Costs, Speeds
from gpusched.scheduler.events import Action

MIN_RUNS = 3  # one uploading, one computing, one downloading
MAX_RUNS = 8
WINDOW_SECONDS = 0.004  # of work in flight, which hides the way to the context and back


class Stage(Enum):
    BLOCKED = "blocked"
    QUEUED = "queued"
    RUNNING = "running"
    ENDED = "ended"


class Task(Struct, eq=False, gc=False):
    """The scheduler's record of a job."""

    job: Job
    launch: Launch
    stage: Stage
    attempt: int = 1
    suspect: bool = False  # of a fault, so it runs alone
    blockers: int = 0
    dependents: "list[Task] | None" = None


@dataclass(eq=False)
class Kernel:
    name: str
    binaries: dict[str, Binary]
    costs: Costs = field(default_factory=Costs)


@dataclass(eq=False)
class Client:
    id: int
    user: int
    tasks: dict[int, Task] = field(default_factory=dict)
    kernels: dict[int, Kernel] = field(default_factory=dict)
    present: bool = True


QueueKey = tuple[Client, tuple[int, ...] | None]  # and the devices that its jobs may run on


@dataclass(eq=False, slots=True)
class Run:
    client: Client
    tasks: list[Task]
    speeds: Speeds
    seconds: float
    memory: int


@dataclass(eq=False)
class Context:
    id: int
    worker: "Worker"
    user: int
    heap: int  # CUDA fixes the heap's size for a process's life
    runs: dict[int, Run] = field(default_factory=dict)
    kernels: set[int] = field(default_factory=set)
    fixed: dict[int, tuple[Client, int]] = field(default_factory=dict)  # whose, and how many bytes
    closing: bool = False


@dataclass(eq=False)
class Worker:
    id: int
    target: str
    memory: int
    up: bool = True
    used: int = 0
    runs: int = 0
    backlog: float = 0.0  # predicted seconds in flight
    due: float = 0.0  # when that work should end
    contexts: dict[tuple[int, int], Context] = field(default_factory=dict)  # by user and heap

    @property
    def has_room(self) -> bool:
        short = self.runs < MAX_RUNS and self.backlog < WINDOW_SECONDS
        return self.up and (self.runs < MIN_RUNS or short)


@dataclass
class State:
    max_jobs: int
    now: float = 0.0
    workers: dict[int, Worker] = field(default_factory=dict)
    open: OrderedDict[Worker, None] = field(default_factory=OrderedDict)  # the idle ones first
    clients: dict[int, Client] = field(default_factory=dict)
    contexts: dict[int, Context] = field(default_factory=dict)
    # The queue that was served longest ago is first. Cancelled jobs are skipped, not removed.
    queues: OrderedDict[QueueKey, deque[Task]] = field(default_factory=OrderedDict)
    suspects: Counter[int] = field(default_factory=Counter)  # queued ones, by user
    holding: bool = False  # a job waits for a faster device, so time matters
    ids: Iterator[int] = field(default_factory=lambda: count(1))
    actions: list[Action] = field(default_factory=list)

    def queue_for(self, client: Client, launch: Launch) -> deque[Task]:
        key = client, launch.devices
        if (queue := self.queues.get(key)) is None:
            queue = self.queues[key] = deque()
            # A newcomer has waited longest, unless it has only just emptied its queue.
            self.queues.move_to_end(key, last=len(client.tasks) > 0)
        return queue

    def review(self, worker: Worker) -> None:
        if worker.has_room:
            self.open[worker] = None
            self.open.move_to_end(worker, last=worker.runs > 0)
        else:
            self.open.pop(worker, None)
