import os
import signal

import pytest

import gpusched as gs
from benchmarks.nodes import Cluster
from gpusched.config import has_cards
from support import on_ray


def pytest_addoption(parser):
    parser.addoption("--devices", help="those of the shared daemon, such as cuda:0,cuda:0")
    parser.addoption("--ray", type=int, help="give the shared daemon this many far Ray nodes")
    parser.addoption("--rounds", type=int, default=1, help="how many times as long to fuzz")


def pytest_configure():
    # A shell's background job ignores it, and so would the programs that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not has_cards():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA card"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    for kind in ("STATE", "CONFIG"):
        os.environ[f"XDG_{kind}_HOME"] = str(tmp_path_factory.mktemp(kind.lower()))
    for name in ("GPUSCHED_ADDRESS", "GPUSCHED_KEY", "NOTIFY_SOCKET"):
        os.environ.pop(name, None)


@pytest.fixture(scope="session")
def rounds(request):
    return request.config.getoption("rounds")


@pytest.fixture(scope="session")
def device():
    return "cuda:0" if has_cards() else "cpu"


@pytest.fixture(scope="session")
def client(request, device):
    if nodes := request.config.getoption("ray"):
        with Cluster() as cluster:
            for _ in range(nodes):
                cluster.add(cpus=1, gpus=int(device != "cpu"))
            with (
                on_ray(cluster, kind=device[:4], min_devices=nodes) as service,
                gs.connect(service.address) as client,
            ):
                yield client
        return
    chosen = request.config.getoption("devices")
    with gs.local(chosen.split(",") if chosen else [device]) as client:
        yield client


@pytest.fixture(scope="session")
def cpu_client():
    with gs.local(["cpu"]) as client:
        yield client
