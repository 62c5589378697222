"""The Python API. Programs reach it as `import gpusched`."""

from gpusched.errors import (
    ArgumentError,
    CompileError,
    ConfigError,
    DataLost,
    Denied,
    Error,
    JobTimeout,
    KernelFault,
    LaunchError,
    NoSuchJob,
    OutOfMemory,
    ProtocolError,
    SplitError,
    Unavailable,
)
from gpusched_client.client import Client
from gpusched_client.connecting import connect, inspect, local
from gpusched_client.declarations import reduce, rows
from gpusched_client.detached import DetachedJob, Sweep
from gpusched_client.jobs import Job
from gpusched_client.kernel import Kernel
from gpusched_client.launch import Launch
from gpusched_client.markers import const, out, texture
from gpusched_client.plans import Plan
from gpusched_client.resident import DeviceArray
from gpusched_client.results import Result, Shard, Timings

__all__ = [
    "ArgumentError",
    "Client",
    "CompileError",
    "ConfigError",
    "DataLost",
    "Denied",
    "DetachedJob",
    "DeviceArray",
    "Error",
    "Job",
    "JobTimeout",
    "Kernel",
    "KernelFault",
    "Launch",
    "LaunchError",
    "NoSuchJob",
    "OutOfMemory",
    "Plan",
    "ProtocolError",
    "Result",
    "Shard",
    "SplitError",
    "Sweep",
    "Timings",
    "Unavailable",
    "connect",
    "const",
    "inspect",
    "local",
    "out",
    "reduce",
    "rows",
    "texture",
]
