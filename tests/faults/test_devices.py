"""Devices that are broken, or crowded by another program."""

import ctypes
import resource
import subprocess
import sys

import pytest

import gpusched as gs
from gpusched_worker import known_answer
from gpusched_worker.device import Ruined
from support import children, eventually, floats, saxpy_over, spinner

# Only the CPU device's compiler sees the first branch.
PICKY = """
#ifdef GPUSCHED_ARCH
extern "C" int getppid();
#else
#define getppid() 0
#endif
__global__ void picky(int* o, int value, int worker) {
    if (getppid() == worker) __trap();
    *o = value;
}"""


def states(client):
    return [device.state for device in client.devices()]


def test_a_device_that_fails_what_passes_on_another_is_quarantined_and_readmitted():
    with gs.local(["cpu", "cpu"]) as client:
        picky, broken = client.kernel(PICKY)[1, 1], client.devices()[1].pid
        results = list(picky.map([{"value": v} for v in range(100)], o=gs.out(1), worker=broken))
        assert [(r["o"][0], r.devices) for r in results] == [(v, [0]) for v in range(100)]
        eventually(lambda: states(client) == ["ready", "quarantined"])
        assert "passed on another device" in client.devices()[1].problem
        assert picky.options(device=1)(gs.out(1), 5, 0)["o"][0] == 5
        assert states(client) == ["ready", "ready"]


def test_a_kernel_that_crashes_everywhere_harms_no_devices_name():
    with gs.local(["cpu", "cpu"]) as client:
        with pytest.raises(gs.KernelFault):
            saxpy_over(client, 1)(1, None, None, 1)
        assert states(client) == ["ready", "ready"]


def test_with_no_device_left_jobs_fail_until_one_passes_its_test_again(alone):
    spin, worker = spinner(alone), alone.devices()[0].pid
    limits = resource.prlimit(worker, resource.RLIMIT_AS)
    resource.prlimit(worker, resource.RLIMIT_AS, (900 << 20, limits[1]))  # no context can open
    with pytest.raises((gs.KernelFault, gs.Unavailable)):
        saxpy_over(alone, 1)(1, None, None, 1)
    with pytest.raises(gs.Unavailable, match="no working device"):
        spin.submit(0, [1]).result(timeout=90)
    assert states(alone) == ["quarantined"]
    resource.prlimit(worker, resource.RLIMIT_AS, limits)
    eventually(lambda: states(alone) == ["ready"], seconds=60)
    assert spin(0, [1])["count"][0] == 2
    assert len(children(worker)) == 1


def test_the_known_answer_test_catches_one_wrong_bit():
    from gpusched_worker.cpu.device import CpuDevice

    class Faulty(CpuDevice):
        def __init__(self):
            pass

        def stir(self, address, count, stream):
            super().stir(address, count, stream)
            ctypes.c_uint8.from_address(address + 1234).value ^= 4

    with pytest.raises(Ruined, match="wrong answer"):
        known_answer.run_test(Faulty())


@pytest.mark.parametrize(
    ("code", "cause"),
    [(700, "kernel"), (710, "kernel"), (214, "card memory"), (999, "card"), (810, "unknown")],
)
def test_cudas_errors_are_sorted_by_whose_fault_they_are(code, cause, monkeypatch):
    from cuda.bindings import driver

    from gpusched_worker.cuda import calls

    monkeypatch.setattr(calls, "describe", lambda result: result.name)  # which needs a driver
    assert calls.error_for(driver.CUresult(code)).cause == cause
    assert isinstance(calls.error_for(driver.CUresult(701)), gs.LaunchError)


@pytest.mark.gpu
def test_nvml_reports_a_kernels_fault_and_that_is_not_held_against_the_card(client):
    code = """
import sys
from gpusched_worker.cuda.events import card_error, events
event = next(events(sys.argv[1]))
print(card_error(*event), card_error(event[0], 79))"""
    words = [sys.executable, "-c", code, client.devices()[0].uuid]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as listener:
        try:
            eventually(
                lambda: (
                    saxpy_over(client, 1).submit(1, None, None, 1).exception()
                    and listener.poll() is not None
                )
            )
        finally:
            listener.kill()
        assert (
            listener.stdout.read() == "None it reported that it has fallen off the bus (Xid 79).\n"
        )
    assert set(states(client)) == {"ready"}


@pytest.mark.gpu
@pytest.mark.whole_card
def test_jobs_wait_for_memory_that_another_program_holds(client):
    code = """
import sys
from cuda.bindings import driver as d
d.cuInit(0), d.cuCtxSetCurrent(d.cuDevicePrimaryCtxRetain(0)[1])
print(int(d.cuMemAlloc(d.cuMemGetInfo()[1] - (1 << 30))[0]), flush=True)
sys.stdin.read()"""
    saxpy, pipes = saxpy_over(client, 1), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    saxpy(1, floats(1), gs.out(1), 1)
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as hog:
        assert hog.stdout.readline() == b"0\n"
        resident = client.zeros(1 << 30, "f4")
        jobs = [saxpy.submit(2, floats(1), y, 1) for y in (gs.out(1 << 29), resident)]
        with pytest.raises(TimeoutError):
            jobs[0].result(timeout=3)
        assert not jobs[1].done()
    assert jobs[0].result()["y"][0] == resident.get(0) == 2
