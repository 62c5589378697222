"""Devices on a Ray cluster.

    daemon ──ipc──► bridge ──CURVE──► outpost ──ipc──► worker and contexts
                       └─ large arrays, through Ray's object store ─┘

The bridge stands in for a far worker and its contexts, and the outpost stands in for the daemon, so
neither of those knows of Ray. A worker on the daemon's own node connects to it directly.
"""
