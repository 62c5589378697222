"""`gpusched doctor` and `gpusched burn`."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpusched as gs
from gpusched_cli.burning import Burn, WrongBit
from gpusched_cli.doctor.machine import nodes
from support import Service, command, eventually, floats, program, saxpy_over

# It reaches the daemon's resident memory from outside, as a stray charge would.
FLIP_BITS = """
import ctypes, time
from gpusched.linux import pidfd_open
from gpusched_worker.serving import open_device
daemon, device = int(sys.argv[1]), open_device(sys.argv[2], False)
stream, byte, size = device.new_stream(), np.zeros(1, np.uint8), 8 << 20
for _ in range(200):
    for number in os.listdir(f"/proc/{daemon}/fd"):
        slab = ctypes.CDLL(None).syscall(438, pidfd_open(daemon), int(number), 0)  # pidfd_getfd
        try:
            name = os.readlink(f"/proc/self/fd/{slab}")
            if "nvidia" in name or (sys.argv[2] == "cpu" and os.fstat(slab).st_size == size):
                at = device.map_slab(slab, size) + 1000
                device.copy(byte.ctypes.data, at, 1, stream)
                byte ^= 4
                device.copy(at, byte.ctypes.data, 1, stream)
        except OSError:
            pass
    time.sleep(0.31)
"""


def test_the_doctor_measures_each_device(device):
    with Service(devices=[device]) as service:
        done = service.command("doctor", "--json")
    findings = {each["subject"]: each for each in json.loads(done.stdout) if each["grade"] == "ok"}
    assert done.returncode == 0
    assert {"NVRTC", "daemon", "device 0"} <= findings.keys()
    assert ("their match" in findings) == (device != "cpu")
    for part in ("right answers", "1,024 threads", "GB/s up", "in FP64"):
        assert part in findings["device 0"]["text"]


def test_the_doctor_gives_the_fix_for_a_missing_compiler_or_daemon(tmp_path):
    done = command("doctor", env=os.environ | {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 3
    assert "FAIL  host compiler" in done.stdout
    assert "Fix: apt install g++" in done.stdout
    done = command("doctor", "--address", f"ipc://@nobody-{os.getpid()}")
    assert done.returncode == 3
    assert "Start one with `gpusched serve`" in done.stdout


def test_the_doctor_names_a_missing_or_closed_node(tmp_path, monkeypatch):
    for name in ("nvidiactl", "nvidia0"):
        (tmp_path / name).touch()
    assert nodes(tmp_path).text == f"Missing: {tmp_path}/nvidia-uvm"
    (tmp_path / "nvidia-uvm").touch()
    assert nodes(tmp_path).grade == "ok"
    monkeypatch.setattr(os, "access", lambda path, _: "uvm" not in path)  # root may use anything
    assert (nodes(tmp_path).subject, nodes(tmp_path).grade) == ("permissions", "FAIL")


@pytest.mark.parametrize("round", range(8))
def test_each_pattern_shows_one_wrong_bit(client, round):
    burn = Burn(client, 0, 1 << 20)
    burn.write(round)
    burn.read(round)
    (piece,) = burn.pieces
    piece.set(piece.get(77_777) ^ np.uint64(1 << 41), 77_777)
    with pytest.raises(WrongBit, match=r"0x0000020000000000 at byte 622,216 .* words: 1\.$"):
        burn.read(round)


def test_the_load_shows_one_wrong_bit(client):
    burn = Burn(client, 0, 0)
    burn.compute(jobs=1)
    burn.answers[3] ^= np.uint64(1)
    with pytest.raises(WrongBit, match="arithmetic gave wrong bits: 0x0000000000000001"):
        burn.compute(jobs=1)


def test_a_planted_bit_quarantines_the_card_until_it_is_resumed(device):
    with Service(devices=[device], device_memory=11_000_000) as service:
        done = service.command("burn", "--seconds", 0)
        assert (done.returncode, "passed: 2 patterns in 7.9 MiB" in done.stdout) == (0, True)
        with program(FLIP_BITS, str(service.process.pid), device) as flipper:
            done = service.command("burn", "--seconds", 50)
            flipper.kill()
        assert done.returncode == 3
        assert done.stdout.startswith("Device 0 (")
        assert "FAILED: its memory gave wrong bits: 0x0000000000000004 at byte 1,000" in done.stdout
        service.restart()
        assert "quarantined until `gpusched resume 0`" in service.command("status").stdout
        assert service.command("doctor").returncode == 3
        service.command("resume", 0)
        eventually(lambda: service.command("status").returncode == 0)
        service.restart()
        with gs.connect(service.address) as client:
            assert saxpy_over(client, 1)(2, floats(1), floats(1), 1)["y"] == 3


def test_a_quarantined_card_loses_its_arrays_and_takes_no_jobs():
    with gs.local(["cpu", "cpu"]) as client:
        saxpy, held = saxpy_over(client, 1), client.zeros(1, np.float32)
        saxpy.options(device=1)(2, floats(1), held, 1)
        client.quarantine(1, "a test")
        with pytest.raises(gs.DataLost):
            held.get()
        with pytest.raises(gs.Unavailable):
            saxpy.options(device=1)(2, floats(1), floats(1), 1)
        results = saxpy.map([{"a": 1}] * 300, x=floats(1), y=floats(1), n=1)
        assert {result.devices[0] for result in results} == {0}
        client.resume(1)
        assert saxpy.options(device=1)(2, floats(1), floats(1), 1)["y"] == 3


@pytest.mark.parametrize(
    ("blow", "cause"), [("drain", "it is drain"), ("cancel", "its jobs were cancelled")]
)
def test_a_burn_that_is_stopped_says_so(device, blow, cause):
    with (
        Service(devices=[device], device_memory="64 MiB") as service,
        gs.connect(service.address) as client,
        ThreadPoolExecutor() as threads,
    ):
        done = threads.submit(service.command, "burn", "--seconds", 40)
        eventually(lambda: client.status().devices[0].running)
        while not done.done():
            client.drain(0) if blow == "drain" else client.cancel("burn")
    assert (done.result().returncode, done.result().stderr) == (3, "")
    assert f"untested: {cause}" in done.result().stdout


@pytest.mark.gpu
def test_private_daemons_keep_a_cards_quarantine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with gs.local(["cuda:0"]) as client:
        client.quarantine(0, "a test")
    with gs.local(["cuda:0"]) as client, pytest.raises(gs.Unavailable, match="a test"):
        saxpy_over(client, 1)
    assert command("resume", 0).returncode == 0
    assert list((tmp_path / "gpusched/quarantined").iterdir()) == []
