"""Devices on a Ray cluster.

    daemon ──ipc──► bridge ──CURVE──► outpost ──ipc──► worker and contexts
                       └─ large arrays, through Ray's object store ─┘

The bridge stands in for a far worker and its contexts, and the outpost stands in for the daemon, so
neither of those knows of Ray. A worker on the daemon's own node connects to it directly.
"""

import os

# Ray reads these as it is imported. Under `uv run` it would upload the current folder.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
