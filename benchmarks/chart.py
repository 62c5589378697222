"""Draws the README's chart from the first table of docs/speed.md."""

from pathlib import Path

from matplotlib import pyplot

_DOCS = Path(__file__).parent.parent / "docs"
_PANELS = {
    "Round trip: average": "Round trip of a small job (less is better)",
    "The same job through `map`": "Small jobs",
    "1080p RGBA frames": "1080p frames to grey",
    "Average two 256 MiB arrays": "Averaging two 256 MiB arrays",
}
_SYSTEMS = ("gpusched", "CuPy, in process", "Ray, compiled graph", "Ray", "Dask")


def main() -> None:
    lines = (_DOCS / "speed.md").read_text().splitlines()
    headings, *rows = ([cell.strip() for cell in line.split("|")] for line in lines if "|" in line)
    figure, panels = pyplot.subplots(2, 2, figsize=(10, 4), layout="constrained", sharey=True)
    for panel, (start, title) in zip(panels.flat, _PANELS.items(), strict=True):
        row = next(row for row in rows if row[1].startswith(start))
        labels = [row[headings.index(system)] for system in _SYSTEMS]
        values = [float(label.split()[0].removesuffix("/s").replace(",", "")) for label in labels]
        bars = panel.barh(_SYSTEMS, values, color=["#1b9e6b"] + ["#a9b2bf"] * 4)
        panel.bar_label(bars, labels, padding=4)
        panel.set(xticks=[], xlim=(0, 1.25 * max(values)), ylim=(4.6, -0.6))
        panel.set_title(title, loc="left", fontweight="bold", fontsize=10)
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    figure.savefig(_DOCS / "speed.png", dpi=110)


main()
