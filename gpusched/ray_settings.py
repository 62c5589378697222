"""The settings under [ray]. config.toml explains each."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpusched.units import Duration

Devices = Annotated[int, Meta(ge=1, le=10_000)]


class RaySettings(Struct, frozen=True, forbid_unknown_fields=True):
    address: str | None = None
    kind: Literal["cuda", "cpu"] | None = None
    min_devices: Devices = 1
    max_devices: Devices | None = None
    idle_time: Duration = Duration(300)
    wait_time: Duration = Duration(300)
    port: Annotated[int, Meta(ge=0, le=65535)] = 0
