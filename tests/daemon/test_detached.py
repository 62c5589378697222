import asyncio
import concurrent.futures
import json
import os
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gpusched as gs
from gpusched.protocol.detached import Piece, Seal, Upload
from gpusched_client import keeping
from support import (
    INDEX,
    SQUARE,
    TOO_LONG,
    Service,
    children,
    eventually,
    floats,
    process_named,
    program,
    saxpy_over,
    spinner,
    squares,
    values,
)


@pytest.fixture(scope="module")
def service(device):
    with Service(devices=[device]) as service:
        yield service


@pytest.fixture
def client(service):
    with gs.connect(service.address) as client:
        yield client


def keeper_of(service):
    return process_named("keeper", children(service.process.pid))


def test_a_job_outlives_its_killed_client(service, client):
    code = """
launch = saxpy_over(gs.connect(sys.argv[1]), 900_001).options(detach=True, name="orphan")
launch.submit(2, np.arange(900_001, dtype="f4"), np.ones(900_001, "f4"), 900_001)
os.kill(os.getpid(), 9)"""
    assert program(code, service.address).wait() == -9
    result = client.job("orphan").result()
    np.testing.assert_array_equal(result["y"], 2 * np.arange(900_001) + 1)
    assert result.timings.kernel > 0
    assert result.devices == [0]


def test_it_is_a_future_and_a_call_writes_back(client):
    launch, y = saxpy_over(client, 2).options(detach=True), floats(1, 1)
    jobs = [launch.submit(a, floats(1, 2), y, 2) for a in range(3)]
    assert not concurrent.futures.wait(jobs, 60).not_done
    assert [job.result()["y"][1] for job in jobs] == [1, 3, 5]

    async def awaiting():
        assert (await asyncio.wait([client.job(jobs[1].id)]))[0]
        return await client.job(jobs[2].id)

    assert asyncio.run(awaiting())["y"][1] == 5
    launch(3, y, y, 2)
    assert list(y) == [4, 4]


def test_every_kind_of_argument_gives_the_attached_result(client):
    source = f"""#include <cuda_bf16.h>
    struct Pair {{ char tag; double value[2]; }};
    __constant__ int offset;
    __global__ void all(Pair* pairs, Pair one, __nv_bfloat16* halves, int** rows, const int* a,
                        int* b, const short* odd, int* none) {{
        {INDEX}
        pairs[i].value[1] += one.value[0] + pairs[i].tag + odd[i] + offset;
        halves[i] = __float2bfloat16(__bfloat162float(halves[i]) + 1);
        rows[i][0] += 5;
        b[i] += a == b;
        if (!i) printf("null %d", !none);
    }}"""
    pair, twice = np.dtype([("tag", "i1"), ("value", "f8", 2)]), np.zeros(2, "i4")
    arguments = (
        *(np.array([(1, (2, 3)), (4, (5, 6))], pair), {"tag": 1, "value": [7, 8]}),
        *(np.ones(2, ml_dtypes.bfloat16), [np.ones(1, "i4"), np.ones(3, "i4")], twice, twice),
        *(np.arange(4, dtype=">i2")[::2], None),
    )
    launch = client.kernel(source)[1, 2].options(constants={"offset": 100})
    wanted, found = (launch.options(detach=d).submit(*arguments).result() for d in (False, True))
    assert found.keys() == wanted.keys()
    assert list(found["b"]) == [1, 1]
    assert found.stdout == wanted.stdout == "null 1"
    for key in wanted.keys():  # noqa: SIM118
        assert repr(found[key]) == repr(wanted[key])


@pytest.mark.gpu
def test_a_texture_keeps_its_settings(client):
    source = "__global__ void k(cudaTextureObject_t t, float* y) { *y = tex2D<float>(t, 1, .5); }"
    texture = gs.texture(floats([2, 4]), filter="linear")
    assert client.kernel(source)[1, 1].options(detach=True)(texture, gs.out(1))["y"] == 3


def test_an_urgent_job_overtakes_a_long_sweep(client):
    launch = spinner(client).options(detach=True)
    sweep = launch.map([{}] * 5000, ticks=5_000_000, count=gs.out(1))
    eventually(lambda: sweep.progress().done)
    assert launch.options(priority=1)(1, gs.out(1))["count"] == 1
    assert sweep.progress().done < 1000
    sweep.delete()


def test_a_split_job_keeps_its_declarations(client):
    launch = saxpy_over(client, 5000).split(x=gs.rows(), y=gs.rows()).options(shards=3, detach=True)
    result = launch.submit(2, np.ones(5000, "f4"), np.ones(5000, "f4"), 5000).result()
    assert (result["y"] == 3).all()
    assert len(result.shards) == 3


def test_only_failures_run_again(service, client, tmp_path):
    sweep = squares(client, "mostly", 30, refused=7)
    before = list(sweep.results(return_errors=True))
    assert isinstance(before[7], gs.KernelFault)
    assert (sweep.progress().done, sweep.progress().failed) == (29, 1)
    assert "KernelFault" in service.command("why", "mostly").stdout
    fetched = service.command("fetch", "mostly", "--to", tmp_path, "--rerun", "--delete", "--json")
    assert (fetched.returncode, list(json.loads(fetched.stdout)["failed"])) == (3, ["7"])
    assert np.load(tmp_path / "29.npz")["y"] == 29 * 29
    assert list(sweep.results(return_errors=True))[8].timings == before[8].timings


def test_a_cancelled_sweep_can_be_taken_up_again(service, client):
    client.drain(0)
    sweep = squares(client, "paused", 50)
    assert service.command("cancel", "paused").returncode == 0
    client.resume(0)
    assert sweep.wait().cancelled == 50
    assert values(sweep.rerun_failed()) == [k * k for k in range(50)]


def test_cancel_stops_a_running_one(client):
    job = spinner(client).options(detach=True).submit(TOO_LONG, gs.out(1))
    eventually(lambda: client.status().devices[0].running)
    assert job.cancel()
    eventually(lambda: not client.status().devices[0].running, 15)  # sooner than it would end
    assert values(squares(client, "", 2)) == [0, 1]


def test_fetch_overwrites_nothing_and_deletes_on_request(service, client, tmp_path):
    squares(client, "first", 3), squares(client, "empty", 0)
    (tmp_path / "1.npz").write_text("mine")
    refused = service.command("fetch", "first", "--to", tmp_path, "--delete")
    assert (refused.returncode, (tmp_path / "1.npz").read_text()) == (1, "mine")
    assert service.command("fetch", "first", "--delete", cwd=tmp_path).returncode == 0
    with pytest.raises(gs.NoSuchJob):
        client.job("first")
    assert list(client.job("empty")) == []


def test_mistakes_are_raised_at_once_and_store_nothing(client):
    squares(client, "taken", 1)
    launch, count = saxpy_over(client, 1).options(detach=True), len(client.job("taken"))
    stored = {job.id for job in client.jobs() if job.id.startswith("d")}
    with pytest.raises(gs.Denied, match="already"):
        squares(client, "taken", 5)
    with pytest.raises(gs.ArgumentError, match="resident"):
        launch.submit(1, floats(1), client.zeros(1, "f4"), 1)
    with pytest.raises(gs.OutOfMemory, match=r"2\.0 GiB"):
        launch.submit(1, floats(1), gs.out(10**11), 1)
    with pytest.raises(gs.ArgumentError, match="Item 3000"):
        launch.map([{"a": 1}] * 3000 + [{"a": "x"}], x=floats(1), y=floats(1), n=1)
    assert {job.id for job in client.jobs() if job.id.startswith("d")} == stored
    assert len(client.job("taken")) == count


def test_a_sweep_survives_kill_9_and_attached_jobs_touch_no_disk(device):
    with Service(devices=[device]) as service, gs.connect(service.address) as client:
        saxpy_over(client, 1)(1, floats(1), floats(1), 1)
        assert client.jobs() == []
        assert not (service.folder / "state").exists()
        sweep = squares(client, "long", 6000)
        eventually(lambda: sweep.progress().done)
        service.restart()
        assert values(sweep) == [k * k for k in range(6000)]


def test_waiters_outlast_a_timeout_a_crowd_and_a_killed_keeper(service, client):
    launch = client.kernel(SQUARE)[1, 1].options(detach=True)
    early = launch.submit(3, -1, gs.out(1))
    eventually(early.done)
    client.drain(0)
    jobs = [launch.submit(k, -1, gs.out(1)) for k in range(300)]
    assert not concurrent.futures.wait(jobs, 0.5).done
    assert sum(thread.name == "gpusched-fetch" for thread in threading.enumerate()) <= 32
    assert early.result(0)["y"] == 9
    assert "GB/s" in repr(early.result())
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(jobs[0], 0.1))
    os.kill(keeper_of(service), 9)
    for wrong in (17, None, early):
        with pytest.raises(gs.ArgumentError):
            client.cancel(wrong)
    client.resume(0)
    assert values(job.result() for job in jobs) == [k * k for k in range(300)]


def test_hundreds_of_threads_may_wait_for_a_sweep(client):
    client.drain(0)
    sweep = squares(client, "awaited", 3)
    with concurrent.futures.ThreadPoolExecutor(400) as threads:
        waiters = [threads.submit(values, sweep) for _ in range(400)]
        ended = concurrent.futures.wait(waiters, 1.5).done
        client.resume(0)
    assert not ended
    assert [waiter.result() for waiter in waiters] == [[0, 1, 4]] * 400


def test_an_upload_that_lost_its_start_is_refused(client):
    seal = Seal("headless", "k", False, 1, 0)
    with pytest.raises(gs.Unavailable, match="cut off"):
        keeping.ask(client.session, Upload(1, [Piece(0, 0, b"x")], seal))


def test_fetch_saves_bfloat16_as_numbers(service, client, tmp_path):
    source = "#include <cuda_bf16.h>\n__global__ void k(__nv_bfloat16* y) { *y = 2.5f; }"
    job = client.kernel(source)[1, 1].options(detach=True).submit(gs.out(1))
    service.command("fetch", job.id, "--to", tmp_path)
    assert np.load(tmp_path / "0.npz")["y"].tolist() == [2.5]


def test_why_and_jobs_follow_a_sweeps_oldest_item(client):
    client.drain(0)
    sweep = spinner(client).options(detach=True).map([{}] * 2, ticks=TOO_LONG, count=gs.out(1))
    eventually(lambda: "drained" in client.why(sweep.id).reason)
    client.resume(0)
    eventually(lambda: "on device 0" in client.why(sweep.id).reason)
    assert [job.state for job in client.jobs() if job.id == sweep.id] == ["running"]
    sweep.delete()


def test_a_sweep_that_is_stuck_on_its_device_holds_up_no_other(device):
    limits = {"max_queued_jobs": 4, "quota.queued_jobs": 100}
    with Service(devices=[device] * 2, **limits) as service, gs.connect(service.address) as client:
        client.drain(1)
        launch = client.kernel(SQUARE)[1, 1].options(detach=True)
        stuck = launch.options(device=1).map([{"k": 2}] * 3000, refused=-1, y=gs.out(1))
        assert launch.submit(3, -1, gs.out(1)).result(30)["y"] == 9
        service.configure(devices=[device])
        service.restart()
        eventually(lambda: "no working device" in client.why(stuck.id).reason)
        assert launch.submit(4, -1, gs.out(1)).result(30)["y"] == 16
        assert stuck.progress().unfinished == 3000


def test_the_quota_on_queued_jobs_fails_no_stored_item(device):
    with Service(devices=[device]) as service, gs.connect(service.address) as client:
        client.drain(0)
        sweep = squares(client, "many", 1500)
        eventually(lambda: client.status().users[0].waiting)
        service.reload(devices=[device], **{"quota.queued_jobs": 10})
        client.resume(0)
        assert values(sweep) == [k * k for k in range(1500)]
        client.drain(0)
        attached = [saxpy_over(client, 1).submit(1, floats(1), floats(1), 1) for _ in range(10)]
        sweep = squares(client, "behind", 20)
        eventually(lambda: "queued_jobs" in client.why("behind").reason)
        client.resume(0)
        assert values(sweep) == [k * k for k in range(20)]
        assert values(job.result() for job in attached) == [2] * 10


def test_the_keeper_lets_go_of_the_last_item(service, client):
    def resident_bytes():
        return int(Path(f"/proc/{keeper_of(service)}/statm").read_text().split()[1]) * 4096

    launch = saxpy_over(client, 1).options(detach=True)
    launch(1, floats(1), floats(1), 1)
    before = resident_bytes()
    job = launch.submit(1, floats(1), gs.out(25_000_000), 1)
    eventually(job.done)
    job.delete()
    eventually(lambda: resident_bytes() < before + 50_000_000)


def test_why_takes_a_running_job_before_an_ended_one_of_its_name(client):
    assert values(squares(client, "twice", 1)) == [0]
    job = spinner(client).options(name="twice").submit(TOO_LONG, gs.out(1))
    eventually(lambda: "on device 0" in client.why("twice").reason)
    assert job.cancel()
