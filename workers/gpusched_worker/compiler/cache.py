"""Compiled kernels on disk. A damaged or unwritable cache only costs a compile."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import msgspec

from gpusched.protocol.kernels import Binary

_DIGEST_BYTES = 32


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()


class Cache:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._room = 0  # what this process may add before it measures the folder again

    def get(self, key: str) -> Binary | None:
        path = self._folder / f"{key}.kernel"
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            checksum, body = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
            if checksum == _checksum(key, body):
                path.touch()
                return msgspec.msgpack.decode(body, type=Binary)
        return None

    def put(self, key: str, binary: Binary) -> None:
        body = msgspec.msgpack.encode(binary)
        with contextlib.suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(".kernel", dir=self._folder)
            with open(descriptor, "wb") as file:
                self._room -= file.write(_checksum(key, body) + body)
            os.replace(partial, self._folder / f"{key}.kernel")
            if self._room < 0:
                self._trim()

    def _trim(self) -> None:
        """Delete the least recently used."""
        files = [(path.stat(), path) for path in self._folder.glob("*.kernel")]
        kept = 0
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            if kept + status.st_size > self._max_bytes:
                path.unlink()
            else:
                kept += status.st_size
        self._room = (self._max_bytes - kept) // 8  # other compilers write here too


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()
