"""What the scheduler knows.

A job is *blocked* until the earlier jobs on its arrays have ended, then *queued*, then part of a
*run*: jobs that go to one context together. A blocked job may also *follow* the jobs that it waits
for into their context, where the device keeps the order. A job leaves its client's table when it
finishes or fails, which happens once. One that fails while it is blocked is *skipped*: it stays in
the order until its turn, because later jobs reach the earlier ones only through it.

A run's memory and predicted time are charged to its worker while it is in flight, and a worker with
room for another run is *open*. A *copy* of a resident array has room for a range of its bytes, and
knows which of them are *valid*: a write takes those bytes from all other copies.

A split job runs through a *crew*: a client of the scheduler's own, whose jobs are its shards.
"""

from __future__ import annotations

import heapq
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from itertools import count
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from weakref import WeakValueDictionary

from msgspec import Struct

from gpusched.protocol.jobs import ARRAY, TRANSFER, WRITE, Home, Job, Launch, Measured
from gpusched.protocol.messages import Failed, Finished, Load, LoadPlan, Problem
from gpusched.quotas import Quota
from gpusched.ranges import Gaps, Range, Ranges
from gpusched.scheduler.costs import Costs, Cut, Speeds
from gpusched.scheduler.events import Action

if TYPE_CHECKING:
    from gpusched.scheduler.stretches import Stretches

MIN_RUNS = 3  # one uploading, one computing, one downloading
MAX_RUNS = 8
WINDOW_SECONDS = 0.004  # of work in flight, which hides the way to the context and back


class Stage(Enum):
    BLOCKED = "blocked"
    QUEUED = "queued"
    RUNNING = "running"
    SKIPPED = "skipped"
    ENDED = "ended"


BLOCKED, QUEUED, RUNNING, SKIPPED, ENDED = Stage  # an enum's attributes are slow to read


@dataclass(eq=False)
class Failure:
    """Until the user has seen it, it also fails new jobs that need what the job was to write."""

    problem: Problem
    job: int
    is_seen: bool = False


@dataclass(eq=False)
class Slices:
    """A plan runs some repeats at a time, so that it can be cancelled and others get a turn."""

    left: int
    done: int = 0
    seconds: float = 0.0
    stdout: str = ""


@dataclass(eq=False)
class User:
    name: str
    quota: Quota
    time: float = 0.0  # see fairness.py
    seconds: float = 0.0
    # The queue that was served longest ago is first. Jobs that have left one are skipped over.
    queues: OrderedDict[QueueKey, deque[Task]] = field(default_factory=OrderedDict)
    is_waiting: bool = False
    has_priorities: bool = False
    clients: int = 0
    jobs: int = 0  # unfinished
    suspects: int = 0  # queued ones
    offences: int = 0  # contexts that it has ruined lately
    offended: float = 0.0  # when


class Reach(NamedTuple):
    used: Range
    own: Range  # that it may write


class Task(Struct, eq=False, gc=False):
    """The scheduler's record of a job."""

    user: User
    submitted: float
    job: Job
    launch: Launch
    kernel: Kernel
    speeds: Speeds
    memory: int  # all that it needs on a device
    stage: Stage = QUEUED
    arrays: tuple[tuple[Array, int], ...] = ()  # resident, with the access
    earlier: list[Task] | None = None
    later: list[tuple[Task, int]] | None = None  # and whether that one reads what this one writes
    blockers: int = 0  # earlier jobs that have not ended
    unstarted: int = 0  # those of them that it cannot follow yet
    run: Run | None = None
    attempt: int = 1
    suspect: bool = False  # of a fault, so it runs alone
    avoids: Worker | None = None  # where it has just failed, or found no memory
    is_convicted: bool = False  # of a fault, unless it now passes on another card
    accusation: str = ""  # against that worker, should the job pass on another
    failure: Failure | None = None
    slices: Slices | None = None
    story: list[tuple[float, str]] | None = None  # what has gone wrong so far, and when
    is_split: bool = False  # a crew may run it, so no job can follow it onto a device
    is_torn: bool = False  # a client.empty array has a part of its output
    reaches: dict[Array, Reach] | None = None  # for a shard, where it uses less than the whole

    def note(self, now: float, happening: str) -> None:
        self.story = [*(self.story or ())[-19:], (now, happening)]

    def reach(self, array: Array) -> Range:
        return self.reaches[array].used if self.reaches and array in self.reaches else array.whole

    @property
    def unseen_failure(self) -> Failure | None:
        return self.failure if self.failure and not self.failure.is_seen else None

    @property
    def shared_accesses(self) -> list[int]:
        """To client.empty arrays."""
        return [access for *_, access in self.job.extras.stretches] if self.job.extras else []

    @property
    def downloads(self) -> bool:
        return any(target for _, _, _, target, *_ in ARRAY.iter_unpack(self.job.arrays))

    def tear(self) -> None:
        """Its outputs have begun to land."""
        self.is_torn = any(access & WRITE for access in self.shared_accesses)

    @property
    def replaces_array(self) -> bool:
        return self.launch.kernel == TRANSFER and any(access == WRITE for _, access in self.arrays)


@dataclass(eq=False)
class Kernel:
    name: str
    loads: dict[str, list[Load | LoadPlan]] | None  # what a context needs, by target; None: any
    runs_alone: bool  # its jobs share no run with kernels
    plan: LoadPlan | None = None
    is_stepwise: bool = False  # a plan with split or timed steps, which a graph cannot always hold
    costs: Costs = field(default_factory=Costs)


@dataclass(eq=False, slots=True)
class History:
    """Who last wrote some memory, and who has read it since."""

    writer: Task | None = None
    readers: list[Task] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Array:
    id: int
    client: Client
    size: int
    guard: int  # bytes after it, which catch a write past its end
    whole: Range
    charge: int  # what a whole copy takes of its store
    zeros: Ranges  # never written, so that they need no copy
    history: History = field(default_factory=History)
    copies: list[Copy] = field(default_factory=list)
    cut: Cut | None = None  # how split jobs have been dividing it
    lost: Problem | None = None
    holders: int = 1  # its client, and the jobs that have not ended


@dataclass(eq=False)
class Slab:
    id: int
    size: int
    gaps: Gaps


@dataclass(eq=False, slots=True)
class Copy:
    array: Array
    store: Store
    slab: Slab
    home: Home
    charge: int
    start: int
    end: int
    valid: Ranges = field(default_factory=Ranges)  # with those on their way
    arriving: list[Move] = field(default_factory=list)
    version: int = 0  # the latest move into it
    is_dropped: bool = False
    users: int = 0  # runs and moves in flight. A dropped copy keeps its memory until they end


@dataclass(eq=False)
class Store:
    """Memory that holds copies: a worker's, or the host's."""

    memory: int
    used: int = 0
    copies: OrderedDict[Copy, None] = field(default_factory=OrderedDict)  # longest unused first
    shared_slabs: dict[Client, list[Slab]] = field(default_factory=dict)  # for small arrays
    used_by: Counter[User] = field(default_factory=Counter)

    def charge(self, user: User, size: int) -> None:
        self.used += size
        self.used_by[user] += size

    def memory_for(self, user: User) -> int:
        return min(self.memory, user.quota.device_memory or self.memory)

    def is_quota_binding(self, user: User) -> bool:
        return self.room_for(user) < self.memory - self.used

    def room_for(self, user: User) -> int:
        return min(self.memory - self.used, self.memory_for(user) - self.used_by[user])


@dataclass(eq=False)
class Worker(Store):
    id: int = 0
    target: str = ""
    uuid: str = ""
    peers: set[str] = field(default_factory=set)
    threads: int = 0  # that it runs at once
    max_contexts: int = 16
    latency: float = 0.0  # to another machine and back
    byte_seconds: float = 0.0
    up: bool = True
    is_drained: bool = False  # it gets no jobs, and its arrays move away
    runs: int = 0
    passing: int = 0  # bytes of `used` that the runs in flight will give back
    backlog: float = 0.0  # predicted seconds in flight
    divided: float = 0.0  # when its time was last divided among its contexts
    due: float = 0.0  # when that work should end
    losses: int = 0  # of contexts, unexplained, since a run last went well
    contexts: dict[tuple[User, int, bool], Context] = field(default_factory=dict)

    def context_for(self, user: User, launch: Launch) -> Context | None:
        return self.contexts.get((user, launch.heap, launch.debug))

    def crossing(self, size: int) -> float:
        """Seconds for that many bytes between its machine and the scheduler's."""
        return self.latency + size * self.byte_seconds

    def is_card_of(self, other: Worker) -> bool:
        return self is other or self.uuid == other.uuid != ""

    @property
    def takes_jobs(self) -> bool:
        return self.up and not self.is_drained

    @property
    def has_room(self) -> bool:
        short = self.runs < MAX_RUNS and self.backlog < WINDOW_SECONDS + self.latency
        return self.takes_jobs and (self.runs < MIN_RUNS or short)


@dataclass(eq=False)
class Client:
    id: int
    user: User
    tasks: dict[int, Task] = field(default_factory=dict)
    kernels: dict[int, Kernel] = field(default_factory=dict)
    arrays: dict[int, Array] = field(default_factory=dict)
    stretches: dict[int, Stretches] = field(default_factory=dict)
    failures: WeakValueDictionary[int, Failure] = field(default_factory=WeakValueDictionary)
    crews: dict[Task, Crew] = field(default_factory=dict)
    present: bool = True
    is_keepers: bool = False  # it runs detached jobs
    credit: int = 0  # the most jobs that it was ever allowed, since it hears of a cut late


@dataclass(eq=False, kw_only=True)
class Crew(Client):
    owner: Client
    task: Task
    steps: Iterator[None] = field(init=False)  # it yields where it waits for news
    news: list[Finished | Failed] = field(default_factory=list)
    has_effects: bool = False  # on the user's arrays
    moved: int = 0  # bytes


class Run(Struct, eq=False):
    id: int
    client: Client
    context: Context
    started: float
    tasks: list[Task] = []
    copies: dict[int, Copy] = {}  # by the array's id
    seconds: float = 0.0
    memory: int = 0
    repeat: int = 1
    is_later_slice: bool = False
    is_signed: bool = False  # its caller may have gone on with the receipt


@dataclass(eq=False)
class Move:
    id: int
    context: Context
    source: Copy | None  # None fills the target with zeros
    target: Copy
    range: Range
    client: Client
    task: Task | None  # which waits for it


@dataclass(eq=False)
class Context:
    id: int
    worker: Worker
    user: User
    heap: int  # CUDA fixes the heap's size for a process's life
    debug: bool
    opened: float
    last_used: float
    runs: dict[int, Run] = field(default_factory=dict)
    moves: dict[int, Move] = field(default_factory=dict)
    kernels: set[int] = field(default_factory=set)
    fixed: dict[int, tuple[Client, int]] = field(default_factory=dict)  # whose, and how many bytes
    unpaid: float = 0.0  # of the device's seconds that it can have had since it was last idle
    share: float = 0.0  # of the device, that it can have now
    doubted: int = 0  # runs up to this id may follow one that has failed, so none may follow them
    is_retiring: bool = False  # it takes no more runs, so that another user gets its place
    closing: bool = False


# A client's jobs for the same devices, those that may follow others into this context, or those to
# be split; whether they are suspects; and their priority.
QueueKey = tuple[Client, tuple[int, ...] | Context | Literal["split"] | None, bool, int]


class Fate(NamedTuple):
    """Of a job that has failed, for `gpusched why`."""

    client: int
    task: Task
    problem: Problem
    ended: float


@dataclass
class State:
    max_jobs: int
    host: Store
    now: float = 0.0
    workers: dict[int, Worker] = field(default_factory=dict)
    targets: set[str] = field(default_factory=set)  # of all the workers that there have been
    open: OrderedDict[Worker, None] = field(default_factory=OrderedDict)  # the idle ones first
    clients: dict[int, Client] = field(default_factory=dict)
    contexts: dict[int, Context] = field(default_factory=dict)
    users: dict[str, User] = field(default_factory=dict)
    waiting: list[tuple[float, int, User]] = field(default_factory=list)  # a heap, by their time
    clock: float = 0.0  # the time of the user who was served last
    stirred: dict[Crew, None] = field(default_factory=dict)  # those that have news
    failed: deque[Fate] = field(default_factory=lambda: deque(maxlen=1000))
    outcomes: Counter[str] = field(default_factory=Counter)  # "done", or an error's name
    # What has just been timed, for the daemon to take once it has sent the results.
    timed: deque[tuple[Run | Move, Measured]] = field(default_factory=lambda: deque(maxlen=64))
    idle_seconds: float = 600.0  # before a context is closed
    splits: int = 0  # jobs that more devices might have sped up
    may_grow: bool = False  # a cluster may give more devices to jobs that wait
    holding: bool = False  # a job is held back, so time matters
    ids: Iterator[int] = field(default_factory=lambda: count(1 << 24))  # past the segments' ids
    actions: list[Action] = field(default_factory=list)

    def queue(self, key: QueueKey, is_newcomer: bool = False) -> deque[Task]:
        user = key[0].user
        if (queue := user.queues.get(key)) is None:
            queue = user.queues[key] = deque()
            user.queues.move_to_end(key, last=not is_newcomer)
            user.has_priorities |= key[3] != 0
            if not user.is_waiting:
                self.await_turn(user)
        return queue

    def credit_of(self, user: User) -> int:
        """How many unfinished jobs each of that user's clients may have."""
        return min(self.max_jobs, user.quota.queued_jobs)

    def await_turn(self, user: User) -> None:
        user.is_waiting = True
        heapq.heappush(self.waiting, (user.time, next(self.ids), user))

    def enqueue(self, client: Client, task: Task, first: bool = False) -> None:
        task.stage = QUEUED
        client.user.suspects += task.suspect
        place: Any = "split" if task.is_split else task.launch.devices
        queue = self.queue((client, place, task.suspect, task.launch.priority))
        (queue.appendleft if first else queue.append)(task)

    def review(self, worker: Worker) -> None:
        if worker.has_room:
            self.open[worker] = None
            self.open.move_to_end(worker, last=worker.runs > 0)
        else:
            self.open.pop(worker, None)
