"""The listening end of the side socket: who comes in, and the memory that they bring."""

import contextlib
import errno
import fcntl
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING

from gpusched.daemon.agents import KEEPER, Agent
from gpusched.daemon.clients import Client
from gpusched.daemon.loop import log
from gpusched.daemon.side_connection import SideConnection
from gpusched.daemon.workers import Context
from gpusched.errors import Denied, ProtocolError, Unavailable
from gpusched.protocol import messages, side

if TYPE_CHECKING:
    from gpusched.daemon.server import Daemon

_OWNER_AND_GROUP = 0o117  # as a umask
_MAX_CLIENTS = 1000


class Door:
    def __init__(self, daemon: "Daemon") -> None:
        self._daemon = daemon
        self._listener = side.new_socket()
        self._files = contextlib.ExitStack()
        address, umask = daemon.address, os.umask(_OWNER_AND_GROUP)
        try:
            self._bind(address)
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EWOULDBLOCK):
                raise Unavailable(f"Another daemon is already serving at {address}.") from None
            raise Unavailable(f"The daemon cannot listen at {address}: {error.strerror}.") from None
        finally:
            os.umask(umask)
        self.set_permissions()
        daemon.loop.watch(self._listener.fileno(), self._accept)

    def set_permissions(self) -> None:
        """A file has one group, so with a list of them only credentials decide."""
        address = self._daemon.address
        if not address.startswith("ipc://@"):
            for path in (address.removeprefix("ipc://"), side.side_path(address)):
                try:
                    os.chmod(path, 0o660 if self._daemon.config.groups is None else 0o666)
                except FileNotFoundError:
                    log.error("%s has been removed, so nobody can connect until a restart.", path)

    def close(self) -> None:
        self._files.close()

    def _bind(self, address: str) -> None:
        path = side.side_path(address)
        if not path.startswith("\0"):
            # ZeroMQ would take the address from a running daemon without a word.
            main = Path(address.removeprefix("ipc://"))
            lock = self._files.enter_context(open(f"{main}.lock", "a"))  # noqa: SIM115
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for file in (main, Path(path)):
                if file.exists() and not file.is_socket():
                    raise Unavailable(f"The address names {file}, which exists and is no socket.")
                file.unlink(missing_ok=True)
                self._files.callback(file.unlink, missing_ok=True)
        self._listener.bind(path)
        self._daemon.loop.router.bind(address)
        self._listener.listen(socket.SOMAXCONN)

    def _accept(self) -> None:
        try:
            Connection(self._daemon, self._listener.accept()[0])
        except OSError as error:
            log.warning("A connection could not be accepted: %s", error)


class Connection(SideConnection):
    def __init__(self, daemon: "Daemon", connection: socket.socket) -> None:
        super().__init__(daemon.loop, connection)
        self._daemon = daemon
        self._peer: Client | Context | None = None

    def _on_closed(self) -> None:
        if isinstance(self._peer, Client):
            self._peer.leave()
        elif self._peer:
            self._peer.has_hung_up = True

    def _serve(self, request: messages.SideRequest, descriptors: list[int]) -> None:
        segments = self._daemon.segments
        match request, self._peer:
            case messages.Hello() as hello, None:
                self._peer = peer = self._admit(hello)
                plain = messages.Welcome(peer.token, 0, 0, 0)
                self._send(peer.welcome() if isinstance(peer, Client) else plain)
            case messages.Share(number, size), Client() as client if descriptors:
                shared = segments.add(
                    number, descriptors[0], size, client.user, len(client.segments)
                )
                client.segments.add(shared.segment)
                self._send(shared)
            case messages.Unshare(segment), Client() as client:
                if segment in client.segments:
                    client.segments.remove(segment)
                    segments.remove(segment)
            case messages.Fetch() | messages.Keep() as asked, Context() as context:
                self._send(*segments.serve(asked, descriptors, context.user, context))
            case _:
                raise ProtocolError(f"{type(request).__name__} is not expected here.")

    def _admit(self, hello: messages.Hello) -> Client | Context:
        if hello.version != messages.VERSION:
            raise ProtocolError(
                f"The client speaks version {hello.version} of the protocol and the daemon version "
                f"{messages.VERSION}. Install the same gpusched for both."
            )
        daemon, holder = self._daemon, self._daemon.loop.peers.get(hello.token)
        if isinstance(holder, Context) and not holder.pid:
            holder.pid = side.peer(self._socket).pid
            return holder
        if hello.token and not (isinstance(holder, Agent) and hello.user):
            raise Denied("The credential is unknown, or has been used.")
        if daemon.is_stopping and hello.is_resuming:  # it should wait for the next daemon
            raise Unavailable("The daemon is stopping.")
        peer = None if hello.token else side.peer(self._socket)
        user = (
            daemon.admission.local_user(peer) if peer else daemon.admission.vouched_for(hello.user)
        )
        if (known := daemon.state.users.get(user)) and known.clients >= _MAX_CLIENTS:
            raise Denied(f"A user may have {_MAX_CLIENTS:,} clients at a time.")
        is_keepers = isinstance(holder, Agent) and holder.role == KEEPER
        return Client(daemon, user, peer, self.disconnect, hello.is_resuming, is_keepers)
