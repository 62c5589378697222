"""Arrays that stay on the devices."""

import operator
import weakref
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpusched.errors import ArgumentError, OutOfMemory
from gpusched.protocol import messages
from gpusched.protocol.jobs import MAX_GUARD_BYTES, READ, TRANSFER, WRITE, Launch
from gpusched_client.dtypes import DType, Mismatch, native
from gpusched_client.markers import Array, Resident, checked_dtype
from gpusched_client.shared import stretch_of
from gpusched_client.staged import Staged
from gpusched_client.uses import Use
from gpusched_client.values import as_array, from_numbers

if TYPE_CHECKING:
    from gpusched_client.client import Client

Rows = slice | range | int | None
_UNTYPED = (list, tuple, range, int, float, complex)  # values that bring no dtype
_TRANSFER = Launch(TRANSFER)
_LARGEST_BLOCK, _LARGEST_VECTOR = 1024, 16


class DeviceArray(Resident):
    """From `client.put` or `client.zeros`. It is freed with its last reference, or its client."""

    def __init__(self, client: "Client", shape: tuple[int, ...], dtype: DType) -> None:
        self._client, self._session = client, client.session
        self._shape, self._dtype = shape + dtype.shape, native(dtype.base)
        on_devices = sum(device.memory for device in client.known_devices)
        if self.nbytes > on_devices + (on_host := self._session.welcome.spill_bytes):
            raise OutOfMemory(
                f"A resident array of {self.nbytes:,} bytes does not fit: the devices have "
                f"{on_devices:,} together, and the host {on_host:,} (spill_memory)."
            )
        guard = min(_LARGEST_BLOCK * max(self._dtype.itemsize, _LARGEST_VECTOR), MAX_GUARD_BYTES)
        self._number = next(self._session.numbers)
        self._release = weakref.finalize(self, self._session.release_array, self._number)
        self._session.create_array(messages.CreateArray(self._number, self.nbytes, guard))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def size(self) -> int:
        return prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self.size * self._dtype.itemsize

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("A resident array with no axes has no length.")
        return self._shape[0]

    def __repr__(self) -> str:
        return (
            f"<DeviceArray {self._dtype} {self._shape}{'' if self._release.alive else ', freed'}>"
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A resident array reaches the host only as a copy.")
        return np.asarray(self.get(), dtype)

    def __copy__(self) -> "DeviceArray":
        return put(self._client, self.get())

    def get(self, rows: Rows = None) -> Array:
        """Its contents after the jobs submitted so far: all, one row, or a slice of rows."""
        self._refuse_in_plan()
        offset, shape, size = self._part(rows)
        use = Use("rows", offset, WRITE, None, shape, self._dtype, size)
        staged = self._transfer(use, READ, is_call=True)
        return self._session.await_result(staged)["rows"]  # type: ignore[no-any-return]

    def set(self, values: ArrayLike, rows: Rows = None) -> None:
        """Replace its contents, or those rows, after the jobs submitted so far.

        The values are taken as they are now, and broadcast as in NumPy.
        """
        self._refuse_in_plan()
        self._fill(values, rows)

    def _fill(self, values: Any, rows: Rows) -> None:
        offset, shape, size = self._part(rows)
        try:
            is_plain = isinstance(values, _UNTYPED)
            array = from_numbers(values, self._dtype) if is_plain else _as_array(values)
            if not np.can_cast(array.dtype, self._dtype, "equiv"):
                raise Mismatch(f"got {array.dtype}. Convert it with .astype({self._dtype})")
            array = array if array.shape == shape else np.broadcast_to(array, shape)
        except Mismatch as mismatch:
            raise ArgumentError(f"A resident array of {self._dtype} {mismatch}.") from None
        except ValueError:
            raise ArgumentError(
                f"Values of shape {np.shape(values)} do not fill {shape}."
            ) from None
        access = WRITE if size == self.nbytes else READ | WRITE
        staged = self._transfer(Use("rows", offset, READ, array, shape, self._dtype, size), access)
        if stretch_of(array, self._session.pool):  # it goes by reference
            self._session.await_result(staged)

    def free(self) -> None:
        """Once the jobs submitted so far have ended."""
        self._release()

    def number_in(self, pool: object) -> int:
        """Its id, if it can be used through the client that has this pool."""
        if pool is not self._session.pool:
            raise ArgumentError("A resident array belongs to another client. Copy it with .get().")
        if not self._release.alive:
            raise ArgumentError(f"A resident array has been freed: {self._dtype} {self._shape}.")
        return self._number

    def _refuse_in_plan(self) -> None:
        if self._session.recording.get(None):
            raise ArgumentError("A plan records only launches. Use .get() and .set() outside it.")

    def _part(self, rows: Any) -> tuple[int, tuple[int, ...], int]:
        """The offset, the shape and the bytes of these rows."""
        if rows is None:
            return 0, self._shape, self.nbytes
        if isinstance(rows, range):
            rows = slice(rows.start, rows.stop, rows.step)
        try:
            chosen = range(len(self))[rows if isinstance(rows, slice) else operator.index(rows)]
            if isinstance(chosen, range) and chosen.step != 1:
                raise ValueError
        except (TypeError, ValueError, IndexError):
            problem = (
                f"{rows!r:.60} is no row, or slice of neighbouring rows, of shape {self._shape}."
            )
            raise ArgumentError(problem) from None
        row = prod(self._shape[1:]) * self._dtype.itemsize
        if isinstance(chosen, int):
            return chosen * row, self._shape[1:], row
        return chosen.start * row, (len(chosen), *self._shape[1:]), len(chosen) * row

    def _transfer(self, use: Use, access: int, is_call: bool = False) -> Staged:
        session, staged = self._session, Staged([self._client])
        session.check_connected()
        staged.resident = ((0, self.number_in(session.pool), access),)
        session.submit(_TRANSFER, b"", [use], staged, is_call)
        return staged


def _as_array(values: Any) -> Array:
    return np.asarray(values) if isinstance(values, np.generic) else as_array(values)


def put(client: "Client", values: ArrayLike, dtype: DTypeLike | None = None) -> DeviceArray:
    try:
        if isinstance(values, _UNTYPED):
            array = (
                np.asarray(values) if dtype is None else from_numbers(values, checked_dtype(dtype))
            )
        else:
            array = _as_array(values)
    except (Mismatch, ValueError) as mismatch:
        raise ArgumentError(f"client.put {mismatch}.") from None
    resident = DeviceArray(
        client, array.shape, checked_dtype(array.dtype if dtype is None else dtype)
    )
    resident._fill(array, None)
    return resident
