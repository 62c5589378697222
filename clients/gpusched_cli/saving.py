"""Results as files. None is left half written."""

import io
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np

from gpusched.errors import Error
from gpusched_client import Result
from gpusched_client.markers import Array


def write_array(file: IO[bytes], array: Array) -> None:
    # .npy cannot name bfloat16 and its kin, which float32 holds exactly.
    np.save(file, array.astype("f4") if array.dtype.isbuiltin == 2 else array)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"{path} cannot be written: {error.strerror or error}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """What was there stays until the new contents are on the disk."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".gpusched-{os.getpid()}.partial")
    with _writing(path):
        old = path.stat() if path.exists() else None
        if old and not (path.is_file() and old.st_nlink == 1):  # a rename would miss its readers
            with path.open("wb") as file:
                yield file
            return
        try:
            with partial.open("wb") as file:
                if old:
                    shutil.copymode(target, partial)
                    with suppress(PermissionError, AttributeError):
                        os.chown(partial, old.st_uid, old.st_gid)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def save(result: Result, path: Path) -> None:
    """As a .npz file. One of other contents is never overwritten."""
    with zipfile.ZipFile(held := io.BytesIO(), "w") as archive:
        for key in result.keys():  # noqa: SIM118
            is_ragged = isinstance(value := result[key], list)
            for index, array in enumerate(value if is_ragged else [value]):
                name = zipfile.ZipInfo(f"{key}[{index}].npy" if is_ragged else f"{key}.npy")
                with archive.open(name, "w", force_zip64=True) as member:
                    write_array(member, array)
        if result.stdout:
            archive.writestr(zipfile.ZipInfo("stdout.txt"), result.stdout)
    with _writing(path):
        if path.exists() and path.read_bytes() != held.getbuffer():
            raise Error(f"{path} holds something else. Give another folder with --to.")
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(held.getbuffer())
