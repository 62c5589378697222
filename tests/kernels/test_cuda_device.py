import subprocess
import sys
from types import SimpleNamespace

import pytest

OPEN = """
import time
from cuda.bindings import driver
from gpusched_worker.cuda.device import CudaDevice
device = CudaDevice("0", False)
"""


def printed_by(code):
    """In a process of its own, since a context would hold the card's memory until the end."""
    return int(subprocess.check_output([sys.executable, "-c", OPEN + code]))


@pytest.mark.gpu
def test_a_trim_gives_back_what_was_freed_after_the_last_event():
    code = """
stream = device.new_stream()
device.free(device.allocate(64 << 20, stream), stream)
time.sleep(0.5)
device.trim()
reserved = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
print(int(driver.cuMemPoolGetAttribute(driver.cuDeviceGetDefaultMemPool(0)[1], reserved)[1]))"""
    assert printed_by(code) == 0


@pytest.mark.gpu
def test_a_small_stack_leaves_other_kernels_the_default():
    code = """
device.reserve(0, 64)
print(driver.cuCtxGetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE)[1])"""
    assert printed_by(code) >= 1024


def test_a_program_whose_name_is_not_utf8_is_still_listed(monkeypatch):
    from gpusched_worker.cuda import sensors

    running = [SimpleNamespace(pid=7, used_gpu_memory=1)]
    nvml = sensors.nvml
    monkeypatch.setattr(nvml, "device_get_compute_running_processes_v3", lambda card: running)
    monkeypatch.setattr(nvml, "device_get_graphics_running_processes_v3", lambda card: [])
    monkeypatch.setattr(nvml, "system_get_process_name", lambda pid: b"caf\xe9".decode())
    assert [program.pid for program in sensors._programs(0)] == [7]
