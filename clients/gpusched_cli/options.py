"""What the commands that talk to a daemon have in common.

They exit with 0 for yes, 1 for an error, 2 for a wrong command line and 3 for no.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Option

from gpusched.errors import Unavailable
from gpusched_cli.terminal import errors_as_messages

if TYPE_CHECKING:
    from gpusched_client import Client

Address = Annotated[str | None, Option(help="By default $GPUSCHED_ADDRESS, or this machine's.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
NO = 3


@contextmanager
def connected(address: str | None) -> Iterator["Client"]:
    from gpusched_client import connect

    with errors_as_messages(), connect(address) as client:
        yield client


@contextmanager
def connected_or_private(address: str | None) -> Iterator["Client"]:
    from gpusched_client import local

    with errors_as_messages(), running_daemon(address) or local() as client:
        yield client


def running_daemon(address: str | None) -> "Client | None":
    """It is an error only where one was named and does not answer."""
    from gpusched_client import connect

    try:
        return connect(address)
    except Unavailable:
        if address or os.environ.get("GPUSCHED_ADDRESS"):
            raise
    return None
