import concurrent.futures
import copy
import gc
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusched as gs
from support import A_WHILE, INDEX, eventually, floats, parent_of, saxpy_over, spinner

MIX = f"""
__global__ void mix(const unsigned* a, const unsigned* b, unsigned* out, unsigned salt, size_t n) {{
    {INDEX}
    if (i < n) out[i] = out[i] * 31 + a[i] * 7 + b[i] + salt;
}}"""


@pytest.mark.parametrize(
    "array",
    [
        np.arange(12.0).reshape(3, 4).T,
        np.arange(5, dtype=">i2"),
        np.array(7, np.uint8),
        np.zeros((3, 0), np.float32),
        np.array([(1, 2.5)], "i1,f8"),
        np.arange(10_000_001, dtype=np.float32),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_what_is_put_comes_back(client, array):
    given = array.copy(order="K")
    resident = client.put(given)
    given[...] = np.zeros((), array.dtype)
    assert (resident.shape, resident.dtype) == (array.shape, array.dtype.newbyteorder("="))
    assert_array_equal(resident.get(), array)
    assert_array_equal(np.asarray(resident), array)


def test_rows_are_read_and_written_without_the_rest(client):
    resident, expected = client.zeros((1000, 3), np.int32), np.zeros((1000, 3), np.int32)
    for rows, values in [
        (slice(10, 12), [[1, 2, 3], [4, 5, 6]]),
        (-1, 9),
        (slice(500, None), [7, 8, 9]),
    ]:
        resident.set(values, rows)
        expected[rows] = values
    assert_array_equal(resident.get(), expected)
    for rows in (11, range(9, 13), slice(9, 13), slice(-2, None), slice(5, 5), slice(7, 3)):
        assert_array_equal(resident.get(rows), expected[rows])


def test_a_client_empty_array_is_put_as_it_is_now(client):
    shared = client.empty(1_000_000, np.float32)
    shared[:] = 1
    resident = client.put(shared)
    shared[:] = 2
    assert (resident.get() == 1).all()


def test_misuse_names_its_cause(client, cpu_client):
    resident, saxpy = client.zeros(4, np.float32), saxpy_over(client, 4)
    for cause, misuse in {
        "float64.*astype": lambda: resident.set(np.ones(4)),
        r"shape \(3,\) do not fill \(4,\)": lambda: resident.set([1, 2, 3]),
        "no row": lambda: resident.get(4),
        "neighbouring": lambda: resident.get(slice(0, 4, 2)),
        "Parameter y.*float64": lambda: saxpy(1, resident, client.zeros(4), 4),
        "another client": lambda: saxpy(1, cpu_client.zeros(4, "f4"), resident, 4),
        "needs an array": lambda: client.put("text"),
    }.items():
        with pytest.raises(gs.ArgumentError, match=cause):
            misuse()
    with pytest.raises(gs.OutOfMemory, match="does not fit"):
        client.zeros(2**50, np.uint8)


def test_a_chain_runs_in_order_and_outlives_free(client):
    x, y, saxpy = client.put(floats(1, 2)), client.zeros(2, np.float32), saxpy_over(client, 2)
    for _ in range(1000):
        saxpy.submit(1, x, y, 2)
    copied = saxpy.submit(1, y, gs.out(2), 2)
    assert saxpy.submit(-1, y, y, 2).result()["y"] is y
    assert_array_equal(y.get(), [0, 0])
    last = saxpy.submit(5, x, gs.out(into=y), 2)
    x.free()
    assert_array_equal(last.result()["y"].get(), [5, 10])
    assert_array_equal(copied.result()["y"], [1000, 2000])
    with pytest.raises(gs.ArgumentError, match="freed"):
        x.get()


def test_new_arrays_are_zeros_where_old_ones_lay(client):
    for _ in range(5):
        client.put(np.ones(1000, np.float32)).get()
        assert not client.zeros(1000, np.float32).get().any()


def test_map_takes_resident_arrays(client):
    total, x = client.zeros(1, np.float32), client.put(floats(1))
    list(saxpy_over(client, 1).map(({"a": a} for a in range(100)), x=x, y=total, n=1))
    assert total.get()[0] == 4950


def test_a_cancel_reaches_the_jobs_that_depend_on_it(client):
    spin, count = spinner(client), client.zeros(1, np.int32)
    jobs = [spin.submit(A_WHILE // 5, count) for _ in range(12)]
    assert jobs[-2].cancel()
    with pytest.raises(concurrent.futures.CancelledError):
        jobs[-1].result()
    assert count.get()[0] == 10


def test_a_fault_spoils_only_what_it_was_writing(client):
    saxpy = saxpy_over(client, 1)
    x, spoilt, derived, earlier = (client.put(floats(value)) for value in (1, 2, 3, 4))
    saxpy(1, x, earlier, 1)
    saxpy.submit(1, x, earlier, 1)
    saxpy.submit(0, earlier, spoilt, 1)
    faulty, follower = saxpy.submit(1, None, spoilt, 1), saxpy.submit(1, spoilt, derived, 1)
    with pytest.raises(gs.KernelFault, match="follows failed: saxpy crashed"):
        follower.result()
    assert "follows" not in str(faulty.exception())
    assert [array.get()[0] for array in (x, derived, earlier)] == [1, 3, 6]
    for use in (spoilt.get, lambda: saxpy(1, spoilt, derived, 1), lambda: spoilt.get(0)):
        with pytest.raises(gs.DataLost, match="half written"):
            use()
    spoilt.set([9])
    assert spoilt.get()[0] == 9


def test_a_failure_holds_up_later_jobs_until_it_has_been_seen(client):
    saxpy, y = saxpy_over(client, 1), client.put(floats(1))
    failed = saxpy.options(heap=1 << 43).submit(1, floats(1), y, 1)
    concurrent.futures.wait([failed])
    later = saxpy.submit(1, floats(1), y, 1)
    with pytest.raises(gs.OutOfMemory, match="follows failed"):
        later.result()
    assert isinstance(failed.exception(), gs.OutOfMemory)
    assert saxpy(1, floats(1), y, 1)["y"].get()[0] == 2


def test_memory_is_freed_with_the_last_reference_or_the_client(device):
    with gs.local([device]) as client:
        descriptors = f"/proc/{parent_of(client.devices()[0].pid)}/fd"
        client.kernel("__global__ void k() {}")  # so that the compiler has connected
        client.zeros(1, np.uint8).get()
        before = len(os.listdir(descriptors))
        with gs.connect(client.address) as other:
            kept = [owner.zeros(8 << 20, np.uint8) for owner in (client, other) for _ in range(10)]
            assert not any(array.get(0) for array in kept)
            assert len(os.listdir(descriptors)) >= before + 20
        del kept[:10]
        gc.collect()
        eventually(lambda: len(os.listdir(descriptors)) <= before + 2)


def test_a_full_host_is_an_error_that_loses_nothing(device):
    with gs.local([device], device_memory="10 MiB", spill_memory="0 MiB") as client:
        first, second = (client.put(np.ones(6 << 20, np.uint8)) for _ in range(2))
        with pytest.raises(gs.OutOfMemory, match="spill_memory"):
            second.get()
        assert first.get().all()


@pytest.mark.parametrize(
    ("workers", "peer_copies", "n"), [(1, True, 70_000), (3, True, 1_100_000), (2, False, 70_000)]
)
def test_random_programs_under_tight_memory_equal_numpy(device, workers, peer_copies, n):
    """Each device holds three or four of the eight arrays."""
    memory = "1 MiB" if n < 100_000 else "24 MiB"
    with gs.local([device] * workers, device_memory=memory, peer_copies=peer_copies) as client:
        mix = client.kernel(MIX).over(n)
        for seed in range(3):
            random = np.random.default_rng(seed)
            expected = [np.zeros(n, np.uint32) for _ in range(8)]
            resident = [client.zeros(n, np.uint32) for _ in expected]
            for salt in range(80):
                (a, b, out), action = random.integers(8, size=3), random.random()
                launch = mix.options(device=random.integers(workers)) if salt % 3 == 0 else mix
                if action < 0.7:
                    launch.submit(resident[a], resident[b], resident[out], salt, n)
                    expected[out] = expected[out] * 31 + expected[a] * 7 + expected[b] + salt
                elif action < 0.77:
                    with client.plan() as plan:
                        launch(resident[a], resident[b], resident[out], salt, n)
                    plan.submit(2)
                    for _ in range(2):
                        expected[out] = expected[out] * 31 + expected[a] * 7 + expected[b] + salt
                elif action < 0.87:
                    rows = slice(int(random.integers(2)) * 1000, None)
                    resident[out].set(salt, rows)
                    expected[out][rows] = salt
                elif action < 0.92:
                    resident[out], expected[out] = client.put(expected[a]), expected[a].copy()
                else:
                    assert_array_equal(resident[a].get(), expected[a])
            for array, values in zip(resident, expected, strict=True):
                assert_array_equal(array.get(), values)


def test_many_small_sets_keep_their_order(client):
    chance, n = np.random.default_rng(0), 100
    expected = np.zeros((20, n), np.float32)
    held, saxpy = [client.put(row) for row in expected], saxpy_over(client, n)
    for step in range(2000):
        one, other, start = chance.integers(20), chance.integers(20), chance.integers(n)
        if step % 50 == 0 and one != other:
            saxpy.submit(1, held[other], held[one], n)
            expected[one] += expected[other]
        else:
            rows = slice(start * (step % 2), n)
            held[one].set(step, rows)
            expected[one, rows] = step
    assert np.array_equal([each.get() for each in held], expected)


def test_a_copy_has_contents_and_a_life_of_its_own(client):
    original = client.put(floats(1, 2))
    copied = copy.copy(original)
    original.set(0)
    original.free()
    assert copied.get().tolist() == [1, 2]
