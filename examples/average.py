"""Average two matrices, of floats and of bytes, and at a size that no block divides."""

from pathlib import Path

import numpy as np

import gpusched as gs

SOURCE = Path(__file__).with_suffix(".cu")
random = np.random.default_rng(1)

with gs.local() as client:
    for element, dtype, shape in [
        ("float", np.float32, (4096, 4096)),
        ("unsigned char", np.uint8, (4096, 4096)),
        ("float", np.float32, (4093, 1001)),
    ]:
        a, b = random.integers(0, 256, (2, *shape), np.uint8).astype(dtype)
        average = client.kernel(SOURCE, f"average<{element}>").over(shape)
        result = average(a, b, gs.out(shape), *shape)

        np.testing.assert_array_equal(
            result["mean"], ((a.astype(np.float32) + b) / 2).astype(dtype)
        )
        times = result.timings
        print(
            f"{shape[0]} x {shape[1]} {element}: upload {times.upload * 1e3:.2f} ms, "
            f"kernel {times.kernel * 1e3:.2f} ms, download {times.download * 1e3:.2f} ms"
        )
