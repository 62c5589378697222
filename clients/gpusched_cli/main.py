"""The commands."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from gpusched.config import read_config
from gpusched_cli import checking, jobs, keys, watching
from gpusched_cli.terminal import errors_as_messages, say, say_json

app = Typer(
    help="Run CUDA kernels on all of a machine's GPUs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(jobs.commands)
app.add_typer(watching.commands)
app.add_typer(checking.commands)
app.add_typer(keys.commands, name="keys")
File = Annotated[Path, Argument(help="A .cu, .cuh, .ptx, .cubin or .fatbin file.")]
ConfigFile = Annotated[Path | None, Option(help="A config.toml.")]
Defines = Annotated[list[str] | None, Option("-D", help="A macro: NAME or NAME=VALUE.")]
Includes = Annotated[list[Path] | None, Option("-I", help="A folder of headers.")]
Flags = Annotated[
    list[str] | None, Option("--option", help="A compiler option: --option=--fmad=false.")
]


def _options(defines: list[str] | None, flags: list[str] | None) -> list[str]:
    return [*(f"-D{define}" for define in defines or ()), *(flags or ())]


def _serve(path: Path | None, ray: dict[str, Any] | None = None) -> None:
    from gpusched.daemon.starting import start_daemon

    with errors_as_messages():
        start_daemon(partial(read_config, path, ray), is_service=True).serve()


@app.command()
def serve(config: ConfigFile = None) -> None:
    """Run the daemon until it is interrupted."""
    _serve(config)


@app.command()
def ray(
    address: Annotated[
        str | None, Option(help="The head's host:port. By default the config's, or auto.")
    ] = None,
    max_devices: Annotated[
        int | None, Option(help="Ask the autoscaler for up to this many.")
    ] = None,
    config: ConfigFile = None,
) -> None:
    """Run the daemon with a Ray cluster's GPUs, on one of its nodes."""
    given = {"address": address, "max_devices": max_devices}
    _serve(config, {key: value for key, value in given.items() if value is not None})


@app.command()
def inspect(
    file: File,
    kernel: Annotated[str | None, Argument(help="Only this one: 'ns::fill<float>'.")] = None,
    arch: Annotated[
        str | None, Option(help="Such as sm_90. By default the card's, or sm_75.")
    ] = None,
    ptx: Annotated[bool, Option("--ptx", help="Print the PTX instead.")] = False,
    json: Annotated[bool, Option("--json", help="Print everything as JSON.")] = False,
    defines: Defines = None,
    includes: Includes = None,
    flags: Flags = None,
) -> None:
    """Show a file's kernels, their resources and what limits their occupancy. It needs no card."""
    import gpusched_client
    from gpusched_cli.inspection import describe

    with errors_as_messages():
        options = _options(defines, flags)
        found = gpusched_client.inspect(
            file, kernel, arch=arch, options=options, include_dirs=includes or ()
        )
        if json:
            say_json(found)
        else:
            say(found.ptx or f"{file} holds no readable PTX." if ptx else describe(found))


@app.command()
def run(
    file: File,
    kernel: Annotated[str, Argument(help="Its name, as in C++.")],
    arguments: Annotated[
        list[str] | None,
        Argument(help="name=2.5, name=[1,2], name=input.npy, or name=out:1080x1920 for an output."),
    ] = None,
    over: Annotated[str | None, Option(help="A shape to cover. By default the arrays'.")] = None,
    grid: Annotated[str | None, Option(help="Blocks, as x or x,y,z.")] = None,
    block: Annotated[str | None, Option(help="Threads a block, as x or x,y,z.")] = None,
    shared: Annotated[int, Option(help="Bytes of dynamic shared memory.")] = 0,
    save: Annotated[
        list[str] | None, Option(help="name=file.npy. By default an output goes to name.out.npy.")
    ] = None,
    constant: Annotated[list[str] | None, Option(help="name=value, for a __constant__.")] = None,
    signature: Annotated[str | None, Option(help="A binary's parameters.")] = None,
    device: Annotated[str | None, Option(help="cuda:N or cpu, in a private daemon.")] = None,
    defines: Defines = None,
    includes: Includes = None,
    flags: Flags = None,
) -> None:
    """Run one kernel on .npy files, and print its timings. It uses the daemon if one is running."""
    from gpusched_cli import running

    with errors_as_messages(), running.open_client(device) as client:
        options = _options(defines, flags)
        compiled = client.kernel(
            file, kernel, options=options, include_dirs=includes or (), signature=signature
        )
        values = running.read_arguments(compiled, arguments or [])
        paths = running.output_paths(compiled, save or [])
        launch = running.size(compiled, values, over, grid, block, shared)
        result = (
            launch.options(constants=running.read_values(constant or [])).submit(**values).result()
        )
        running.report(result, paths)
