"""A Ray cluster on this machine: a head with no devices, and nodes that can join and be killed.

Each has a network namespace of its own, with no way out: a Ray head probes for cloud providers.
"""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from time import sleep

_SETTINGS = "RAY_USAGE_STATS_ENABLED=0", "RAY_AUTH_MODE=token"
_LEAN = ("--block", "--disable-usage-stats", "--min-worker-port=0", "--max-worker-port=0")


class NoNamespaces(Exception):
    pass


def ip(words: str) -> bool:
    """Whether it worked."""
    return bool(shutil.which("ip")) and not subprocess.run(["ip", *words.split()]).returncode


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def descendants(pid: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, parent = status.read_text().rpartition(")")[2].split()[:2]
            children.setdefault(int(parent), []).extend([int(status.parent.name)] * (state != "Z"))
    found = [pid]
    for each in found:
        found += children.get(each, ())
    return found[1:]


class Cluster:
    def __init__(self, store_bytes: int = 300 << 20, **head: int) -> None:
        self._folder = tempfile.TemporaryDirectory(dir="/tmp", prefix="r")
        self._name, self._store_bytes = Path(self._folder.name).name, store_bytes
        Path(self._folder.name, "token").write_text(secrets.token_hex(32))
        self._nodes: list[subprocess.Popen[str]] = []
        if not ip(f"netns add {self._name}0"):
            raise NoNamespaces("It needs `ip`, and the right to make network namespaces.")
        for step in ("link add hub type bridge", f"address add {self.host(0)}/24 dev hub"):
            ip(f"-n {self._name}0 {step}")
        for link in ("hub", "lo"):
            ip(f"-n {self._name}0 link set {link} up")
        self.address = f"{self.host(0)}:6379"
        own = "--head", "--port=6379", "--include-dashboard=false"
        try:
            self._start(*own, f"--temp-dir={self._folder.name}", **head)
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        for node in reversed(range(len(self._nodes))):
            self.kill(node)
            ip(f"netns delete {self._name}{node}")
        self._folder.cleanup()

    def host(self, node: int) -> str:
        return f"10.78.0.{node + 1}"

    def prefix(self, node: int = 0) -> list[str]:
        """For a command that runs there."""
        token = f"RAY_AUTH_TOKEN_PATH={self._folder.name}/token"
        return ["ip", "netns", "exec", f"{self._name}{node}", "env", *_SETTINGS, token]

    def add(self, cpus: int = 0, gpus: int = 0) -> int:
        node = len(self._nodes)
        head, own = f"{self._name}0", f"{self._name}{node}"
        ip(f"netns add {own}")
        ip(f"-n {head} link add to{node} type veth peer name wire netns {own}")
        ip(f"-n {head} link set to{node} master hub up")
        ip(f"-n {own} address add {self.host(node)}/24 dev wire")
        for link in ("wire", "lo"):
            ip(f"-n {own} link set {link} up")
        self._start(f"--address={self.address}", cpus=cpus, gpus=gpus)
        return node

    def bytes_sent_to(self, node: int) -> int:
        counter = [*self.prefix(0), "cat", f"/sys/class/net/to{node}/statistics/tx_bytes"]
        return int(subprocess.check_output(counter))

    def unplug(self, node: int) -> None:
        ip(f"-n {self._name}0 link set to{node} down")

    def processes(self, node: int) -> list[int]:
        return [self._nodes[node].pid, *descendants(self._nodes[node].pid)]

    def kill(self, node: int) -> None:
        if (process := self._nodes[node]).returncode is None:
            for pid in self.processes(node):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.wait()

    def _start(self, *options: str, cpus: int = 0, gpus: int = 0) -> None:
        node = len(self._nodes)
        log = Path(self._folder.name, f"{node}.log")
        words = [
            *(sys.executable, "-u", "-m", "ray.scripts.scripts", "start", *options, *_LEAN),
            *(f"--num-cpus={cpus}", f"--num-gpus={gpus}", f"--node-ip-address={self.host(node)}"),
            f"--object-store-memory={self._store_bytes}",
        ]
        with log.open("w") as file:
            self._nodes.append(
                subprocess.Popen(
                    self.prefix(node) + words,
                    stdout=file,
                    stderr=file,
                    text=True,
                )
            )
        while "will now block" not in log.read_text():
            if self._nodes[-1].poll() is not None:
                raise RuntimeError(f"Ray did not start: {log.read_text()}")
            sleep(0.05)
