"""CURVE keys. People see them in hexadecimal, since Z85 has characters that shells act on."""

import os
import re
from pathlib import Path

import zmq
from zmq.utils import z85

from gpusched.errors import ConfigError

_KEY = re.compile(r"[0-9a-f]{64}")
_USER = re.compile(r"\w[\w.@-]{0,63}", re.ASCII)
_ADDRESS = re.compile(r"tcp://([0-9a-fA-F]{64})@(\S+:\d+)/?")


def own_key_path() -> Path:
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "gpusched")
    return Path(os.environ.get("GPUSCHED_KEY") or folder / "secret.key").expanduser()


def checked_key(text: str, what: str) -> str:
    if not _KEY.fullmatch(key := text.strip().lower()):
        raise ConfigError(f"{what} is no key, which has 64 hexadecimal digits.")
    return key


def new_secret() -> str:
    return bytes(z85.decode(zmq.curve_keypair()[1])).hex()


def public_of(secret: str) -> str:
    return bytes(z85.decode(zmq.curve_public(z85.encode(bytes.fromhex(secret))))).hex()


def read_secret(path: Path) -> str:
    try:
        return checked_key(path.read_text("utf-8-sig", "replace"), str(path))
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be read: {error.strerror}. See `gpusched keys`."
        ) from None


def ensure_secret(path: Path) -> str:
    """An existing one is never replaced."""
    if not os.path.exists(path):
        _write(path, new_secret() + "\n")
    return read_secret(path)


def split_address(address: str) -> tuple[str, str]:
    """The daemon's public key, and where it listens."""
    if not (found := _ADDRESS.fullmatch(address.strip())):
        raise ConfigError(
            f"{address!r} is not of the form tcp://KEY@host:port, which `gpusched keys authorise` "
            "prints."
        )
    return found[1].lower(), f"tcp://{found[2]}"


def _write(path: Path, text: str) -> None:
    """Root's files go to the owner of their folder, which is the daemon."""
    try:
        made = [folder for folder in reversed(path.parents) if not os.path.exists(folder)]
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(text)
        if os.name == "posix" and os.geteuid() == 0:
            owner = [*made, path][0].parent.stat()
            for each in (*made, partial):
                os.chown(each, owner.st_uid, owner.st_gid, follow_symlinks=False)
        partial.replace(path)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None


class Keyring:
    """The daemon's own key, and a line for each authorised one: the key, and its user."""

    def __init__(self, state_folder: Path) -> None:
        self.secret_path = state_folder / "keys" / "daemon.key"
        self._path = state_folder / "keys" / "authorised"

    def users(self) -> dict[str, str]:
        """By their keys."""
        try:
            lines = self._path.read_text("utf-8-sig", "replace").splitlines()
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise ConfigError(f"{self._path} cannot be read: {error.strerror}.") from None
        pairs = (line.split() for line in lines)
        return {pair[0].lower(): pair[1] for pair in pairs if len(pair) == 2}

    def authorise(self, user: str, key: str) -> None:
        if not _USER.fullmatch(user):
            raise ConfigError(f"{user!r} is no user's name. Use letters, digits and . _ @ -")
        users, key = self.users(), checked_key(key, repr(key))
        if users.setdefault(key, user) != user:
            raise ConfigError(f"That key is {users[key]}'s. Revoke it first.")
        ensure_secret(self.secret_path)
        self._save(users)

    def revoke(self, user_or_key: str) -> int:
        users, as_key = self.users(), user_or_key.strip().lower()
        kept = {key: user for key, user in users.items() if key != as_key and user != user_or_key}
        if len(kept) == len(users):
            raise ConfigError(f"No authorised user or key is {user_or_key!r}.")
        self._save(kept)
        return len(users) - len(kept)

    def _save(self, users: dict[str, str]) -> None:
        _write(self._path, "".join(f"{key} {user}\n" for key, user in users.items()))
