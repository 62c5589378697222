"""Nodes that die, join and fall idle. `--rounds` makes the work larger."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpusched as gs
from support import INDEX, eventually, floats, on_ray, program, saxpy_over, spinner

CHURN = f"""__global__ void churn(const unsigned* in, unsigned* out, int steps, size_t n) {{
    {INDEX}
    unsigned value = i < n ? in[i] : 0;
    for (int step = 0; step < steps; step++) value = (value ^ value >> 7) * 1664525 + 1;
    if (i < n) out[i] = value;
}}"""
SMOOTH = f"""__global__ void smooth(const unsigned* in, unsigned* out, size_t n) {{
    {INDEX}
    if (i < n) out[i] = (i ? in[i - 1] : 0) + in[i] + (i + 1 < n ? in[i + 1] : 0);
}}"""
ASKED = """
import ray
ray.init(sys.argv[1], logging_level="ERROR")
actors = ray._private.state.actors().values()
print(sum(a["State"] == "PENDING_CREATION" for a in actors))
print(ray.available_resources().get("CPU", 0))"""


def churned(values, steps):
    for _ in range(steps):
        values = (values ^ values >> 7) * np.uint32(1664525) + np.uint32(1)
    return values


def smoothed(values, steps):
    for _ in range(steps):
        values = np.pad(values, 1)
        values = values[:-2] + values[1:-1] + values[2:]
    return values


def ready(client):
    return {device.node: i for i, device in enumerate(client.devices()) if device.state == "ready"}


@pytest.fixture(scope="module")
def steady(cluster):
    return cluster.add(cpus=1)


@pytest.fixture
def pair(cluster, steady):
    """A client, and a node that joins it and may be killed."""
    with on_ray(cluster) as service, gs.connect(service.address) as client:
        node = cluster.add(cpus=1)
        eventually(lambda: len(ready(client)) == 2)
        yield client, node, ready(client)[cluster.host(node)]
        cluster.kill(node)


def once_busy(client, device, blow):
    def strike():
        eventually(lambda: client.status().devices[device].running)
        blow()

    (thread := threading.Thread(target=strike)).start()
    return thread


@pytest.mark.parametrize("ending", ["kill", "unplug"])
def test_a_sweep_outlives_a_node(cluster, pair, rounds, ending):
    client, node, device = pair
    inputs = np.random.default_rng(0).integers(0, 1 << 32, (150 * rounds, 20_000), np.uint32)
    launch = client.kernel(CHURN).over(20_000)
    jobs = [launch.submit(row, gs.out(20_000), 200, 20_000) for row in inputs]
    assert any(job.result().devices == [device] for job in jobs)
    getattr(cluster, ending)(node)
    assert np.array_equal([job.result()["out"] for job in jobs], churned(inputs, 200))
    assert client.devices()[device].state == "gone"


def test_a_split_job_outlives_a_node(cluster, pair, rounds):
    client, node, device = pair
    values = np.arange(n := 1_000_000 * rounds, dtype=np.uint32)
    launch = client.kernel(CHURN).over(n).split(**{"in": gs.rows(), "out": gs.rows()})
    assert launch(values, gs.out(n), 100, n).devices == [0, 1]
    striker = once_busy(client, device, lambda: cluster.kill(node))
    assert np.array_equal(launch(values, gs.out(n), 1000, n)["out"], churned(values, 1000))
    striker.join()
    assert client.devices()[device].state == "gone"


def test_a_stencil_moves_halos_and_goes_on_from_its_checkpoint(cluster, pair, rounds):
    client, node, _ = pair
    start, steps = np.arange(n := 300_000 * rounds, dtype=np.uint32), 10 * rounds
    launch = client.kernel(SMOOTH).over(n).split(**{"in": gs.rows(halo=1), "out": gs.rows()})
    launch, grids = launch.options(shards=2), [client.put(start), client.zeros(n, np.uint32)]
    safe = client.zeros(1, np.float32)
    saxpy_over(client, 1).options(device=0)(7, floats(1), safe, 1)

    def advance():
        return [launch(grids[i % 2], grids[1 - i % 2], n) for i in range(steps)][-1]

    last, checkpoint = advance(), grids[0].get()
    assert last.devices == [0, 1]
    assert 0 < last.moved <= 16
    advance()
    cluster.kill(node)
    with pytest.raises(gs.DataLost):
        advance()
    for grid in grids:
        grid.set(checkpoint)
    advance()
    assert np.array_equal(grids[0].get(), smoothed(start, 2 * steps))
    assert safe.get() == 7


def test_a_backlog_asks_for_devices_and_idle_ones_go_back(cluster, steady):
    def pending_and_free():
        return program(ASKED, cluster.address, prefix=cluster.prefix()).communicate()[0].split()

    with (
        on_ray(cluster, max_devices=3, idle_time=2) as service,
        gs.connect(service.address) as client,
    ):
        jobs = [spinner(client).submit(100_000_000, gs.out(1)) for _ in range(2000)]
        eventually(lambda: pending_and_free() == ["2", "0"])
        node = cluster.add(cpus=1)
        assert any(job.result().devices == [1] for job in jobs)
        held = [client.zeros(1_000_000, np.float32) for _ in range(2)]
        for device, array in enumerate(held):
            saxpy_over(client, 1).options(device=device, priority=1)(5, floats(1), array, 1)
        for job in reversed(jobs):
            job.cancel()
        eventually(lambda: len(ready(client)) == 1 and pending_and_free() == ["0", "1.0"])
        assert [array.get(0) for array in held] == [5, 5]
        assert client.activity().faults == []
    cluster.kill(node)


def test_jobs_wait_for_the_last_nodes_successor(cluster, steady):
    with on_ray(cluster) as service, gs.connect(service.address) as client:
        saxpy = saxpy_over(client, 1)
        cluster.kill(steady)
        eventually(lambda: not ready(client))
        job = saxpy.options(device=0).submit(2, floats(1), floats(1), 1)
        cluster.add(cpus=1)
        assert job.result()["y"] == 3


def test_maps_keep_their_own_tables_while_memory_is_short(cluster):
    def sweep(number):
        with gs.connect(service.address) as client:
            source = "__global__ void first(const int* table, int* out) { *out = *table; }"
            table, pick = np.full(1_500_000, number, np.int32), client.kernel(source)[1, 1]
            results = pick.map([{}] * 60, table=table, out=gs.out(1_000_000))
            return {int(result["out"][0]) for result in results}

    with on_ray(cluster, {"device_memory": "26 MiB"}) as service, ThreadPoolExecutor() as threads:
        assert list(threads.map(sweep, range(1, 5))) == [{1}, {2}, {3}, {4}]


def test_a_device_whose_arrays_cannot_move_stays_and_a_bad_one_is_replaced(cluster):
    cluster.add(cpus=2)
    with (
        on_ray(cluster, {"spill_memory": "1 MiB"}, idle_time=3) as service,
        gs.connect(service.address) as client,
    ):
        held = client.zeros(1_000_000, np.float32)
        saxpy_over(client, 1).options(device=2)(5, floats(1), held, 1)
        eventually(lambda: [d.state for d in client.devices()] == ["gone", "gone", "ready"])
        assert held.get(0) == 5
        client.quarantine(2, "a test")
        eventually(lambda: ready(client))
