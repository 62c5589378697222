"""Integrate sin(t) / t from 0 to 10, in ten pieces that spread over the devices."""

from pathlib import Path

import numpy as np

import gpusched as gs

with gs.local() as client:
    integrate = client.kernel(Path(__file__).with_suffix(".cu"))[128, 256]
    pieces = ({"start": t, "end": t + 1} for t in range(10))
    results = integrate.map(pieces, steps=1_000_000, total=gs.out(1))
    integral = sum(result["total"][0] for result in results)

np.testing.assert_allclose(integral, 1.658347594218874, rtol=1e-12)
print(f"Si(10) = {integral:.12f}")
