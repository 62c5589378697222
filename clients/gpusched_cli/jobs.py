"""The commands that look at a running daemon, and act on its jobs and devices.

They exit with 0 for yes, 1 for an error, 2 for a wrong command line and 3 for no.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from gpusched.units import duration_text, size_text
from gpusched_cli.terminal import errors_as_messages, say, say_json, say_table

if TYPE_CHECKING:
    from gpusched_client import Client

commands = Typer()
Address = Annotated[str | None, Option(help="By default $GPUSCHED_ADDRESS, or this machine's.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Job = Annotated[str, Argument(help="Its id or its name.")]
Device = Annotated[int, Argument(help="Its number in `gpusched status`.", min=0)]
_NO = 3


@contextmanager
def _connected(address: str | None) -> Iterator["Client"]:
    from gpusched_client import connect

    with errors_as_messages(), connect(address) as client:
        yield client


@commands.command()
def status(address: Address = None, json: Json = False) -> None:
    """Show the devices and the users. Exits with 3 unless every device is ready."""
    with _connected(address) as client:
        found = client.status()
    if json:
        say_json(found)
    else:
        rows = []
        for index, load in enumerate(found.devices):
            device = load.status
            memory = f"{size_text(load.used)} of {size_text(device.memory)}"
            rows.append([index, device.name, device.state, memory, load.running, device.problem])
        say_table("DEVICE NAME STATE MEMORY RUNNING PROBLEM", rows)
        say("")
        say_table(
            "USER WEIGHT WAITING RUNNING MEMORY GPU-TIME",
            [
                [
                    *(user.name, f"{user.weight:g}", user.waiting, user.running),
                    *(size_text(user.device_memory), duration_text(user.gpu_seconds)),
                ]
                for user in found.users
            ],
        )
    if found.is_stopping or any(load.status.state != "ready" for load in found.devices):
        sys.exit(_NO)


@commands.command()
def jobs(
    most: Annotated[int, Option(help="Of each kind.", min=1, max=10_000)] = 100,
    address: Address = None,
    json: Json = False,
) -> None:
    """List your unfinished jobs and your detached ones. An admin sees everyone's."""
    with _connected(address) as client:
        found = client.jobs(most)
    if json:
        return say_json(found)
    return say_table(
        "ID USER NAME KERNEL STATE AGE DEVICES DETAIL",
        [
            [
                *(job.id, job.user, job.name, job.kernel, job.state, duration_text(job.age)),
                *(",".join(map(str, job.devices)), job.detail),
            ]
            for job in found
        ],
    )


@commands.command()
def why(job: Job, address: Address = None, json: Json = False) -> None:
    """Say what a job waits for, or why it failed, and what has happened to it."""
    with _connected(address) as client:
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
    with _connected(address) as client:
        count = client.cancel(job, user)
    say_json({"cancelled": count}) if json else say(f"Cancelled: {count:,}")
    sys.exit(0 if count else _NO)


@commands.command()
def drain(device: Device, address: Address = None) -> None:
    """Let a device's jobs end and give it no more. Its state is then "drained". For admins."""
    with _connected(address) as client:
        client.drain(device)


@commands.command()
def resume(device: Device, address: Address = None) -> None:
    """Give a drained device jobs again. For admins."""
    with _connected(address) as client:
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

    with _connected(address) as client:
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
    sys.exit(_NO if failures else 0)
