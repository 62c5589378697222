"""The manual's programs run, its references are whole, and its links lead somewhere."""

import re
import shutil
import subprocess
import sys

import pytest
import typer.main

import gpusched as gs
from gpusched_cli.main import app
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDE = ROOT / "docs/guide.md"


def python_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(python_in, PAGES)), ids=lambda page: page.name)
def test_each_pages_python_runs(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    before = [] if page in (PAGES[0], GUIDE) else python_in(GUIDE)[:1]
    code = "\n".join(before + python_in(page))
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_references_name_everything():
    api, commands = ((ROOT / f"docs/{name}.md").read_text() for name in ("api", "commands"))
    assert [name for name in gs.__all__ if not re.search(rf"`(gs\.)?{name}\b", api)] == []
    found = list(typer.main.get_command(app).commands.items())
    for name, command in found:
        found += [
            (f"{name} {word}", each) for word, each in getattr(command, "commands", {}).items()
        ]
        options = [p.opts[0] for p in command.params if p.opts[0].startswith("-")]
        assert [word for word in (f"`{name}", *options) if word not in commands] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
