"""The commands that look at a running daemon once, and act on its jobs and devices."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from gpusched.units import duration_text
from gpusched_cli import tables
from gpusched_cli.options import NO, Address, Json, connected, connected_or_private
from gpusched_cli.terminal import say, say_json, say_table

commands = Typer()
Job = Annotated[str, Argument(help="Its id or its name.")]
Device = Annotated[int, Argument(help="Its number in `gpusched status`.", min=0)]


@commands.command()
def status(address: Address = None, json: Json = False) -> None:
    """Show the devices and the users. Exits with 3 unless every device is ready."""
    with connected(address) as client:
        found = client.status()
    if json:
        say_json(found)
    else:
        say_table(*tables.devices(found))
        say("")
        say_table(*tables.users(found))
    if found.is_stopping or {load.status.state for load in found.devices} - {"gone"} != {"ready"}:
        sys.exit(NO)


@commands.command()
def jobs(
    most: Annotated[int, Option(help="Of each kind.", min=1, max=10_000)] = 100,
    address: Address = None,
    json: Json = False,
) -> None:
    """List your unfinished jobs and your detached ones. An admin sees everyone's."""
    with connected(address) as client:
        found = client.jobs(most)
    say_json(found) if json else say_table(*tables.jobs(found))


@commands.command()
def why(job: Job, address: Address = None, json: Json = False) -> None:
    """Say what a job waits for, or why it failed, and what has happened to it."""
    with connected(address) as client:
        found = client.why(job)
    if json:
        return say_json(found)
    say(f"{found.job.id} ({found.job.kernel}) is {found.job.state}. {found.reason}")
    return say_table("AGO WHAT", [[duration_text(ago), what] for ago, what in found.story])


@commands.command()
def cancel(
    job: Job,
    user: Annotated[str, Option(help="For an admin: whose jobs of that name.")] = "",
    address: Address = None,
    json: Json = False,
) -> None:
    """Stop a job, or all of a name. Exits with 3 if there was none to stop."""
    with connected(address) as client:
        count = client.cancel(job, user)
    say_json({"cancelled": count}) if json else say(f"Cancelled: {count:,}")
    sys.exit(0 if count else NO)


@commands.command()
def delete(job: Job, address: Address = None) -> None:
    """Stop a detached job, and remove its inputs and results, fetched or not."""
    with connected(address) as client:
        client.job(job).delete()


@commands.command()
def drain(device: Device, address: Address = None) -> None:
    """Let a device's jobs end and give it no more. Its state is then "drained". For admins."""
    with connected(address) as client:
        client.drain(device)


@commands.command()
def resume(device: Device, address: Address = None) -> None:
    """Give a drained or quarantined device jobs again. For admins."""
    with connected_or_private(address) as client:
        client.resume(device)


@commands.command()
def fetch(
    job: Job,
    to: Annotated[Path | None, Option(help="A folder. By default one named for its id.")] = None,
    rerun: Annotated[bool, Option("--rerun", help="First run its failures again.")] = False,
    delete: Annotated[bool, Option("--delete", help="Delete it once all is saved.")] = False,
    address: Address = None,
    json: Json = False,
) -> None:
    """Wait for a detached job, and save each item as <index>.npz. Exits with 3 if any failed."""
    from gpusched_cli.saving import save
    from gpusched_client import Sweep

    with connected(address) as client:
        kept, failures, saved = client.job(job), dict[int, str](), 0
        kept, folder = kept.rerun_failed() if rerun else kept, to or Path(kept.id)
        for index, outcome in enumerate(Sweep(client, kept.progress()).results(True)):
            if isinstance(outcome, Exception):
                failures[index] = f"{type(outcome).__name__}: {outcome}"
            else:
                save(outcome, folder / f"{index}.npz")
                saved += 1
        if delete and not failures:
            kept.delete()
    if json:
        say_json({"folder": str(folder), "saved": saved, "failed": failures})
    else:
        say(f"Saved in {folder}: {saved:,}")
        for index, failure in failures.items():
            say(f"Item {index}: {failure}")
        if delete and failures:
            say(f"It is kept for --rerun. To give it up: gpusched delete {kept.id}")
    sys.exit(NO if failures else 0)
