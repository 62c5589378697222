"""The commands that show what a daemon is doing."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from gpusched_cli.options import Address, Json, connected
from gpusched_cli.terminal import say, say_json

commands = Typer()


@commands.command()
def top(
    once: Annotated[bool, Option("--once", help="Print it once, as into a pipe.")] = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Show the cards, the users, the queue and recent faults, until Ctrl-C."""
    from gpusched_cli import screen

    with contextlib.suppress(KeyboardInterrupt), connected(address) as client:
        if json:
            say_json(client.activity())
        elif once or not sys.stdout.isatty():
            print(screen.page(client.activity(), None).plain)
        else:
            screen.keep_showing(client)


@commands.command()
def dashboard(
    port: Annotated[int, Option(help="By default a free one.", min=0, max=65535)] = 0,
    address: Address = None,
) -> None:
    """Serve a live page with a timeline, on this machine only, until Ctrl-C."""
    from gpusched_cli.dashboard.server import Dashboard

    with (
        contextlib.suppress(KeyboardInterrupt),
        connected(address) as client,
        Dashboard(client, port) as server,
    ):
        print(server.url, flush=True)
        server.serve()


@commands.command()
def trace(
    file: Annotated[Path, Argument(help="Where to write it.")] = Path("gpusched-trace.json"),
    seconds: Annotated[
        float | None, Option(help="Record the jobs of this long, not the latest ones.", min=0)
    ] = None,
    address: Address = None,
) -> None:
    """Write a timeline of your uploads, kernels and downloads. An admin gets everyone's."""
    with connected(address) as client, contextlib.suppress(KeyboardInterrupt):
        client.trace(file, seconds)
    say(f"Saved to {file}. Open it at https://ui.perfetto.dev")
