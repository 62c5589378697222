"""Tiled matrix multiplication. Each device gets all of b, and only its own rows of a and c."""

import sys
from pathlib import Path

import numpy as np

import gpusched as gs

M, K, N = 500, 301, 203

random = np.random.default_rng(1)
a, b = random.random((M, K), np.float32), random.random((K, N), np.float32)

with gs.local(sys.argv[1:] or None) as client:
    matmul = client.kernel(Path(__file__).with_suffix(".cu")).over((M, N), block=(16, 16))
    result = matmul.split(a=gs.rows(), c=gs.rows())(a, b, gs.out((M, N)), M, K, N)

np.testing.assert_allclose(result["c"], a @ b, rtol=1e-5)
print(f"{M} x {K} by {K} x {N}, in {len(result.shards)} shards on devices {result.devices}")
