import contextlib
import json
import os
import signal
import statistics

import pytest

import gpusched as gs
from gpusched.config import has_cards
from support import (
    A_WHILE,
    TOO_LONG,
    Service,
    command,
    eventually,
    floats,
    saxpy_over,
    spinner,
    split_kernel,
)


def test_the_watchdog_is_fed_only_while_the_scheduler_turns(device):
    service = Service(devices=[device])
    service.environment = {"WATCHDOG_USEC": "300000"}
    with service:
        assert [service.notices.recv(100) for _ in range(3)] == [b"WATCHDOG=1"] * 3
        service.process.send_signal(signal.SIGSTOP)
        service.notices.settimeout(0.5)
        with pytest.raises(TimeoutError):
            [service.notices.recv(100) for _ in range(20)]
        service.process.send_signal(signal.SIGCONT)


@pytest.mark.skipif(has_cards(), reason="needs a machine without a card")
def test_a_service_never_falls_back_to_the_cpu():
    service = Service()
    notify = {"NOTIFY_SOCKET": f"{service.folder}/notify"}
    ended = command("serve", "--config", service.config, env=os.environ | notify, timeout=60)
    assert ended.returncode == 1
    assert "card" in ended.stderr
    service.notices.setblocking(False)
    with pytest.raises(BlockingIOError):
        service.notices.recv(100)
    service.close()


def test_sigterm_lets_jobs_end_until_the_deadline(device):
    with Service(devices=[device], stop_time="4s") as service:
        client = gs.connect(service.address, reconnect_seconds=0)
        launch = spinner(client)
        short = launch.submit(A_WHILE, gs.out(1))
        eventually(lambda: client.status().devices[0].running or short.done())
        endless = launch.options(name="endless").submit(TOO_LONG, gs.out(1))
        client.why("endless")
        service.process.terminate()
        assert service.notices.recv(100).startswith(b"STOPPING=1")
        with gs.connect(service.address) as late:
            assert late.status().is_stopping
            with pytest.raises(gs.Unavailable, match="is stopping"):
                late.put(floats(1)).get()
        assert short.result()["count"] == 1
        assert isinstance(endless.exception(), gs.Unavailable)
        assert service.process.wait() == 0


def test_sighup_reloads_limits_and_a_bad_file_changes_nothing(device, capfd):
    with Service(devices=[device]) as service, gs.connect(service.address) as client:
        service.reload(devices=[device], **{"quota.running_time": "0.2s"})
        service.reload(devices=[device], **{"quota.runing_time": "1h"})
        service.reload(devices=[device], **{"quota.queued_jobs": 10**20})
        with pytest.raises(gs.JobTimeout):
            spinner(client)(TOO_LONG, gs.out(1))
        os.unlink(service.address.removeprefix("ipc://"))
        service.reload(devices=[device])
        assert not client.status().is_stopping
    assert "Did you mean running_time?" in capfd.readouterr().err


def test_the_commands_show_and_steer_jobs(device):
    with Service(devices=[device]) as service, gs.connect(service.address) as client:
        assert service.command("status").returncode == 0
        resident, launch = client.put(floats(1)), saxpy_over(client, 1)
        launch(1, floats(1), resident, 1)
        assert service.command("drain", 0).returncode == 0
        eventually(lambda: client.devices()[0].state == "drained")
        status = service.command("status", "--json")
        assert status.returncode == 3
        assert json.loads(status.stdout)["devices"][0]["status"]["state"] == "drained"
        doomed = launch.options(name="\x1b[2Jdoomed").submit(1, floats(1), floats(1), 1)
        spared = launch.options(name="spared").submit(1, floats(1), resident, 1)
        assert "\\x1b[2Jdoomed" in service.command("jobs").stdout
        assert "drained" in service.command("why", "spared").stdout
        first = json.loads(service.command("jobs", "--json").stdout)[0]["id"]
        assert [service.command("cancel", first).returncode for _ in range(2)] == [0, 3]
        assert service.command("why", "nothing").returncode == 1
        assert "no device 5" in service.command("drain", 5).stderr
        assert service.command("resume", 0).returncode == 0
        spared.result()
        assert doomed.cancelled()
        assert resident.get() == 3


def test_priority_orders_a_users_own_jobs(device):
    with gs.local([device]) as client:
        launch, order = spinner(client), []
        launch(1, gs.out(1))
        client.drain(0)
        for priority in [-3] * 40 + [0] * 40 + [5] * 40:
            job = launch.options(priority=priority).submit(2_000_000, gs.out(1))
            job.add_done_callback(lambda _, priority=priority: order.append(priority))
        client.resume(0)
        eventually(lambda: len(order) == 120)
        # Those that are on a card together may end in any order.
        assert [statistics.mode(order[at : at + 40]) for at in (0, 40, 80)] == [5, 0, -3]


def test_idle_clients_crowd_no_job_out_of_the_list(device):
    with gs.local([device]) as client, contextlib.ExitStack() as others:
        for _ in range(5):
            others.enter_context(gs.connect(client.address))
        client.drain(0)
        for _ in range(60):
            spinner(client).submit(0, gs.out(1))
        assert (len(client.jobs()), len(client.jobs(25))) == (60, 25)
        client.resume(0)


def test_a_name_that_looks_like_a_number_is_a_name(device):
    with gs.local([device]) as client:
        client.drain(0)
        for name in ("42", "0.5"):
            job = spinner(client).options(name=name).submit(0, gs.out(1))
            assert client.why(name).job.name == name
            assert client.cancel(name) == 1
            eventually(job.cancelled)


def test_a_split_job_is_told_of_a_drain_and_of_its_quota(device):
    with gs.local([device], quota={"running_time": "0.2s"}) as client:
        launch = split_kernel(client, "slow_count")[2, 1].options(shards=2, name="parts")
        client.drain(0)
        with client.plan() as plan:
            launch.split(counts=gs.rows())(client.zeros(2, "i4"), 1)
        job = plan.submit()
        assert "drained" in client.why(client.jobs()[0].id).reason
        client.resume(0)
        job.result()
        with pytest.raises(gs.JobTimeout, match=r"0\.2 s, your running_time"):
            launch.split(counts=gs.rows())(gs.out(2), 20_000)
