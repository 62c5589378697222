"""Turn a photo grey, and compare with Pillow."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps

import gpusched as gs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photo", nargs="?", help="by default, the one that comes with Matplotlib")
parser.add_argument("--output", default="grey.png")
arguments = parser.parse_args()

try:
    opened = Image.open(arguments.photo or get_sample_data("grace_hopper.jpg"))
    photo = ImageOps.exif_transpose(opened)  # a phone stores upright photos on their side
except OSError as error:
    parser.error(str(error))
if photo.mode.startswith(("I", "F")):
    parser.error("this example takes photos with 8 bits a channel")
rgba = np.asarray(photo.convert("RGBA"))
shape, pixels = rgba.shape[:2], photo.width * photo.height

with gs.local() as client:
    greyscale = client.kernel(Path(__file__).with_suffix(".cu")).over(pixels)
    result = greyscale(rgba, gs.out(shape), pixels)

expected = np.asarray(Image.fromarray(rgba).convert("L"), int)
np.testing.assert_allclose(result["grey"], expected, atol=1)
Image.fromarray(result["grey"]).save(arguments.output)
print(f"{photo.width} x {photo.height} in {result.timings.kernel * 1e3:.3f} ms: {arguments.output}")
