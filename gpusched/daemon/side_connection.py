"""The serving end of one side socket."""

import contextlib
import os
import socket

from gpusched.daemon.loop import Loop
from gpusched.errors import Error, Unavailable
from gpusched.protocol import messages, side
from gpusched.protocol.codec import Decoder

_requests = Decoder[messages.SideRequest](messages.SideRequest)


class SideConnection:
    def __init__(self, loop: Loop, connection: socket.socket) -> None:
        self._loop, self._socket = loop, connection
        connection.setblocking(False)
        loop.watch(connection.fileno(), self._read)

    def disconnect(self) -> None:
        """The loop then sees the socket end, as it does when the peer leaves."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        try:
            data, descriptors = side.receive(self._socket)
        except OSError:
            data, descriptors = b"", []
        try:
            if data:
                self._serve(_requests.decode(data), descriptors)
            else:
                self._close()
        except Error as error:
            self._send(messages.Refused.of(error))
        except OSError as error:
            refusal = Unavailable(f"The daemon has run out of a resource: {error.strerror}.")
            self._send(messages.Refused.of(refusal))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _send(self, answer: messages.SideAnswer, *descriptors: int) -> None:
        try:
            side.send(self._socket, answer, *descriptors)
        except OSError:
            self.disconnect()

    def _close(self) -> None:
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()
        self._on_closed()

    def _serve(self, request: messages.SideRequest, descriptors: list[int]) -> None:
        raise NotImplementedError

    def _on_closed(self) -> None:
        pass
