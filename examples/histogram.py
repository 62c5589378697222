"""A histogram. Each device counts into bins of its own, which are then added up."""

import sys
from pathlib import Path

import numpy as np

import gpusched as gs

N = 1_000_003

values = np.random.default_rng(1).binomial(255, 0.3, N).astype(np.uint8)

with gs.local(sys.argv[1:] or None) as client:
    histogram = client.kernel(Path(__file__).with_suffix(".cu")).over(N, block=256)
    result = histogram.split(values=gs.rows(), bins=gs.reduce("sum"))(values, gs.out(256), N)

np.testing.assert_array_equal(result["bins"], np.bincount(values, minlength=256))
print(f"The commonest of {N:,} values is {result['bins'].argmax()}, on devices {result.devices}")
