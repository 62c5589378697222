import os
import signal
from pathlib import Path

import pytest

import gpusched as gs
from gpusched.protocol import jobs, messages, side, sockets
from gpusched.protocol.codec import MAX_MESSAGE_BYTES, Decoder, encode
from support import (
    A_WHILE,
    TOO_LONG,
    Service,
    command,
    eventually,
    floats,
    program,
    saxpy_over,
    spinner,
)


@pytest.fixture(scope="module")
def served(device):
    with Service(devices=[device]) as service:
        yield service.address
        service.process.terminate()
        assert service.process.wait() == 0
        assert not (service.folder / "socket").exists()


def works(address):
    with gs.connect(address) as client:
        return saxpy_over(client, 1)(2, floats(3), gs.out(1), 1)["y"][0] == 6


def test_the_address_comes_from_the_environment(served, monkeypatch):
    monkeypatch.setenv("GPUSCHED_ADDRESS", served)
    assert works(None)


def test_no_daemon_and_a_silent_one_are_unavailable():
    address = f"ipc://@gpusched-test-{os.getpid()}"
    with pytest.raises(gs.Unavailable, match="gpusched serve"):
        gs.connect(address)
    with side.new_socket() as silent:
        silent.bind(side.side_path(address))
        silent.listen()
        with pytest.raises(gs.Unavailable, match="does not answer"):
            gs.connect(address)


def test_a_second_daemon_leaves_the_first_serving(served):
    second = command(
        "serve", "--config", Path(served.removeprefix("ipc://")).with_name("config.toml")
    )
    assert second.returncode == 1
    assert "already serving" in second.stderr
    assert works(served)


def test_a_killed_client_leaves_the_device_to_the_others(served):
    code = """
client = gs.connect(sys.argv[1])
jobs = [spinner(client).submit(TOO_LONG, gs.out(100_000)) for _ in range(100)]
print(len(client.devices()))
jobs[0].result()"""
    with gs.connect(served) as client:
        spin = spinner(client)
        with program(code, served) as other:
            assert other.stdout.readline() == "1\n"
            other.kill()
        assert spin.submit(0, [1]).result(timeout=TOO_LONG / 4e9)["count"][0] == 2


def test_results_wait_for_a_paused_client(served):
    code = """
import signal
with gs.connect(sys.argv[1]) as client:
    saxpy, count = saxpy_over(client, 1), client.empty(1, "i4")
    count[:] = 0
    spinner(client).submit(4 * A_WHILE, count)
    jobs = [saxpy.submit(0, count.view("f4"), [a], 1) for a in range(20_000)]
    print(len(client.devices()))
    os.kill(os.getpid(), signal.SIGSTOP)
    print([job.result()["y"][0] for job in jobs] == list(range(20_000)))"""
    with program(code, served) as paused:
        try:
            assert paused.stdout.readline() == "1\n"
            eventually(lambda: ") T " in Path(f"/proc/{paused.pid}/stat").read_text())
            assert works(served)
        finally:
            paused.send_signal(signal.SIGCONT)
        assert paused.communicate()[0] == "True\n"


def test_another_version_is_told_so(served):
    with side.new_socket() as connection:
        connection.connect(side.side_path(served))
        with pytest.raises(gs.ProtocolError, match="version 999"):
            side.ask(connection, messages.Hello(999))
        with pytest.raises(gs.Denied, match="credential"):
            side.ask(connection, messages.Hello(messages.VERSION, b"guess"))


@pytest.mark.parametrize(
    "message",
    [
        b"",
        b"\xc1",
        b"\x91" * 100_000,
        encode(messages.Ready()),
        encode(["Submit", 1]),
        encode(messages.Cancel(1, [1, 2]))[:-1],
    ],
    ids=range(6),
)
def test_a_malformed_message_is_refused_and_disturbs_nobody(served, message):
    with side.new_socket() as connection:
        connection.connect(side.side_path(served))
        welcome, _ = side.ask(connection, messages.Hello(messages.VERSION))
        with sockets.connect(served, welcome.token) as dealer:
            dealer.send(message)
            assert dealer.poll(30_000)
            assert "malformed" in Decoder(messages.ToClient).decode(dealer.recv()).problem.message
    assert works(served)


def test_an_oversize_message_is_refused(served):
    with side.new_socket() as connection:
        connection.connect(side.side_path(served))
        welcome, _ = side.ask(connection, messages.Hello(messages.VERSION))
        with sockets.connect(served, welcome.token) as dealer:
            dealer.send(bytes(MAX_MESSAGE_BYTES + 1), copy=False)
            assert dealer.poll(30_000)
            assert "192 MiB" in Decoder(messages.ToClient).decode(dealer.recv()).problem.message


@pytest.mark.parametrize(
    ("row", "error"),
    [
        (lambda own: jobs.array_row(8, 256, 999_999 << jobs.OFFSET_BITS, 0), gs.Denied),
        (lambda own: jobs.array_row(8, 256, own + (1 << 39), 0), gs.ProtocolError),
        (lambda own: jobs.array_row(4000, 256, own, 0), gs.ProtocolError),
        (lambda own: b"short", gs.ProtocolError),
    ],
)
def test_a_job_cannot_name_memory_outside_its_segments(served, row, error):
    from gpusched_client.staged import Staged

    with gs.connect(served) as client:
        launch, session = spinner(client), client.session
        staged, block = Staged([launch]), session.pool.take(256)
        staged.rows = row(block.place)
        session.submit(launch.described, bytearray(16), [], staged)
        session.wait(lambda: staged.outcome)
        assert isinstance(staged.outcome, error)
        assert launch(0, [1])["count"][0] == 2


@pytest.mark.skipif(os.getuid() != 0, reason="needs to act as another user")
def test_other_users_are_kept_out_where_that_is_safer(served, cpu_client):
    code = """
import gpusched_client
os.setgid(65534), os.setuid(65534)
from gpusched.protocol import messages, side
(raw := side.new_socket()).connect(side.side_path(sys.argv[2]))
hello = messages.Hello(messages.VERSION)
for attempt in (lambda: gs.connect(sys.argv[1]), lambda: side.ask(raw, hello)):
    try:
        attempt()
    except gs.Denied:
        print("denied")"""
    with program(code, served, cpu_client.address) as user:
        assert user.communicate()[0] == "denied\ndenied\n"


@pytest.mark.gpu
@pytest.mark.skipif(os.getuid() != 0, reason="needs to act as another user")
def test_another_user_of_the_group_gets_a_context_of_their_own(served):
    code = """
import gpusched_client
os.setuid(65534)
with gs.connect(sys.argv[1]) as client:
    print(type(saxpy_over(client, 1).submit(1, None, None, 1).exception()).__name__)"""
    Path(served.removeprefix("ipc://")).parent.chmod(0o750)
    with gs.connect(served) as client:
        count = client.zeros(1, "i4")
        jobs = [spinner(client).submit(A_WHILE // 5, count) for _ in range(40)]
        with program(code, served) as other:
            assert other.communicate()[0] == "KernelFault\n"
        assert not any(job.exception() for job in jobs)
        assert count.get()[0] == 40
