import subprocess
import sys

import pytest
from PIL import Image

from support import ROOT


def run(folder, *words):
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("average", "4093 x 1001"),
        ("greyscale", "grey.png"),
        ("sine_integral", "1.658347594219"),
        ("bit_errors", "within 5 standard errors"),
        ("pipeline", "8 histograms"),
    ],
)
def test_each_example_checks_itself(example, expected, tmp_path):
    assert expected in run(tmp_path, ROOT / f"examples/{example}.py")


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("heat", "devices [0, 1]: 3,200 bytes moved a step"),
        ("matmul", "devices [0, 1]"),
        ("histogram", "devices [0, 1]"),
        ("nbody", "400 steps"),
    ],
)
def test_the_split_examples_on_two_devices(example, expected, device, tmp_path):
    assert expected in run(tmp_path, ROOT / f"examples/{example}.py", device, device)


def test_greyscale_keeps_a_phones_photo_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 20), "red").save(tmp_path / "photo.jpg", exif=exif)
    run(tmp_path, ROOT / "examples/greyscale.py", "photo.jpg")
    assert Image.open(tmp_path / "grey.png").size == (20, 30)


def test_the_benchmark_prints_its_table():
    table = run(ROOT, "-m", "benchmarks", "--rows", "trip", "map", "--seconds", "0.01", "--peers")
    assert [line.split("|")[2].strip()[-2:] for line in table.splitlines()[2:]] == [
        "µs",
        "/s",
        " s",
    ]
