"""What a dashboard and a scraper cost. Two daemons take turns, since a host's speed drifts."""

import socket
import subprocess
import sys
from statistics import median

from benchmarks.rows import ROWS
from benchmarks.systems.service import System
from gpusched.config import has_cards

_KEYS = ("trip", "submit", "map", "chain", "plan", "frames-pinned", "big-pinned")
_TURNS, _SECONDS = 7, 0.25
_POLL = """
import sys, time, urllib.request as web
while True:  # as the page does
    for url in sys.argv[1:]:
        web.build_opener(web.ProxyHandler({})).open(url).read()
    time.sleep(1)
"""


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        metrics_address = f"127.0.0.1:{probe.getsockname()[1]}"
    devices = ["cuda:0" if has_cards() else "cpu"]
    plain, watched = System(devices), System(devices, f"{metrics_address=}")
    words = [sys.executable, "-m", "gpusched_cli", "dashboard", "--address", watched.client.address]
    dashboard = subprocess.Popen(words, stdout=subprocess.PIPE, text=True)
    urls = f"{dashboard.stdout.readline().strip()}data", f"http://{metrics_address}/metrics"
    poller = subprocess.Popen([sys.executable, "-c", _POLL, *urls])
    try:
        for row in (row for row in ROWS if row.key in _KEYS and (row.on_cpu or has_cards())):
            turns = [[row.measure(s, _SECONDS) for s in (plain, watched)] for _ in range(_TURNS)]
            costs = sorted((b / a if row.lower_is_better else a / b) - 1 for a, b in turns)
            print(
                f"{row.title}: {median(a for a, _ in turns):,.1f} {row.unit}; watching costs "
                f"{median(costs):+.1%} (turns from {costs[0]:+.1%} to {costs[-1]:+.1%})"
            )
        if poller.poll() is not None:
            sys.exit("The dashboard or the metrics stopped answering.")
    finally:
        for process in (poller, dashboard):
            process.terminate()
        plain.close()
        watched.close()


main()
