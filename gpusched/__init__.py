"""Run CUDA kernels on all of a machine's GPUs, with NumPy arguments that are checked.

The client's names load on first use, so the daemon's processes start without NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpusched_client import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        public = name == "__all__" or not name.startswith("_")
        if not public or not hasattr(client := import_module("gpusched_client"), name):
            raise AttributeError(f"module 'gpusched' has no attribute {name!r}")
        return globals().setdefault(name, getattr(client, name))

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
