"""Several users of one daemon: real uids on its socket, and remote ones by their keys."""

import grp
import os

import numpy as np
import pytest

import gpusched as gs
from gpusched.sandbox import is_available as can_confine
from gpusched_client.connecting import open_link
from gpusched_client.local_link import LocalLink
from support import Service, command, eventually, floats, free_port, program, saxpy_over, spinner

needs_root = pytest.mark.skipif(os.getuid() != 0, reason="needs root, to be other users")
pytestmark = pytest.mark.skipif(not can_confine(), reason="sharing needs Landlock")


def shared(device, **settings):
    tcp_address = f"127.0.0.1:{free_port()}"
    return Service(devices=[device], share_cpu_device=True, tcp_address=tcp_address, **settings)


def as_uid(uid, groups, code, *arguments):
    """It loads all it needs first, since that user may be unable to read this Python."""
    start = f"""
import ml_dtypes, encodings.utf_8_sig, encodings.idna
gs.connect(sys.argv[1]).close()
os.setgroups({groups}), os.setgid({uid}), os.setuid({uid})
def attempt(action, *arguments):
    try:
        print(action(*arguments))
    except gs.Error as error:
        print(type(error).__name__)
"""
    return program(start + code, *arguments).communicate()[0].splitlines()


def test_a_user_watches_only_their_own_jobs_and_cannot_quarantine(device, tmp_path):
    with shared(device) as service, gs.connect(service.address) as admin:
        saxpy = saxpy_over(admin, 1)
        assert saxpy.submit(1, None, floats(1), 1).exception()
        saxpy(1, floats(1), floats(1), 1)
        with gs.connect(**service.authorise("ann")) as ann:
            spinner(ann)(1, gs.out(1))
            assert [each.kernel for each in ann.stats().kernels] == ["spin"]
            assert "saxpy" not in ann.trace(tmp_path / "trace.json").read_text()
            assert (len(ann.activity().faults), len(admin.activity().faults)) == (0, 1)
            with pytest.raises(gs.Denied):
                ann.quarantine(0, "spite")
        assert {each.kernel for each in admin.stats().kernels} == {"spin", "saxpy"}


@needs_root
def test_a_local_user_is_admitted_by_group_and_kept_to_their_own(device):
    with shared(device) as service, gs.connect(service.address) as admin:
        assert as_uid(50001, [], "attempt(gs.connect, sys.argv[1])", service.address) == ["Denied"]
        admin.drain(0)
        owner = """
launch = saxpy_over(gs.connect(sys.argv[1]), 1).options(detach=True, name="secret")
print(launch.submit(2, floats(1), floats(1), 1).id)"""
        (kept,) = as_uid(50001, [os.getgid()], owner, service.address)
        eventually(lambda: len(admin.jobs()) == 2)
        other = """
client = gs.connect(sys.argv[1])
print(client.jobs())
for job in ("secret", *sys.argv[2:]):
    attempt(client.job, job), attempt(client.why, job), attempt(client.cancel, job)
attempt(client.cancel, "secret", "50001"), attempt(client.resume, 0)"""
        seen = as_uid(50002, [os.getgid()], other, service.address, kept, admin.jobs()[0].id)
        hidden = ["NoSuchJob", "NoSuchJob"]
        assert seen == ["[]", *hidden, "0", *hidden, "0", *hidden, "Denied", "Denied", "Denied"]
        assert {job.user for job in admin.jobs()} == {"50001"}
        assert admin.cancel(kept, user="50002") == 0
        saxpy_over(admin, 1).options(name=kept).submit(1, floats(1), floats(1), 1)
        assert admin.cancel(kept) == 1
        with pytest.raises(gs.NoSuchJob):
            admin.job(kept).rerun_failed()
        admin.resume(0)
        fetch = "print(gs.connect(sys.argv[1]).job('secret').result()['y'])"
        assert as_uid(50001, [os.getgid()], fetch, service.address) == ["[3.]"]
        with pytest.raises(gs.NoSuchJob):
            admin.job(kept).result()
        assert service.command("delete", kept).returncode == 0
        assert admin.jobs() == []


@needs_root
def test_a_reload_shuts_out_a_group_and_names_an_admin(device):
    with Service(devices=[device], share_cpu_device=True) as service:
        drain = "attempt(lambda: gs.connect(sys.argv[1]).resume(0))"
        settings = {"devices": [device], "share_cpu_device": True, "admins": ["50001"]}
        service.reload(**settings)
        assert as_uid(50001, [os.getgid()], drain, service.address) == ["None"]
        other = next(group for group in grp.getgrall() if group.gr_gid != os.getgid())
        service.reload(**settings, groups=[other.gr_name])
        assert as_uid(50001, [os.getgid()], drain, service.address) == ["Denied"]
        assert as_uid(50001, [other.gr_gid], drain, service.address) == ["None"]


def test_a_kernel_that_reads_another_users_address_gets_none_of_it(device):
    where = "__global__ void where(const int* x, size_t* at) { *at = (size_t)x; }"
    peek = "__global__ void peek(size_t at, int* seen) { *seen = *(int*)at; }"
    with (
        shared(device) as service,
        gs.connect(**service.authorise("alice")) as alice,
        gs.connect(**service.authorise("bob")) as bob,
    ):
        secret = alice.put(np.full(1 << 20, 0x5EC2E7, "i4"))
        at = int(alice.kernel(where)[1, 1](secret, gs.out(1))["at"][0])
        assert alice.kernel(peek)[1, 1](at, gs.out(1))["seen"] == 0x5EC2E7
        mine = bob.put(np.ones(1 << 20, "i4"))
        bob.kernel(where)[1, 1](mine, gs.out(1))
        job = bob.kernel(peek)[1, 1].submit(at, gs.out(1))
        assert isinstance(job.exception(), gs.KernelFault) or job.result()["seen"] != 0x5EC2E7
        assert (secret.get() == 0x5EC2E7).all()


def test_busy_users_get_seconds_by_their_weights(device):
    with (
        shared(device, **{"users.alice.weight": 3}) as service,
        gs.connect(service.address) as admin,
    ):
        users = [gs.connect(**service.authorise(name)) for name in ("alice", "bob")]
        launches = [spinner(user) for user in users]
        for launch in launches:
            launch(5_000_000, gs.out(1))
        admin.drain(0)
        jobs = [[each.submit(5_000_000, gs.out(1)) for _ in range(400)] for each in launches]
        eventually(lambda: sum(user.waiting for user in admin.status().users) == 800)
        before = {user.name: user.gpu_seconds for user in admin.status().users}
        admin.resume(0)
        jobs[0][-1].result()
        seconds = {each.name: each.gpu_seconds - before[each.name] for each in admin.status().users}
        for user in users:
            user.close(cancel=True)
        assert 2 < seconds["alice"] / seconds["bob"] < 4.5


def test_more_users_than_contexts_take_turns_and_idle_ones_close(device):
    with shared(device, max_contexts=2, idle_context_time="3s") as service:
        users = [gs.connect(**service.authorise(f"user{index}")) for index in range(4)]
        jobs = [saxpy_over(user, 1).submit(2, floats(1), floats(1), 1) for user in users]
        assert [job.result()["y"] for job in jobs] == [3] * 4
        assert users[0].status().devices[0].contexts <= 2
        eventually(lambda: not users[0].status().devices[0].contexts)
        for user in users:
            user.close()


def test_quotas_name_themselves(device):
    quotas = {"quota.queued_jobs": 10, "quota.device_memory": "4 MiB"}
    with shared(device, **quotas) as service, gs.connect(service.address) as client:
        launch = saxpy_over(client, 1)
        with pytest.raises(gs.OutOfMemory, match="quota"):
            launch(1, floats(1), gs.out(2 << 20), 1)
        client.drain(0)
        jobs = [launch.submit(1, floats(1), floats(1), 1) for _ in range(10)]
        assert len(client.jobs()) == 10
        with gs.connect(service.address) as second, pytest.raises(gs.Denied, match="queued_jobs"):
            saxpy_over(second, 1)(1, floats(1), floats(1), 1)
        client.resume(0)
        assert all(job.result()["y"] == 2 for job in jobs)


def test_a_lone_client_waits_beside_its_sweep_and_after_its_quota_is_cut(device):
    with (
        Service(devices=[device], **{"quota.queued_jobs": 100}) as service,
        gs.connect(service.address) as client,
    ):
        launch, item = saxpy_over(client, 1), {"a": 1, "x": floats(1), "y": floats(1), "n": 1}
        client.drain(0)
        launch.options(detach=True, name="mixed").map([item] * 20)
        eventually(lambda: client.status().users[0].waiting)
        jobs = [launch.submit(**item) for _ in range(98)]
        service.reload(devices=[device], **{"quota.queued_jobs": 10})
        client.resume(0)
        jobs += [launch.submit(**item) for _ in range(200)]
        assert all(job.result()["y"] == 2 for job in jobs)
        assert client.job("mixed").wait().done == 20
        assert client.session.welcome.max_jobs == 10
        client.drain(0)
        jobs = [launch.submit(**item) for _ in range(10)]
        service.configure(devices=[device], **{"quota.queued_jobs": 2})
        service.restart()
        assert all(job.result()["y"] == 2 for job in jobs)


def test_an_array_can_be_read_after_its_quota_is_cut(device):
    with Service(devices=[device]) as service, gs.connect(service.address) as client:
        held = client.put(values := np.arange(3 << 20, dtype=np.int32))
        held.get(0)
        service.reload(devices=[device], **{"quota.device_memory": "8 MiB"})
        assert np.array_equal(held.get(), values)


@needs_root
def test_root_puts_no_keys_where_another_users_daemon_will_not_look(tmp_path):
    (config := tmp_path / "config.toml").write_text('tcp_address = "127.0.0.1:7411"')
    os.chown(config, 50001, 50001)
    assert "set state_dir" in command("keys", "list", "--config", config).stderr


def test_nobody_can_name_another_user_or_pose_as_a_worker(cpu_client):
    with pytest.raises(gs.Denied, match="credential"):
        open_link(LocalLink(cpu_client.address, 0, 5, b"0" * 32, "alice"))
    with pytest.raises(gs.Denied, match="credential"):
        open_link(LocalLink(cpu_client.address, 0, 5, cpu_client.session.welcome.token, "alice"))
    with open_link(LocalLink(cpu_client.address, 0, 5, b"", "alice")) as client:
        assert client.session.welcome.user == cpu_client.session.welcome.user != "alice"
