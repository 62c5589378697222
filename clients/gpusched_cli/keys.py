"""`gpusched keys`: a remote user makes a key, and the daemon's admin authorises it."""

import os
import socket
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from gpusched.config import Config, read_config
from gpusched.errors import ConfigError
from gpusched.protocol import keys
from gpusched_cli.options import Json
from gpusched_cli.terminal import errors_as_messages, say, say_json, say_table

commands = Typer(help="Keys for clients on other machines.", no_args_is_help=True)
_SYSTEM_CONFIG, _SYSTEM_STATE = Path("/etc/gpusched/config.toml"), Path("/var/lib/gpusched")
ConfigFile = Annotated[Path | None, Option(help=f"The daemon's. By default {_SYSTEM_CONFIG}.")]


def _daemon(path: Path | None) -> tuple[Config, keys.Keyring]:
    if (path := path or _SYSTEM_CONFIG) == _SYSTEM_CONFIG and not path.exists():
        raise ConfigError(f"There is no {path}. Give the daemon's config with --config.")
    config = read_config(path)
    is_systems = path.resolve() == _SYSTEM_CONFIG and not config.state_dir
    if not (is_systems or config.state_dir) and _is_root_for_another(path, config):
        raise ConfigError(
            f"{path} names no state_dir, so the keys belong in the home of the daemon's user. "
            "Run this as that user, or set state_dir."
        )
    return config, keys.Keyring(_SYSTEM_STATE if is_systems else config.state_folder)


def _is_root_for_another(path: Path, config: Config) -> bool:
    files = path, Path((config.address or "").removeprefix("ipc://") or path)
    return os.geteuid() == 0 and any(file.exists() and file.stat().st_uid for file in files)


@commands.command()
def create(
    file: Annotated[Path | None, Option(help="By default ~/.config/gpusched/secret.key.")] = None,
) -> None:
    """On your own machine: make a secret key unless you have one, and print its public half."""
    with errors_as_messages():
        say(keys.public_of(keys.ensure_secret(file or keys.own_key_path())))


@commands.command()
def authorise(
    user: Annotated[str, Argument(help="Whose share, quotas and jobs the key gets.")],
    key: Annotated[str, Argument(help="What `gpusched keys create` printed.")],
    config: ConfigFile = None,
) -> None:
    """On the daemon's machine: let a key in, and print the address to connect to."""
    with errors_as_messages():
        settings, keyring = _daemon(config)
        if not settings.tcp_address:
            raise ConfigError('Set tcp_address = "0.0.0.0:7411" in the config first, and restart.')
        keyring.authorise(user, key)
        host, _, port = settings.tcp_address.rpartition(":")
        host = socket.gethostname() if host in ("0.0.0.0", "*", "[::]") else host
        say(f"tcp://{keys.public_of(keys.read_secret(keyring.secret_path))}@{host}:{port}")


@commands.command()
def revoke(
    whose: Annotated[str, Argument(help="A key, or a user for all of theirs.")],
    config: ConfigFile = None,
) -> None:
    """Shut a key out. Its clients are dropped within a few seconds."""
    with errors_as_messages():
        say(f"Revoked: {_daemon(config)[1].revoke(whose)}")


@commands.command("list")
def list_keys(config: ConfigFile = None, json: Json = False) -> None:
    """Show the authorised keys."""
    with errors_as_messages():
        users = _daemon(config)[1].users()
    say_json(users) if json else say_table("KEY USER", [list(pair) for pair in users.items()])
