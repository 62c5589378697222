import os
import subprocess
import sys
from pathlib import Path

import gpusched as gs
from benchmarks.nodes import Cluster
from support import Service, children, command, floats, on_ray, program, saxpy_over

PRIVATE = """
with gs.local(ray=sys.argv[1]) as client:
    y = saxpy_over(client, 1)(2, floats(1), floats(1), 1)["y"]
    print(y, [device.kind for device in client.devices()])
print("ray" in sys.modules)"""


def test_without_ray_nothing_imports_it_and_asking_gives_the_command(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['ray'] = None")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    code = """
with gs.local(["cpu"]) as client:
    print(saxpy_over(client, 1)(2, floats(1), floats(1), 1)["y"])
try:
    gs.local(ray="auto")
except gs.ConfigError as error:
    print(error)"""
    printed = program(code, env={"PYTHONPATH": path}).communicate()[0]
    assert printed.startswith("[3.]\nRay is not installed.")
    assert (
        "pip install 'gpusched[ray]'"
        in command("ray", env=os.environ | {"PYTHONPATH": path}).stderr
    )


def test_a_cluster_with_nothing_to_grant_is_an_error(cluster):
    service = Service(ray={"kind": "cuda", "wait_time": 2})
    words = [sys.executable, "-m", "gpusched_cli", "ray", "--config", service.config]
    for address, cause in (
        (cluster.address, "Ray has granted no GPU in 2 s"),
        (f"{cluster.host(0)}:1", "No Ray cluster can be joined at"),
    ):
        done = subprocess.run(
            [*cluster.prefix(), *words, "--address", address], capture_output=True
        )
        assert done.returncode == 1
        assert cause in done.stderr.decode()
    service.close()


def test_a_private_daemon_runs_on_the_cluster_and_gives_it_back(cluster, device):
    cluster.add(cpus=1, gpus=int(device != "cpu"))
    for _ in range(2):
        printed = program(PRIVATE, cluster.address, prefix=cluster.prefix()).communicate()[0]
        assert printed == f"[3.] ['{device[:4]}']\nFalse\n"


def test_a_device_on_the_daemons_node_shares_its_memory(cluster, device):
    with (
        Cluster(cpus=1, gpus=int(device != "cpu")) as single,
        on_ray(single, kind=device[:4]) as service,
        gs.connect(service.address) as client,
    ):
        x = client.empty(1_000_000, "f4")
        x[:] = 2
        assert saxpy_over(client, 1)(2, x, floats(1), 1)["y"] == 5
        maps = Path("/proc/self/maps").read_text().splitlines()
        ours = {line.split()[4] for line in maps if "memfd:gpusched" in line}
        contexts = "".join(
            Path(f"/proc/{pid}/maps").read_text() for pid in children(client.devices()[0].pid)
        )
        assert any(f" {inode} " in contexts for inode in ours)
