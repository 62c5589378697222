"""The daemon's reports as headings and rows, for the terminal and the dashboard alike."""

from typing import NamedTuple

from gpusched.protocol.reports import Activity, Fault, JobSummary, Sensors, Status
from gpusched.units import duration_text, size_text


class Table(NamedTuple):
    headings: str
    rows: list[list[object]]


def share(used: int, size: int) -> str:
    return f"{size_text(used)} of {size_text(size)}"


def devices(status: Status) -> Table:
    rows: list[list[object]] = []
    for index, load in enumerate(status.devices):
        device, memory = load.status, share(load.used, load.status.memory)
        name = f"{device.name} on {device.node}" if device.node else device.name
        rows.append([index, name, device.state, memory, load.running, device.problem])
    return Table("DEVICE NAME STATE MEMORY RUNNING PROBLEM", rows)


def readings(sensors: Sensors) -> list[str]:
    """Use, memory, temperature, power and other programs."""
    power = "" if sensors.power is None else f"{sensors.power:.0f} W"
    others = (
        f"{each.name or 'pid'} {each.pid}" + (f" ({size_text(each.memory)})" if each.memory else "")
        for each in sensors.others
    )
    return [
        "" if sensors.use is None else f"{sensors.use}%",
        share(sensors.used or 0, sensors.memory) if sensors.memory else "",
        "" if sensors.temperature is None else f"{sensors.temperature} °C",
        f"{power} of {sensors.power_limit:.0f}" if power and sensors.power_limit else power,
        ", ".join(others),
    ]


def cards(activity: Activity) -> Table:
    return Table(
        "CARD USE MEMORY HEAT POWER OTHER-PROGRAMS",
        [[index, *readings(each)] for index, each in enumerate(activity.sensors) if each],
    )


def users(status: Status) -> Table:
    return Table(
        "USER WEIGHT WAITING RUNNING MEMORY GPU-TIME",
        [
            [
                *(user.name, f"{user.weight:g}", user.waiting, user.running),
                *(size_text(user.device_memory), duration_text(user.gpu_seconds)),
            ]
            for user in status.users
        ],
    )


def jobs(found: list[JobSummary]) -> Table:
    return Table(
        "ID USER NAME KERNEL STATE AGE DEVICES DETAIL",
        [
            [
                *(job.id, job.user, job.name, job.kernel, job.state, duration_text(job.age)),
                *(",".join(map(str, job.devices)), job.detail),
            ]
            for job in found
        ],
    )


def faults(found: list[Fault]) -> Table:
    return Table(
        "AGO FAULT OF MESSAGE",
        [[duration_text(each.ago), each.kind, each.subject, each.message] for each in found],
    )
