"""gpusched with one device on the Ray cluster at $RAY_ADDRESS."""

import os
import tempfile

import gpusched_client as gs
from benchmarks.systems import gpusched


class System(gpusched.System):
    def __init__(self, devices: list[str]) -> None:
        self._cache = tempfile.TemporaryDirectory()
        ray = {"address": os.environ["RAY_ADDRESS"], "kind": devices[0][:4], "max_devices": 1}
        self.client = gs.local(ray=ray, cache_dir=self._cache.name)
