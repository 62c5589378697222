"""Tells people where a job's time went."""

from collections import Counter
from math import isnan
from typing import TYPE_CHECKING, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from gpusched.protocol.jobs import ARRAY
from gpusched.protocol.kernels import KernelInfo, Kind
from gpusched.units import duration_text, size_text

if TYPE_CHECKING:
    from gpusched_client.results import Result

_TINY_SECONDS, _PROMPT_SECONDS = 100e-6, 0.005


class Stage(NamedTuple):
    name: str
    seconds: float
    note: str = ""


class Summary:
    def __init__(self, result: "Result", info: KernelInfo | None, rows: bytes) -> None:
        """`rows` are those of ARRAY, where they are known."""
        self._timings = timings = result.timings
        self._is_known, count = info is not None, len(result.devices)
        names = {  # of the arrays that could be resident
            at: name
            for name, at, kind in (info.leaves() if info else ())
            if kind.element and kind.element.kind != Kind.POINTER
        }
        self._up, self._down = Counter[str](), Counter[str]()
        for at, size, source, target, *_ in ARRAY.iter_unpack(rows):
            for sizes in [self._up] * bool(source) + [self._down] * bool(target):
                sizes[names.get(at, "")] += size
        devices, outputs = ", ".join(map(str, result.devices)), ", ".join(result.keys())
        self.title = (
            f"{info.name if info else 'A job'} took {duration_text(timings.total)} on "
            f"device{'s' * (count > 1)} {devices}. Outputs: {outputs or 'none'}."
        )
        self.stages = [
            Stage("queued", timings.queued),
            Stage("upload", timings.upload, _rate(self._up, timings.upload, count)),
            Stage(
                "kernel",
                timings.kernel,
                f"the mean in a batch of {timings.batch}" * (timings.batch > 1),
            ),
            Stage("download", timings.download, _rate(self._down, timings.download, count)),
        ]

    @property
    def verdict(self) -> str:
        timings = self._timings
        copying = timings.upload + timings.download
        if isnan(working := copying + timings.kernel):
            return "Its timings were lost with its context."
        if working < _TINY_SECONDS:
            is_single = self._is_known and timings.batch == 1
            verdict = "This job is tiny." + " Run many with map, or in a plan." * is_single
        elif copying > timings.kernel:
            verdict = f"{copying / working:.0%} of this job was copying{self._remedy()}."
        else:
            verdict = f"{timings.kernel / working:.0%} of this job was computing."
        if (rest := timings.total - working) > max(working, _PROMPT_SECONDS):
            verdict += (
                f" But {duration_text(rest)} passed off the device: behind other jobs, in a first "
                "job's set-up, or with its arrays on their way through the host or a network."
            )
        return verdict

    def _remedy(self) -> str:
        moved = self._up + self._down
        large = [name for name, size in moved.most_common(3) if 5 * size >= max(moved.values())]
        large = [name for name in large if name]
        how = "client.put" if self._up.keys() & large else "client.zeros"
        return f"; keep {' and '.join(large)} on the card with {how}" * bool(large)

    def as_text(self) -> str:
        lines = [
            f"  {stage.name:<9}{duration_text(stage.seconds):>9}  {stage.note}".rstrip()
            for stage in self.stages
        ]
        return "\n".join([self.title, *lines, self.verdict])

    def as_html(self) -> str:
        page, longest = Element("div"), max(stage.seconds for stage in self.stages)
        SubElement(page, "p").text = self.title
        table = SubElement(page, "table")
        for name, seconds, note in self.stages:
            row = SubElement(table, "tr")
            SubElement(row, "th").text = name
            SubElement(row, "td").text = duration_text(seconds)
            share = seconds / longest if longest > 0 else 0
            SubElement(SubElement(row, "td"), "progress", value=f"{share:.3f}")
            SubElement(row, "td").text = note
        SubElement(SubElement(page, "p"), "strong").text = self.verdict
        return tostring(page, "unicode", method="html")


def _rate(sizes: dict[str, int], seconds: float, devices: int) -> str:
    size = sum(sizes.values())
    if not (size and seconds > 0):
        return ""
    shared = f", over {devices} devices together" * (devices > 1)
    return f"{size_text(size)} at {size / seconds / 1e9:.3g} GB/s{shared}"
