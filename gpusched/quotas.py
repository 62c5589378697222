"""What one user may take. config.toml explains each."""

from typing import Annotated

from msgspec import Meta, Struct

from gpusched.units import Duration, Size


class Quota(Struct, frozen=True, forbid_unknown_fields=True):
    weight: Annotated[float, Meta(ge=0.001, le=1000)] = 1.0
    device_memory: Size | None = None
    pinned_memory: Size | None = None
    queued_jobs: Annotated[int, Meta(gt=0, lt=1 << 62)] = 2_000_000
    running_time: Duration | None = None
    stored_results: Size = Size(100 << 30)
