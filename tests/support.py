"""Kernels and helpers that several test files use."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np

import gpusched as gs
from benchmarks.nodes import descendants as descendants
from benchmarks.nodes import free_port as free_port

ROOT = Path(__file__).parent.parent
INDEX = "size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;"
SAXPY = f"""
__global__ void saxpy(float a, const float* x, float* y, size_t n) {{
    {INDEX}
    if (i < n) y[i] += a * x[i];
}}"""
HUNGRY = """
__global__ void hungry(float* data, int rounds) {
    float held[100];
    #pragma unroll
    for (int i = 0; i < 100; i++) held[i] = data[i * 1024 + threadIdx.x];
    while (rounds--) {
        #pragma unroll
        for (int i = 0; i < 100; i++) held[i] += held[(i + 1) % 100] * held[(i + 7) % 100];
    }
    #pragma unroll
    for (int i = 0; i < 100; i++) data[i * 1024 + threadIdx.x + blockIdx.x * blockDim.x] = held[i];
}"""
# A tick is a nanosecond on the CPU device and a little less on a card. There a thread can resume on
# a multiprocessor whose clock is far behind, so only steps forward count.
SPIN = """
__global__ void spin(long long ticks, int* count) {
    for (long long last = clock64(), now; ticks > 0; last = now)
        if ((now = clock64()) > last) ticks -= min(now - last, 20000000LL);
    *count += 1;
}"""
SQUARE = """
__global__ void square(long long k, long long refused, long long* y) {
    if (k == refused) __trap();
    *y = k * k;
}"""
A_WHILE = 500_000_000
TOO_LONG = 40_000_000_000


def floats(*values):
    return np.array(values, np.float32)


def saxpy_over(client, n):
    return client.kernel(SAXPY).over(n)


def spinner(client):
    return client.kernel(SPIN)[1, 1]


def squares(client, name, count, refused=-1):
    launch = client.kernel(SQUARE)[1, 1].options(detach=True, name=name)
    return launch.map(({"k": k} for k in range(count)), refused=refused, y=gs.out(1))


def values(sweep):
    return [result["y"][0] for result in sweep]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)


def children(pid):
    found = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = status.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        if int(fields[1]) == pid and fields[0] != "Z":
            found.append(int(status.parent.name))
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def process_named(word, pids):
    """By its program or its module."""
    lines = {pid: Path(f"/proc/{pid}/cmdline").read_text().split("\0") for pid in pids}
    return next(pid for pid, line in lines.items() if any(each.endswith(word) for each in line))


def program(code, *arguments, **keywords):
    """A user's script, with gs, np and these helpers imported."""
    preamble = "import os, sys, numpy as np, gpusched as gs\nfrom support import *\n"
    path = os.pathsep.join(
        [str(ROOT / "tests"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    )
    return subprocess.Popen(
        [*keywords.pop("prefix", ()), sys.executable, "-u", "-c", preamble + code, *arguments],
        env=os.environ | {"PYTHONPATH": path} | keywords.pop("env", {}),
        stdout=subprocess.PIPE,
        text=True,
        **keywords,
    )


def command(*arguments, **keywords):
    words = [sys.executable, "-m", "gpusched_cli", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, **keywords)


def split_kernel(client, name):
    return client.kernel(ROOT / "tests/splitting/kernels.cu", name)


class Service:
    """`gpusched serve` with these settings, started as systemd would start it."""

    def __init__(self, **settings):
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")  # a socket's path must be short
        self.folder = Path(self._folder.name)
        self.folder.chmod(0o755)
        self.environment, self.prefix, self.command_words = {}, [], ["serve"]
        self.address, self.config = f"ipc://{self.folder}/socket", self.folder / "config.toml"
        self.configure(**settings)
        self.notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.notices.bind(f"{self.folder}/notify")
        self.notices.settimeout(60)

    def configure(self, **settings):
        settings = {"state_dir": f"{self.folder}/state"} | settings
        settings |= {f"ray.{key}": value for key, value in settings.pop("ray", {}).items()}
        lines = (f"{key} = {json.dumps(value)}" for key, value in settings.items())
        self.config.write_text("\n".join([f'address = "{self.address}"', *lines]))

    def __enter__(self):
        words = [sys.executable, "-m", "gpusched_cli", *self.command_words, "--config", self.config]
        self.process = subprocess.Popen(
            [*self.prefix, *words],
            env=os.environ | {"NOTIFY_SOCKET": f"{self.folder}/notify"} | self.environment,
        )
        try:
            while b"READY=1" not in self.notices.recv(1000):
                pass
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()
        self.close()

    def close(self):
        self.notices.close()
        self._folder.cleanup()

    def reload(self, **settings):
        self.configure(**settings)
        self.process.send_signal(signal.SIGHUP)
        while b"READY=1" not in self.notices.recv(1000):
            pass

    def command(self, *arguments, **keywords):
        return command(*arguments, "--address", self.address, **keywords)

    def authorise(self, user):
        """The address and the key's file for `gs.connect`."""
        public = command("keys", "create", "--file", key := self.folder / f"{user}.key").stdout
        address = command("keys", "authorise", user, public, "--config", self.config).stdout
        return {"address": address.strip(), "key": key}

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.__enter__()


def http_get(url):
    """The status and the text, never through a proxy."""
    try:
        with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()


def on_ray(cluster, settings=None, kind="cpu", **ray):
    """A service on the cluster's head."""
    service = Service(ray={"kind": kind} | ray, frozen_time=4, **settings or {})
    service.prefix, service.command_words = cluster.prefix(), ["ray", "--address", cluster.address]
    return service
