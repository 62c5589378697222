"""`gpusched burn`: memory patterns and known answers in turn, so that both meet a hot card."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from functools import cache
from itertools import accumulate, count
from pathlib import Path
from time import monotonic
from typing import Any, Literal

import numpy as np
from msgspec import Struct

import gpusched_client as gs
from gpusched.protocol.devices import DeviceStatus
from gpusched.units import size_text

KERNELS = Path(__file__).with_name("checks.cu")
_SEEDS, _STEPS, _THREADS = 1024, 256, 256
_PIECE_BYTES, _MARGIN_BYTES, _CPU_BYTES = 1 << 30, 2 << 30, 64 << 20
_JOB_SECONDS, _JOBS_A_ROUND = 0.01, 50  # short, for other users and for a display's watchdog


class WrongBit(Exception):
    pass


class Outcome(Struct):
    device: int
    name: str
    uuid: str
    grade: Literal["passed", "FAILED", "untested"] = "untested"
    detail: str = ""

    def __str__(self) -> str:
        card = f"{self.name} {self.uuid}".strip()
        return f"Device {self.device} ({card}) {self.grade}: {self.detail}"


def filling_grid(device: DeviceStatus) -> tuple[int, int]:
    """One full wave of a card. The CPU device runs threads in turn."""
    limits = device.limits
    blocks = limits.processors * limits.threads_per_processor // _THREADS
    return (blocks, _THREADS) if device.kind == "cuda" else (1, 4)


@cache
def answers() -> Any:
    """Of `orbit` in checks.cu. A float's square is exact as a double, which stands in for fmaf."""
    hashes = np.arange(_SEEDS, dtype=np.uint32)
    x = hashes.astype(np.float32) / 1024
    y, z = -x - 0.125, x.astype(float)
    for _ in range(_STEPS):
        for _ in range(8):
            x = (x.astype(float) ** 2 + np.float32(-1.9)).astype(np.float32)
            y = (y.astype(float) ** 2 + np.float32(-1.95)).astype(np.float32)
            hashes = hashes * np.uint32(1664525) + (x.view(np.uint32) ^ y.view(np.uint32))
        z = z * z - 1.9
    return z.view(np.uint64) ^ hashes


def _has_failed(job: gs.Job) -> bool:
    return job.done() and (job.cancelled() or job.exception() is not None)


class Burn:
    def __init__(self, client: gs.Client, device: int, size: int) -> None:
        self._client, self._device = client, device
        grid = filling_grid(client.known_devices[device])
        self._fill, self._verify, self._orbit = (
            client.kernel(KERNELS, name)[grid].options(device=device, name="burn")
            for name in ("fill", "verify", "orbit")
        )
        words = [min(size - start, _PIECE_BYTES) // 8 for start in range(0, size, _PIECE_BYTES)]
        self.pieces = [client.zeros(each, np.uint64) for each in words]
        self._firsts = [0, *accumulate(words)]
        self.answers, self._repeats = answers().copy(), 1
        self.checked = 0

    def write(self, round: int) -> None:
        self._await([self._fill.submit(*piece, round) for piece in self._pieces()])

    def read(self, round: int) -> None:
        jobs = [self._verify.submit(*piece, round, gs.out(3)) for piece in self._pieces()]
        for result in self._await(jobs):
            wrong, index, bits = result["report"].tolist()
            if wrong:
                raise WrongBit(
                    f"its memory gave wrong bits: {bits:#018x} at byte {8 * index:,} of the test. "
                    f"Wrong words: {wrong:,}."
                )

    def compute(self, jobs: int) -> None:
        arguments = self.answers, _SEEDS, _STEPS, self._repeats, gs.out(3)
        for result in self._await([self._orbit.submit(*arguments) for _ in range(jobs)]):
            wrong, thread, bits = result["report"].tolist()
            if wrong:
                raise WrongBit(
                    f"its arithmetic gave wrong bits: {bits:#018x} in thread {thread:,}. "
                    f"Wrong answers: {wrong:,}."
                )
        self.checked += jobs * self._repeats * self._orbit.grid[0] * self._orbit.block[0]
        if (seconds := result.timings.kernel) > 0:
            self._repeats = max(int(self._repeats * min(_JOB_SECONDS / seconds, 100)), 1)

    def _await(self, jobs: list[gs.Job]) -> list[gs.Result]:
        """They are tied to the device, and would wait for as long as that is out of use."""
        try:
            while wait(jobs, 1, FIRST_EXCEPTION).not_done and not any(map(_has_failed, jobs)):
                if (state := self._client.devices()[self._device].state) != "ready":
                    raise gs.Unavailable(f"it is {state}.")
            return [job.result() for job in jobs]
        except CancelledError:
            raise gs.Unavailable("its jobs were cancelled.") from None
        finally:
            for job in reversed(jobs):
                if not job.cancel():
                    job.exception()

    def _pieces(self) -> Iterator[tuple[gs.DeviceArray, int, int]]:
        return ((p, p.size, first) for p, first in zip(self.pieces, self._firsts, strict=False))


def _room(client: gs.Client, index: int) -> int:
    """What is free, so that nobody's arrays have to spill."""
    activity, devices = client.activity(), client.known_devices
    device, sensors = devices[index], activity.sensors[index]
    room = device.memory - activity.status.devices[index].used
    if sensors and sensors.memory and sensors.used:
        sharing = sum(other.uuid == device.uuid for other in devices)
        room = min(room, (sensors.memory - sensors.used - _MARGIN_BYTES) // sharing)
    room = min(room, _CPU_BYTES) if device.kind == "cpu" else room
    return max(int(0.95 * room) - (2 << 20) & -(1 << 16), 1 << 16)  # a card rounds up to 2 MiB


def _burn_one(
    client: gs.Client, index: int, size: int, seconds: float, stop: threading.Event
) -> str:
    burn, hottest = Burn(client, index, size), 0
    deadline = monotonic() + seconds
    for round in count():
        burn.write(round)
        burn.compute(_JOBS_A_ROUND)
        sensors = client.activity().sensors[index]
        hottest = max(hottest, (sensors and sensors.temperature) or 0)
        burn.read(round)
        if stop.is_set() or (round and not monotonic() < deadline):
            break
    heat = f", at up to {hottest} °C" * bool(hottest)
    return f"{round + 1} patterns in {size_text(size)}, and {burn.checked:,} known answers{heat}."


def _quarantine(client: gs.Client, index: int, reason: str) -> str:
    try:
        client.quarantine(index, reason)
    except gs.Denied:
        return "Only an admin's burn can quarantine it, so tell one."
    return f"It is quarantined until `gpusched resume {index}`."


def burn_all(client: gs.Client, chosen: list[int] | None, seconds: float) -> list[Outcome]:
    devices, stop = client.devices(), threading.Event()
    if chosen and max(chosen) >= len(devices):
        raise gs.Unavailable(f"There is no device {max(chosen)}. They are 0 to {len(devices) - 1}.")
    present = [index for index, device in enumerate(devices) if device.state != "gone"]
    sizes = {index: _room(client, index) for index in chosen or present}

    def judge(index: int) -> Outcome:
        device = devices[index]
        outcome = Outcome(index, device.name, device.uuid)
        if device.state != "ready":
            outcome.detail = device.problem or f"it is {device.state}."
            return outcome
        try:
            outcome.detail = _burn_one(client, index, sizes[index], seconds, stop)
            outcome.grade = "passed"
        except (WrongBit, gs.KernelFault) as error:  # these kernels crash only on a bad card
            outcome.grade = "FAILED"
            outcome.detail = f"{error} {_quarantine(client, index, str(error))}"
        except gs.Error as error:
            outcome.detail = str(error)
        return outcome

    with ThreadPoolExecutor(len(sizes) or 1) as threads:
        outcomes = [threads.submit(judge, index) for index in sizes]
        with contextlib.suppress(KeyboardInterrupt):  # what has been tested so far still counts
            wait(outcomes)
        stop.set()
        return [outcome.result() for outcome in outcomes]
