"""Sends messages. Jobs that follow each other closely leave together."""

import threading
from collections import deque
from collections.abc import Callable
from time import monotonic, sleep

from gpusched.protocol import messages
from gpusched.protocol.codec import encode
from gpusched.protocol.jobs import Job, Launch
from gpusched.protocol.sockets import Socket
from gpusched_client.interrupts import HeldInterrupts

_BATCH_JOBS = 64
_BATCH_SECONDS = 0.0005
_URGENT_BYTES = 1 << 20
_HOUSEKEEPING_SECONDS = 5.0


class Outbox:
    def __init__(self, socket: Socket, housekeeping: Callable[[], None]) -> None:
        self.lock = threading.RLock()
        self._socket, self._housekeeping = socket, housekeeping
        self._messages: deque[messages.Message] = deque()
        self._latest: messages.Submit | None = None
        self._jobs = 0
        self._last_sent = 0.0
        self._has_leftovers = threading.Event()
        threading.Thread(target=self._send_leftovers, name="gpusched-send", daemon=True).start()

    def add(self, launch: Launch, job: Job, now: float) -> bool:
        """With the lock held. Says whether it has left."""
        if self._latest is not None and self._latest.launch is launch:
            self._latest.jobs.append(job)
        else:
            self._latest = messages.Submit(launch, [job])
            self._messages.append(self._latest)
        self._jobs += 1
        is_due = now - self._last_sent > _BATCH_SECONDS or job.memory > _URGENT_BYTES
        if is_due or self._jobs >= _BATCH_JOBS:
            self.flush()
            return True
        return False

    def send_soon(self) -> None:
        if not self._has_leftovers.is_set():
            self._has_leftovers.set()

    def post(self, message: messages.FromClient) -> None:
        """It leaves with the next flush. A finaliser may call this, since it takes no lock."""
        self._messages.append(message)

    def flush(self) -> None:
        if not self._messages:
            return
        with self.lock, HeldInterrupts():
            self._latest, self._jobs = None, 0
            while self._messages and not self._socket.closed:
                self._socket.send(encode(self._messages.popleft()))
            self._last_sent = monotonic()

    def close(self) -> None:
        with self.lock:
            self._socket.close()
        self._has_leftovers.set()

    def _send_leftovers(self) -> None:
        while not self._socket.closed:
            if self._has_leftovers.wait(_HOUSEKEEPING_SECONDS):
                sleep(_BATCH_SECONDS)
                self._has_leftovers.clear()
            else:
                self._housekeeping()
            self.flush()
