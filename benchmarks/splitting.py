"""What splitting gains on CPU devices, each on its own core, and what it costs on a card."""

import os
import subprocess
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import gpusched_client as gs
from benchmarks.chaos import children
from benchmarks.work import SOURCE, median_seconds, require
from gpusched.config import has_cards

EXAMPLES = Path(__file__).parent.parent / "examples"
CORES = sorted(os.sched_getaffinity(0))
THREADS, ROUNDS, TURNS = 1 << 16, 10_000, 6


def churn_seconds(devices: int, access: dict[str, Any]) -> float:
    with gs.local(["cpu"] * devices, spare_context=False) as client:
        whole = client.kernel(SOURCE, "churn_each").over(THREADS)
        expected, split = whole(ROUNDS, gs.out(THREADS))["out"], whole.split(**access)
        return median_seconds(
            lambda: split(ROUNDS, gs.out(THREADS))["out"], lambda got: require(got == expected), 0.5
        )


def scaling() -> None:
    single = churn_seconds(1, {})
    for devices in (count for count in (2, 4, 8) if count <= len(CORES)):
        shares = [single / devices / churn_seconds(devices, a) for a in ({}, {"out": gs.rows()})]
        print(
            f"{devices} CPU devices, of linear: {shares[0]:.0%} undeclared, {shares[1]:.0%} by rows"
        )


def against_the_ideal(whole: gs.Launch, split: gs.Launch) -> tuple[float, float]:
    """The ratio of two devices' speeds, and how long after the ideal the split job ends."""
    fast, slow = (whole.options(device=i)(ROUNDS, gs.out(THREADS)) for i in (0, 1))
    both, alone = split(ROUNDS, gs.out(THREADS)), (fast.timings.kernel, slow.timings.kernel)
    require(both["out"] == fast["out"])
    return alone[1] / alone[0], both.timings.total * sum(1 / seconds for seconds in alone) - 1


def uneven() -> None:
    """One device shares its core with two busy processes, which leaves it a third of the speed."""
    with gs.local(["cpu"] * 2, spare_context=False) as client:
        whole = client.kernel(SOURCE, "churn_each").over(THREADS)
        spin = [sys.executable, "-c", "while True: pass"]
        rivals = [subprocess.Popen(spin, start_new_session=True) for _ in range(2)]
        try:
            fast, slow = (children(device.pid)[0] for device in client.devices())
            os.sched_setaffinity(fast, {CORES[0]})
            for pid in (slow, *(rival.pid for rival in rivals)):
                os.sched_setaffinity(pid, {CORES[-1]})
            # By turns, so that a change in the host's speed is not taken for the scheduler's loss.
            split = whole.split(out=gs.rows())
            first, *later = (against_the_ideal(whole, split) for _ in range(TURNS))
        finally:
            for rival in rivals:
                rival.kill()
                rival.wait()
    ratio, loss = np.median(later, 0)
    print(
        f"Speeds of 1:{ratio:.1f} finish after the ideal by {first[1]:.1%} on first use, "
        f"then {loss:.1%}"
    )


def offset_cost(client: gs.Client) -> None:
    n, side = 1 << 26, 4096
    a, b, c = (client.put(np.ones((n // side, side), np.float32)) for _ in range(3))
    square = [client.put(np.ones((side, side), np.float32)) for _ in range(3)]
    flat = [client.put(np.ones(n, np.float32)) for _ in range(3)]
    heat = client.kernel(EXAMPLES / "heat.cu").over(a.shape)
    matmul = client.kernel(EXAMPLES / "matmul.cu").over((side, side), block=(16, 16))
    cases = {
        "average": (
            client.kernel(SOURCE, "average").over(n),
            (*flat, n),
            {"a": 0, "b": 0, "out": 0},
        ),
        "heat": (heat, (a, b, *c.shape), {"now": 1, "next": 0}),
        "matmul": (matmul, (*square, side, side, side), {"a": 0, "c": 0}),
    }
    for name, (whole, arguments, halos) in cases.items():
        forms = [whole] + [
            whole.options(shards=1).split(
                **{p: gs.rows(h, always_check=is_checked) for p, h in halos.items()}
            )
            for is_checked in (False, True)
        ]
        times = np.median(
            [[form(*arguments).timings.kernel for form in forms] for _ in range(15)], 0
        )
        print(
            f"The {name} kernel takes {times[0] * 1e3:.3f} ms; as a shard "
            f"{times[1] / times[0] - 1:+.1%}, and checked {times[2] / times[0]:.2f}x"
        )


def stencil_steps(device: str) -> None:
    with gs.local([device] * 2, spare_context=False) as client:
        for side in (512, 2048):
            step = client.kernel(EXAMPLES / "heat.cu").over((side, side)).options(shards=2)
            step = step.split(now=gs.rows(halo=1), next=gs.rows())
            a, b = (client.put(np.ones((side, side), np.float32)) for _ in range(2))
            with client.plan() as plan:
                step(a, b, side, side)
                step(b, a, side, side)
            plan.run(20, progress=False)
            start, result = perf_counter(), plan.run(20, progress=False)
            seconds = (perf_counter() - start) / 40
            require(a.get() == 1)
            print(
                f"A step of {side} x {side} on two workers of {device}: "
                f"{result.moved // 40:,} bytes moved, {seconds * 1e3:.2f} ms, of which "
                f"{result.timings.kernel / 40 * 1e3:.2f} in kernels"
            )


def main() -> None:
    if has_cards():
        with gs.local(["cuda:0"]) as client:
            offset_cost(client)
    stencil_steps("cuda:0" if has_cards() else "cpu")
    scaling()
    uneven()


main()
