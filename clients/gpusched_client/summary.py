"""Tells people where a job's time went."""

from collections import Counter
from math import isnan
from typing import TYPE_CHECKING, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from gpusched.protocol.jobs import ARRAY
from gpusched.protocol.kernels import KernelInfo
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
        names = {at: name for name, at, _ in info.leaves()} if info else {}
        self._up, self._down = Counter[str](), Counter[str]()
        for at, size, source, target, *_ in ARRAY.iter_unpack(rows):
            for sizes in [self._up] * bool(source) + [self._down] * bool(target):
                sizes[names.get(at, "its arrays")] += size
        devices, outputs = ", ".join(map(str, result.devices)), ", ".join(result.keys())
        self.title = (
            f"{info.name if info else 'A job'} took {duration_text(timings.total)} on "
            f"device{'s' * (len(result.devices) > 1)} {devices}. Outputs: {outputs or 'none'}."
        )
        self.stages = [
            Stage("queued", timings.queued),
            Stage("upload", timings.upload, _rate(self._up, timings.upload)),
            Stage(
                "kernel",
                timings.kernel,
                f"the mean in a batch of {timings.batch}" * (timings.batch > 1),
            ),
            Stage("download", timings.download, _rate(self._down, timings.download)),
        ]

    @property
    def verdict(self) -> str:
        timings = self._timings
        copying = timings.upload + timings.download
        if isnan(working := copying + timings.kernel):
            return "Its timings were lost with its context."
        if working < _TINY_SECONDS and timings.batch > 1:
            return "This job is tiny, so it travelled in a batch. A plan would be faster still."
        if working < _TINY_SECONDS and timings.total < _PROMPT_SECONDS:
            return "This job is tiny, so its round trip dominates. Run many with map, or in a plan."
        if copying > timings.kernel and working >= _TINY_SECONDS:
            verdict = f"{copying / working:.0%} of this job was copying{self._remedy()}."
        else:
            verdict = f"{timings.kernel / max(working, 1e-12):.0%} of this job was computing."
        if timings.queued > max(working, _PROMPT_SECONDS):
            verdict += (
                f" It first waited {duration_text(timings.queued)}: behind other jobs, for its "
                "arrays to be staged, or for what a first job sets up."
            )
        return verdict

    def _remedy(self) -> str:
        moved = self._up + self._down
        large = [name for name, size in moved.most_common(3) if 5 * size >= max(moved.values())]
        how = "client.put" if self._up.keys() & large or not large else "client.zeros"
        return f"; keep {' and '.join(large) or 'its arrays'} on the card with {how}"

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


def _rate(sizes: dict[str, int], seconds: float) -> str:
    size = sum(sizes.values())
    return f"{size_text(size)} at {size / seconds / 1e9:.3g} GB/s" if size and seconds > 0 else ""
