"""Serves Prometheus metrics and a health check, from the tallies that the daemon sends each second.

A daemon that is stuck sends none, and both then answer 503.
"""

import threading
from collections.abc import Iterator
from http import HTTPStatus
from math import inf
from time import monotonic
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from gpusched.protocol import messages
from gpusched.protocol.reports import Tallies
from gpusched.web import Page, WebServer
from gpusched_agents.base import Agent, log, run

_STALE_SECONDS = 5.0
_OUTCOMES = ("done", "CancelledError", "KernelFault", "JobTimeout", "OutOfMemory", "DataLost")
_INCIDENTS = {
    "restart": ("worker_restarts", "Workers that died or froze, and were replaced"),
    "crash": ("context_restarts", "Contexts that were lost to a crash or a timeout"),
    "quarantine": ("quarantines", "Times that a device was taken out of use"),
}


def _family(kind: Any, name: str, meaning: str, label: str, values: dict[Any, Any]) -> Metric:
    family = kind(f"gpusched_{name}", f"{meaning}.", labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family  # type: ignore[no-any-return]


def _metrics(tallies: Tallies) -> Iterator[Metric]:
    users, devices = tallies.status.users, dict(enumerate(tallies.status.devices))
    outcomes = dict.fromkeys(_OUTCOMES, 0) | tallies.outcomes
    yield _family(CounterMetricFamily, "jobs", "Jobs that have ended", "outcome", outcomes)
    for kind, (name, meaning) in _INCIDENTS.items():
        counts = {index: each.get(kind, 0) for index, each in enumerate(tallies.incidents)}
        yield _family(CounterMetricFamily, name, meaning, "device", counts)
    queue = {"waiting": sum(u.waiting for u in users), "running": sum(u.running for u in users)}
    yield _family(GaugeMetricFamily, "unfinished_jobs", "Jobs that have not ended", "state", queue)
    host = {"pinned": tallies.pinned, "spilled": tallies.spilled}
    yield _family(GaugeMetricFamily, "host_memory_bytes", "Host memory in use", "kind", host)
    for name, meaning, read in (
        ("ready", "1 if it takes jobs", lambda load: load.status.state == "ready"),
        ("memory_bytes", "What jobs may use", lambda load: load.status.memory),
        ("memory_used_bytes", "What jobs and resident arrays hold", lambda load: load.used),
    ):
        values = {index: read(load) for index, load in devices.items()}  # type: ignore[no-untyped-call]
        yield _family(GaugeMetricFamily, f"device_{name}", meaning, "device", values)
    stages = HistogramMetricFamily("gpusched_stage_seconds", "A job's time.", labels=["stage"])
    for stage, (bounds, total) in tallies.stages.items():
        buckets = [("+Inf" if bound == inf else repr(bound), count) for bound, count in bounds]
        stages.add_metric([stage], buckets, total)
    yield stages


class Exporter(Agent):
    _tallies: Tallies

    def __init__(self, orders: dict[str, Any]) -> None:
        super().__init__(orders)
        self._server, self._heard = WebServer(str(self.config.metrics_address), self._page), 0.0
        log.info("Serving metrics at http://%s/metrics", self.config.metrics_address)

    def on_request(self, message: messages.Tallied) -> None:
        is_first, self._tallies, self._heard = not self._heard, message.tallies, monotonic()
        if is_first:
            threading.Thread(target=self._server.serve, daemon=True).start()

    def attend(self) -> float:
        return 3600.0

    def collect(self) -> Iterator[Metric]:
        return _metrics(self._tallies)

    def _page(self, path: str) -> Page:
        if path not in ("/metrics", "/health"):
            return Page(HTTPStatus.NOT_FOUND, b"Ask for /metrics or /health.\n")
        if monotonic() > self._heard + _STALE_SECONDS:
            return Page(HTTPStatus.SERVICE_UNAVAILABLE, b"The scheduler does not answer.\n")
        if path == "/metrics":
            return Page(HTTPStatus.OK, generate_latest(self), "text/plain; version=0.0.4")
        if (status := self._tallies.status).is_stopping:
            return Page(HTTPStatus.SERVICE_UNAVAILABLE, b"The daemon is stopping.\n")
        ready = sum(load.status.state == "ready" for load in status.devices)
        body = f"{ready} of {len(status.devices)} devices are ready.\n".encode()
        return Page(HTTPStatus.OK if ready else HTTPStatus.SERVICE_UNAVAILABLE, body)


run(Exporter)
