"""gpusched through `gpusched serve`, as the users of a shared machine have it."""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path
from time import sleep

import gpusched_client as gs
from benchmarks.systems import gpusched


class System(gpusched.System):
    def __init__(self, devices: list[str], settings: str = "") -> None:
        """Unless the settings name a cache_dir, the cache starts empty."""
        self._cache = tempfile.TemporaryDirectory()
        address, config = f"ipc://{self._cache.name}/socket", Path(self._cache.name, "config.toml")
        settings += f"\ncache_dir={self._cache.name!r}" * ("cache_dir" not in settings)
        config.write_text(f"{address=}\n{devices=}\n{settings}")
        serve = [sys.executable, "-m", "gpusched_cli", "serve", "--config", str(config)]
        self._daemon = subprocess.Popen(serve)
        while self._daemon.poll() is None:
            with contextlib.suppress(gs.Unavailable):
                self.client = gs.connect(address)
                return
            sleep(0.005)
        raise gs.Unavailable("The daemon did not start.")

    def close(self) -> None:
        self.client.close()
        self._daemon.terminate()
        self._daemon.wait()
        super().close()
