"""Two nodes, with two CPU devices and one."""

import contextlib
import json
import os
import time

import numpy as np
import pytest

import gpusched as gs
from support import eventually, floats, on_ray, parent_of, program, saxpy_over, spinner

PICK = "__global__ void pick(const float* table, int at, float* out) { *out = table[at]; }"


@pytest.fixture(scope="module")
def service(cluster):
    cluster.add(cpus=2)
    cluster.add(cpus=1)
    with on_ray(cluster, port=7412) as service:
        yield service


@pytest.fixture
def client(service):
    with gs.connect(service.address) as client:
        yield client


def test_each_granted_device_has_a_worker_on_its_node(client, cluster):
    devices = client.devices()
    assert sorted(d.node for d in devices) == [cluster.host(1), cluster.host(1), cluster.host(2)]
    networks = {
        os.readlink(f"/proc/{pid}/ns/net") for pid in [os.getpid(), *(d.pid for d in devices)]
    }
    assert len(networks) == 3


@pytest.mark.parametrize("n", [0, 1, 1000, 70_001, 9_000_001, 17_000_001])
def test_arrays_of_any_size_cross_and_come_back(client, n):
    x, y = np.arange(n, dtype=np.float32), np.ones(n, np.float32)
    pinned = client.empty(n, np.float32)
    pinned[:] = 5
    for device, array in enumerate((y, pinned)):
        saxpy_over(client, n).options(device=device)(2, x, array, n)
    assert np.array_equal(y, 2 * x + 1)
    assert np.array_equal(pinned, 2 * x + 5)
    assert np.array_equal(client.put(x).get(), x)


def test_tiny_jobs_travel_in_batches(client):
    items = ({"a": a, "y": floats(a, 1)} for a in range(5000))
    results = list(saxpy_over(client, 2).map(items, x=floats(1, 2), n=2))
    assert [r["y"].tolist() for r in results] == [[2 * a, 2 * a + 1] for a in range(5000)]
    assert max(result.timings.batch for result in results) > 1


@pytest.mark.parametrize("is_resident", [False, True])
def test_a_shared_array_crosses_to_a_node_once(client, cluster, is_resident):
    table = np.arange(10_000_000, dtype=np.float32)
    pair = [i for i, device in enumerate(client.devices()) if device.node == cluster.host(1)]
    (other,) = {0, 1, 2} - set(pair)
    pick, before = client.kernel(PICK)[1, 1], cluster.bytes_sent_to(1)
    if is_resident:
        held = client.zeros(table.size, np.float32)
        saxpy_over(client, table.size).options(device=other)(1, table, held, table.size)
        results = [pick.options(device=device)(held, 77, gs.out(1)) for device in pair]
    else:
        results = list(pick.map([{"at": 77}] * 3000, table=table, out=gs.out(1)))
    assert {result["out"][0] for result in results} == {77}
    assert {result.devices[0] for result in results} >= set(pair)
    assert 1 < (cluster.bytes_sent_to(1) - before) / table.nbytes < 1.3


def test_a_changed_resident_array_is_not_served_from_the_object_store(client):
    n = 1_000_000
    held, ones, pick = (
        client.zeros(n, np.float32),
        np.ones(n, np.float32),
        client.kernel(PICK)[1, 1],
    )
    for step in range(1, 4):
        saxpy_over(client, n).options(device=0)(1, ones, held, n)
        assert pick.options(device=1)(held, n - 1, gs.out(1))["out"] == step


def test_a_crash_and_a_timeout_cost_one_job(client):
    saxpy, held = saxpy_over(client, 1).options(device=2), client.zeros(1, np.float32)
    saxpy(3, floats(1), held, 1)
    with pytest.raises(gs.KernelFault):
        saxpy(1, None, floats(1), 1)
    with pytest.raises(gs.JobTimeout):
        spinner(client).options(device=2, timeout=0.2)(20_000_000_000, gs.out(1))
    assert held.get() == 3


def test_freed_arrays_leave_the_node(client):
    def shared_bytes():
        actor = parent_of(client.devices()[0].pid)
        files = [f"/proc/{actor}/fd/{number}" for number in os.listdir(f"/proc/{actor}/fd")]
        with contextlib.suppress(FileNotFoundError):
            return sum(os.stat(f).st_size for f in files if "memfd:gpusched" in os.readlink(f))
        return shared_bytes()

    with gs.connect(client.address) as other:
        held = other.zeros(30_000_000, np.float32)
        saxpy_over(other, 1).options(device=0)(1, np.ones(20_000_000, np.float32), held, 1)
        assert shared_bytes() > 200_000_000
    client.close()
    with gs.connect(client.address) as client:
        eventually(lambda: shared_bytes() == 0)


def test_a_far_job_is_traced_on_the_daemons_clock(client, tmp_path):
    spin = spinner(client).options(name="far")
    spin(1, gs.out(1))
    start, seconds, end = (
        time.monotonic(),
        spin(50_000_000, gs.out(1)).timings.kernel,
        time.monotonic(),
    )
    events = json.loads(client.trace(tmp_path / "t.json").read_text())["traceEvents"]
    *_, last = (event for event in events if event.get("cat") == "kernel")
    assert start < last["ts"] / 1e6 < end - seconds


def test_the_workers_port_refuses_a_stranger(service, cluster):
    code = """
import zmq
from gpusched.protocol import keys, sockets, tcp
keyed = tcp.Caller(keys.new_secret(), "11" * 32, b"x").dealers[0]
for each in (sockets.open_socket(zmq.DEALER), keyed):
    events = each.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
    each.connect(sys.argv[1])
    print(int.from_bytes(events.recv_multipart()[0][:2], "little") == zmq.EVENT_DISCONNECTED)"""
    stranger = program(code, f"tcp://{cluster.host(0)}:7412", prefix=cluster.prefix(2))
    assert stranger.communicate()[0].split() == ["True", "True"]


def test_a_client_that_stalls_or_dies_while_staging_holds_up_nobody(client):
    code = """
import time
from gpusched_client import copies
copies.copy_abreast = lambda *_: (print("staging"), time.sleep(100))
n, client = 10_000_000, gs.connect(sys.argv[1])
saxpy_over(client, n).options(device=0)(1, np.ones(n, "f4"), gs.out(n), n)"""
    saxpy = saxpy_over(client, 1).options(device=0)
    with program(code, client.address) as staller:
        assert staller.stdout.readline() == "staging\n"
        assert saxpy.submit(2, floats(1), floats(1), 1).result(30)["y"] == 3
        staller.kill()
    eventually(lambda: client.status().devices[0].running == 0)
    assert saxpy.submit(3, floats(1), floats(1), 1).result(30)["y"] == 4
