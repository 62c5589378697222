"""Who may connect, and who is an admin."""

import contextlib
import grp
import os
import pwd
from typing import TYPE_CHECKING

from gpusched.errors import ConfigError, Denied
from gpusched.protocol.side import Credentials
from gpusched.sandbox import is_available as can_confine

if TYPE_CHECKING:
    from gpusched.daemon.server import Daemon


def name_of(uid: int) -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def group_ids(names: list[str] | None) -> set[int]:
    return {os.getgid()} if names is None else set(map(_group_id, names))


def _group_id(name: str) -> int:
    try:
        return grp.getgrnam(name).gr_gid
    except KeyError:
        raise ConfigError(
            f"groups names {name}, which is no group. Create it with groupadd."
        ) from None


class Admission:
    def __init__(self, daemon: "Daemon") -> None:
        self._daemon, self._owners = daemon, {name_of(0), name_of(os.getuid())}
        self.groups = group_ids(daemon.config.groups)

    def is_admin(self, user: str) -> bool:
        return user in self._owners or user in self._daemon.config.admins

    def local_user(self, peer: Credentials) -> str:
        user = self.vouched_for(name_of(peer.uid))
        if user not in self._owners and self.groups.isdisjoint(peer.groups):
            if (listed := self._daemon.config.groups) == []:
                raise Denied("This daemon serves no group, and so only its own user.")
            whom = f"the group {' or '.join(listed)}" if listed else "its own group"
            raise Denied(f"This daemon serves {whom}. Ask to join it, and log in again.")
        return user

    def vouched_for(self, user: str) -> str:
        if user not in self._owners and (reason := self._why_private()):
            raise Denied(f"This daemon serves only its own user, because {reason}.")
        return user

    def _why_private(self) -> str | None:
        daemon = self._daemon
        if daemon.address.startswith("ipc://@"):
            return "its address has no file permissions"
        has_cpu_device = any(worker.device == "cpu" for worker in daemon.fleet.workers)
        if (
            has_cpu_device or daemon.cluster.may_have_cpu_device
        ) and not daemon.config.share_cpu_device:
            return "its CPU device runs native code as that user"
        if not can_confine():
            return "this Linux has no Landlock to keep the compiler from reading that user's files"
        return None
