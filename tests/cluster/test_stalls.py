"""Ray's head, the bridge and the only device: what happens while one of them is out."""

import os
import signal
import time

import pytest

import gpusched as gs
from support import children, eventually, floats, on_ray, process_named, saxpy_over, spinner


@pytest.fixture(scope="module", autouse=True)
def node(cluster):
    return cluster.add(cpus=2)


def states(client):
    return sorted(device.state for device in client.devices())


@pytest.fixture
def shrunk(cluster):
    """It holds one device, and Ray has another free."""
    with on_ray(cluster, idle_time=1) as service, gs.connect(service.address) as client:
        saxpy_over(client, 1)
        eventually(lambda: states(client) == ["gone", "ready"], 60)
        yield service, client


def test_jobs_and_arrays_outlast_a_stall_of_the_head(cluster, shrunk):
    _, client = shrunk
    saxpy, held = saxpy_over(client, 1), client.zeros(1, "f4")
    saxpy(1, floats(1), held, 1)
    os.kill(head := process_named("/gcs_server", cluster.processes(0)), signal.SIGSTOP)
    try:
        for _ in range(7):  # past frozen_time
            time.sleep(1)
            saxpy.submit(1, floats(1), held, 1).result(3)
    finally:
        os.kill(head, signal.SIGCONT)
    assert held.get() == 8


def test_a_frozen_bridge_is_replaced(shrunk):
    service, client = shrunk
    saxpy = saxpy_over(client, 1)
    os.kill(process_named("bridge", children(service.process.pid)), signal.SIGSTOP)
    assert saxpy.submit(2, floats(1), floats(1), 1).result(90)["y"] == 3


def test_a_second_long_job_waits_for_a_device_of_its_own(shrunk):
    _, client = shrunk
    spin = spinner(client)
    spin(1_000_000_000, gs.out(1))
    jobs = [spin.submit(20_000_000_000, gs.out(1)) for _ in range(2)]
    eventually(lambda: [each.running for each in client.status().devices] == [1, 1], 18)
    assert all(job.cancel() for job in jobs)


def test_jobs_wait_for_the_successor_of_a_quarantined_device(shrunk):
    _, client = shrunk
    saxpy = saxpy_over(client, 1)
    client.quarantine([device.state for device in client.devices()].index("ready"), "a test")
    assert saxpy.submit(2, floats(1), floats(1), 1).result(60)["y"] == 3


def test_with_no_device_left_the_commands_say_so(cluster, node, shrunk):
    service, client = shrunk
    cluster.kill(node)
    eventually(lambda: states(client) == ["gone", "gone"])
    assert service.command("status").returncode == 3
    assert "It was lost" in service.command("doctor").stdout
