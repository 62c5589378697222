"""`gpusched doctor`: this machine, then its daemon, then each device."""

import sys
from collections.abc import Iterator

import gpusched_client as gs
from gpusched_cli.doctor import devices
from gpusched_cli.doctor.findings import Finding
from gpusched_cli.options import running_daemon


def examine(address: str | None) -> Iterator[Finding]:
    try:
        client = running_daemon(address)
    except gs.Error as error:
        client, daemon = None, Finding("FAIL", "daemon", str(error))
    else:
        absent = Finding("note", "daemon", "None is running, so a private one runs these checks.")
        daemon = Finding("ok", "daemon", f"It answers at {client.address}") if client else absent
    if sys.platform == "linux" and not (client and client.address.startswith("tcp://")):
        from gpusched_cli.doctor import machine

        yield from machine.examine(is_served=client is not None)
    yield daemon
    if client or daemon.grade != "FAIL":
        try:
            with client or gs.local() as used:
                yield from devices.examine(used)
        except gs.Error as error:
            yield Finding("FAIL", "devices", str(error))
