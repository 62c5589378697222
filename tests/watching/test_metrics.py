import os
import signal
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

import gpusched as gs
from support import (
    TOO_LONG,
    Service,
    command,
    eventually,
    floats,
    free_port,
    http_get,
    saxpy_over,
    spinner,
)


@pytest.fixture
def service(device):
    address = f"127.0.0.1:{free_port()}"
    with Service(devices=[device], metrics_address=address) as service:
        service.url = f"http://{address}"
        yield service


def scrape(service):
    families = text_string_to_metric_families(http_get(f"{service.url}/metrics")[1])
    return {
        (
            sample.name.removeprefix("gpusched_"),
            *map(sample.labels.get, sorted(sample.labels)),
        ): sample.value
        for family in families
        for sample in family.samples
    }


def expect(service, wanted):
    eventually(lambda: wanted.items() <= scrape(service).items())


def test_metrics_count_what_happened(service):
    with gs.connect(service.address) as client:
        saxpy, held = saxpy_over(client, 1), client.put(floats(1))
        kernel = sum(saxpy(1, held, floats(1), 1).timings.kernel for _ in range(20))
        assert saxpy.submit(1, None, floats(1), 1).exception()
        jobs = [spinner(client).submit(TOO_LONG, gs.out(1)) for _ in range(5)]
        expect(
            service,
            {
                ("jobs_total", "done"): 21,
                ("jobs_total", "KernelFault"): 1,
                ("context_restarts_total", "0"): 1,
                ("stage_seconds_count", "queued"): 21,
                ("stage_seconds_bucket", "+Inf", "kernel"): 21,
                ("unfinished_jobs", "waiting"): 3,
                ("unfinished_jobs", "running"): 2,
            },
        )
        assert scrape(service)["stage_seconds_sum", "kernel"] == pytest.approx(kernel)
        assert scrape(service)["device_memory_used_bytes", "0"] > 0
        assert all(job.cancel() for job in jobs[::-1])
        os.kill(client.devices()[0].pid, signal.SIGKILL)
        expect(service, {("jobs_total", "CancelledError"): 5, ("worker_restarts_total", "0"): 1})


def test_health_follows_the_devices_and_the_scheduler(service):
    def await_health(status, text):
        eventually(lambda: http_get(f"{service.url}/health") == (status, f"{text}\n"))

    await_health(200, "1 of 1 devices are ready.")
    with gs.connect(service.address) as client:
        client.quarantine(0, "a test")
        await_health(503, "0 of 1 devices are ready.")
        expect(service, {("quarantines_total", "0"): 1, ("device_ready", "0"): 0})
        client.resume(0)
    await_health(200, "1 of 1 devices are ready.")
    service.process.send_signal(signal.SIGSTOP)
    try:
        await_health(503, "The scheduler does not answer.")
        assert http_get(f"{service.url}/metrics")[0] == 503
    finally:
        service.process.send_signal(signal.SIGCONT)


def test_a_taken_port_stops_the_start(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        service = Service(devices=["cpu"], metrics_address=f"127.0.0.1:{taken.getsockname()[1]}")
        done = command("serve", "--config", service.config)
    service.close()
    assert done.returncode == 1
    assert "Address already in use" in done.stderr


def test_a_users_pinned_memory_keeps_to_the_quota(device):
    address = f"127.0.0.1:{free_port()}"
    settings = {"metrics_address": address, "quota.pinned_memory": "30 MiB"}
    with Service(devices=[device], **settings) as service, gs.connect(service.address) as client:
        service.url, n = f"http://{address}", 5 << 20
        x, y = client.empty(n, "f4"), client.empty(n, "f4")
        x[:], y[:] = 1, 2
        assert set(saxpy_over(client, n)(3, x, y, n)["y"][:: n // 7]) == {5}
        expect(service, {("jobs_total", "done"): 1, ("host_memory_bytes", "pinned"): 20 << 20})


def test_a_plan_is_queued_once_however_long_it_runs(service):
    with gs.connect(service.address) as client:
        count = client.zeros(1, "i4")
        with client.plan() as plan:
            spinner(client)(30_000_000, count)
        plan.run(5, progress=False)
        expect(
            service, {("stage_seconds_count", "kernel"): 5, ("stage_seconds_count", "queued"): 1}
        )
