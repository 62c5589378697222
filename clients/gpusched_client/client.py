"""The client: a program's handle on a daemon."""

import weakref
from collections.abc import Iterable
from math import prod
from typing import Self

from numpy.typing import ArrayLike, DTypeLike

from gpusched.protocol import messages
from gpusched.protocol.codec import encode
from gpusched.protocol.devices import DeviceStatus
from gpusched.protocol.kernels import Inspection, Source
from gpusched_client import keeping
from gpusched_client.connection import new_kernel_id
from gpusched_client.detached import DetachedJob, Sweep, handle_of
from gpusched_client.inquiries import Inquiries, label
from gpusched_client.kernel import Kernel
from gpusched_client.markers import Array, Shape, checked_dtype, checked_shape
from gpusched_client.plans import Plan
from gpusched_client.resident import DeviceArray, put
from gpusched_client.session import Session
from gpusched_client.shared import SharedOwner
from gpusched_client.sources import PathLike, read_source

_OLDEST_ARCHITECTURE = "sm_75"


class Client(Inquiries):
    """From `gs.local()` or `gs.connect()`. It is safe to share between threads."""

    def __init__(self, session: Session, address: str) -> None:
        self.session, self.address = session, address
        weakref.finalize(self, session.leave)
        session.await_devices()
        self.helpers: dict[str, int] = {}  # the kernels that join shards' results, by name
        self._kernels = weakref.WeakValueDictionary[bytes, Kernel]()

    @property
    def known_devices(self) -> list[DeviceStatus]:
        return self.session.devices

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=error_type is not None)

    def close(self, cancel: bool = False) -> None:
        """Wait for the unfinished jobs, or cancel them, and disconnect. Results stay valid."""
        self.session.close(cancel)

    def devices(self) -> list[DeviceStatus]:
        return self.session.ask(messages.ListDevices, messages.Devices).devices

    def kernel(
        self,
        source: PathLike | bytes,
        name: str | None = None,
        *,
        options: str | Iterable[str] = (),
        include_dirs: PathLike | Iterable[PathLike] = (),
        signature: str | None = None,
    ) -> Kernel:
        """Compile CUDA C++ text, or a `.cu`, `.cuh`, `.ptx`, `.cubin` or `.fatbin` file.

        `name` is as in C++, and may be left out where there is one kernel. `signature` declares
        a binary's parameters: "float a, const float* x".
        """
        return self.kernel_of(read_source(source, name, options, include_dirs, signature))

    def kernel_of(self, read: Source) -> Kernel:
        self.session.check_open()
        targets = sorted({device.target for device in self.known_devices})
        if not (kernel := self._kernels.get(key := encode((read, targets)))):
            kernel = self._kernels[key] = Kernel(self, read)
        return kernel

    def compile(self, source: Source) -> messages.Compiled:
        return self.session.ask(
            lambda n: messages.Compile(n, new_kernel_id(), source), messages.Compiled
        )

    def inspect(
        self,
        source: PathLike | bytes,
        name: str | None = None,
        *,
        arch: str | None = None,
        options: str | Iterable[str] = (),
        include_dirs: PathLike | Iterable[PathLike] = (),
    ) -> Inspection:
        """Each kernel's signature, resources and occupancy, for `arch` or else the first card."""
        cards = [device.target for device in self.known_devices if device.uuid]
        target = arch or (*cards, _OLDEST_ARCHITECTURE)[0]
        read = read_source(source, name, options, include_dirs, None)
        return self.session.ask(
            lambda n: messages.Inspect(n, read, target), messages.Inspected
        ).inspection

    def empty(self, shape: Shape, dtype: DTypeLike = float) -> Array:
        """An array in pinned memory that jobs use in place. Leave it alone while one does."""
        self.session.check_open()
        extents, element, pool = (
            checked_shape(shape),
            checked_dtype(dtype),
            self.session.pool,
        )
        block = pool.take(prod(extents) * element.itemsize)
        owner = SharedOwner(block, pool, next(self.session.numbers), self.session.release_array)
        return owner.array(extents, element)

    def put(self, array: ArrayLike, dtype: DTypeLike | None = None) -> DeviceArray:
        """A resident copy of the array as it is now. `dtype` is for a list."""
        return put(self, array, dtype)

    def zeros(self, shape: Shape, dtype: DTypeLike = float) -> DeviceArray:
        """A resident array. It takes memory only once a job uses it."""
        return DeviceArray(self, checked_shape(shape), checked_dtype(dtype))

    def job(self, name: str) -> DetachedJob | Sweep:
        """A detached job or sweep of yours, by its name or id, whichever client submitted it."""
        return handle_of(self, keeping.look(self.session, label(name)))

    def plan(self) -> Plan:
        """`with client.plan() as plan:` records the launches inside, for `plan.run(repeat)`."""
        return Plan(self)
