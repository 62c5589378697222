"""A result as a .npz file."""

import io
import os
import zipfile
from pathlib import Path

import numpy as np

from gpusched.errors import Error
from gpusched_client import Result


def save(result: Result, path: Path) -> None:
    """A file of other contents is never overwritten, and none is left half written."""
    with zipfile.ZipFile(held := io.BytesIO(), "w") as archive:
        for key in result.keys():  # noqa: SIM118
            is_ragged = isinstance(value := result[key], list)
            for index, array in enumerate(value if is_ragged else [value]):
                name = zipfile.ZipInfo(f"{key}[{index}].npy" if is_ragged else f"{key}.npy")
                with archive.open(name, "w", force_zip64=True) as member:
                    # .npy cannot name bfloat16 and its kin, which float32 holds exactly.
                    np.save(member, array.astype("f4") if array.dtype.isbuiltin == 2 else array)
        if result.stdout:
            archive.writestr(zipfile.ZipInfo("stdout.txt"), result.stdout)
    try:
        if path.exists() and path.read_bytes() != held.getbuffer():
            raise Error(f"{path} holds something else. Give another folder with --to.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial := path.with_suffix(".partial"), "wb") as file:
            file.write(held.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise Error(f"{path} cannot be written: {error.strerror}.") from None
