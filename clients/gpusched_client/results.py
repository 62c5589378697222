"""What a finished job gives back."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from gpusched.protocol.kernels import KernelInfo
from gpusched.protocol.messages import Finished

if TYPE_CHECKING:
    from gpusched_client.summary import Summary


@dataclass(frozen=True)
class Timings:
    """Seconds. `upload`, `kernel` and `download` come from the device's events."""

    queued: float
    upload: float
    kernel: float
    download: float
    total: float
    batch: int  # above 1, this tiny job travelled with others, and the device's times are means


@dataclass(frozen=True)
class Shard:
    """A part of a split job. Its times are seconds, from its device's events."""

    device: int
    blocks: range  # along the axis that the grid was cut on
    upload: float
    kernel: float
    download: float


class Outcome(Struct, gc=False):
    """Shared by the jobs that were timed together."""

    finished: Finished
    kernel_seconds: float
    received: float


class Result(Struct, eq=False):
    """`result["y"]` is the array behind a non-const pointer, by name or by position."""

    _arrays: dict[str, Any]
    _info: KernelInfo | None
    _outcome: Outcome
    _submitted: float
    _rows: bytes

    def __getitem__(self, key: str | int) -> Any:
        name = key if isinstance(key, str) else self._names()[key]
        if name not in self._arrays:
            outputs = ", ".join(self._arrays) or "none"
            raise KeyError(f"{name} is no output of this job. Its outputs are: {outputs}.")
        return self._arrays[name]

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    __iter__ = None  # or Python would index it from 0

    def keys(self) -> list[str]:
        return list(self._arrays)

    @property
    def timings(self) -> Timings:
        outcome = self._outcome
        measured, kernel = outcome.finished.measured, outcome.kernel_seconds
        on_device = measured.upload + kernel + measured.download
        return Timings(
            queued=max(measured.ended - self._submitted - on_device, 0.0),
            upload=measured.upload,
            kernel=kernel,
            download=measured.download,
            total=outcome.received - self._submitted,
            batch=len(outcome.finished.jobs),
        )

    @property
    def devices(self) -> list[int]:
        finished = self._outcome.finished
        return finished.split.devices.copy() if finished.split else [finished.device]

    @property
    def shards(self) -> list[Shard]:
        """Empty unless it was split. For a plan, those of its last step."""
        split = self._outcome.finished.split
        return [
            Shard(each.device, range(each.first, each.end), each.upload, each.kernel, each.download)
            for each in (split.shards if split else ())
        ]

    @property
    def moved(self) -> int:
        """Bytes of resident arrays that a split job copied between devices, or through the host."""
        split = self._outcome.finished.split
        return split.moved if split else 0

    @property
    def stdout(self) -> str:
        return self._outcome.finished.measured.stdout

    def __repr__(self) -> str:
        return self._summary().as_text()

    def _repr_html_(self) -> str:
        return self._summary().as_html()

    def _summary(self) -> "Summary":
        from gpusched_client.summary import Summary  # few programs need its imports

        return Summary(self, self._info, self._rows)

    def _names(self) -> list[str]:
        return self._info.names if self._info else []
