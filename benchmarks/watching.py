"""What a dashboard and a metrics scraper cost.

That is less than a shared host's noise. So they poll ten times as often as the page does, they are
stopped in every other turn, and the median loss is divided by ten.
"""

import signal
import subprocess
import sys
from collections.abc import Callable
from statistics import median
from time import perf_counter

from benchmarks.nodes import free_port
from benchmarks.systems.service import System
from benchmarks.work import averages, frames
from gpusched.config import has_cards

_TURNS, _TURN_SECONDS, _HASTE = 15, 0.2, 10
_POLL = f"""
import sys, time, urllib.request as web
opener = web.build_opener(web.ProxyHandler({{}}))
while True:
    due = time.monotonic() + {1 / _HASTE}
    for url in sys.argv[1:]:
        opener.open(url).read()
    time.sleep(max(due - time.monotonic(), 0))
"""


def rate(action: Callable[[], object]) -> float:
    start, count = perf_counter(), 0
    while (elapsed := perf_counter() - start) < _TURN_SECONDS:
        action()
        count += 1
    return count / elapsed


def works(system: System) -> dict[str, Callable[[], object]]:
    small = averages(1024)
    submit, mapped, chain = system.submitter(small), system.mapper(small), system.chainer()
    pinned = system.pinned_mapper(frames())
    return {
        "Round trip": system.caller(small),
        "submit": lambda: submit(1000),
        "map": lambda: mapped(2000),
        "Chain": lambda: chain(2000),
        "Frames, client.empty": lambda: pinned(100),
    }


def main() -> None:
    metrics_address = f"127.0.0.1:{free_port()}"
    system = System(["cuda:0" if has_cards() else "cpu"], f"{metrics_address=}")
    words = [sys.executable, "-m", "gpusched_cli", "dashboard", "--address", system.client.address]
    dashboard = subprocess.Popen(words, stdout=subprocess.PIPE, text=True)
    urls = f"{dashboard.stdout.readline().strip()}data", f"http://{metrics_address}/metrics"
    poller = subprocess.Popen([sys.executable, "-c", _POLL, *urls])

    def rate_after(order: signal.Signals, action: Callable[[], object]) -> float:
        poller.send_signal(order)
        return rate(action)

    try:
        for title, action in works(system).items():
            rate(action)
            losses = [
                1 - rate_after(signal.SIGCONT, action) / rate_after(signal.SIGSTOP, action)
                for _ in range(_TURNS)
            ]
            print(
                f"{title}: {median(losses) / _HASTE:+.2%}, and at worst {max(losses) / _HASTE:+.2%}"
            )
        if poller.poll() is not None:
            sys.exit("The dashboard or the metrics stopped answering.")
    finally:
        poller.kill()
        dashboard.terminate()
        system.close()


main()
