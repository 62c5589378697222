"""gpusched on a Ray cluster beside a warm Ray actor, with the device on another node.

It needs the right to make network namespaces, and a core for each CPU device.
"""

import argparse
import os
import subprocess
import sys
from math import nan
from time import perf_counter

import gpusched_client as gs
from benchmarks.measure import Contender, shown
from benchmarks.nodes import Cluster
from benchmarks.rows import ROWS
from benchmarks.work import SOURCE, require
from gpusched.config import has_cards
from gpusched.protocol.spinning import CORES

_KEYS = ("trip", "submit", "map", "chain", "frames", "big", "trip-700k", "trip-6m", "map-30k")
_NODES, _JOB_SECONDS = 4, 0.01


def compare(cluster: Cluster, keys: list[str]) -> None:
    devices, rows = ["cuda:0" if has_cards() else "cpu"], [row for row in ROWS if row.key in keys]
    columns = []
    for name in ("cluster", "ray"):  # one after the other, since each takes the one device
        with Contender(name, devices, cluster.prefix()) as system:
            columns.append([system.measure(row, 1.0) or nan for row in rows])
    for row, own, other in zip(rows, *columns, strict=True):
        lead = other / own if row.lower_is_better else own / other
        print(f"| {row.title} | {shown(own, row.unit)} | {shown(other, row.unit)} | {lead:.1f}x |")


def scale() -> None:
    """On the head. Linear is each device's own rate with no gap between its kernels."""
    with gs.local(ray={"address": os.environ["RAY_ADDRESS"], "kind": "cpu"}) as client:
        churn, devices = client.kernel(SOURCE, "churn")[1, 32], len(client.devices())
        rounds = int(100_000 * _JOB_SECONDS / churn(100_000, gs.out(32)).timings.kernel)
        for count in (4 * devices, 200 * devices):
            start = perf_counter()
            results = list(churn.map([{}] * count, rounds=rounds, out=gs.out(32), progress=False))
        elapsed, busy = perf_counter() - start, sum(each.timings.kernel for each in results)
        require(len({result["out"].tobytes() for result in results}) == 1)
        print(
            f"Jobs of {1000 * busy / count:.1f} ms on {devices} nodes: {count / elapsed:.0f}/s, "
            f"{busy / devices / elapsed:.1%} of linear"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="*", choices=_KEYS, default=_KEYS)
    parser.add_argument("--nodes", type=int, default=max(min(_NODES, CORES // 2), 1))
    arguments = parser.parse_args()
    with Cluster(store_bytes=4 << 30) as cluster:
        os.environ["RAY_ADDRESS"] = cluster.address
        cluster.add(cpus=1, gpus=int(has_cards()))
        compare(cluster, arguments.rows)
        for nodes in range(1, arguments.nodes + 1):
            if nodes > 1:
                cluster.add(cpus=1)
            if nodes.bit_count() == 1:
                code = "import benchmarks.cluster as c; c.scale()"
                subprocess.run([*cluster.prefix(), sys.executable, "-c", code], check=True)


if __name__ == "__main__":
    main()
