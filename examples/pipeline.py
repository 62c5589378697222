"""Grey, blur and histogram for a series of frames. Only the histograms leave the card."""

from pathlib import Path

import numpy as np

import gpusched as gs

SOURCE = Path(__file__).with_suffix(".cu")
SHAPE, PIXELS = (720, 1280), 720 * 1280
frames = np.random.default_rng(1).integers(0, 256, (8, *SHAPE, 4), np.uint8)

with gs.local() as client:
    greyscale, histogram = (
        client.kernel(SOURCE, k).over(PIXELS) for k in ("greyscale", "histogram")
    )
    blur = client.kernel(SOURCE, "blur").over(SHAPE)
    jobs = []
    for (
        frame
    ) in frames:  # nothing here waits, and each frame's arrays are freed after their last use
        grey, blurred = client.zeros(SHAPE, np.uint8), client.zeros(SHAPE, np.uint8)
        greyscale.submit(frame, grey, PIXELS)
        blur.submit(grey, blurred, *SHAPE)
        jobs.append(histogram.submit(blurred, gs.out(256), PIXELS))

for frame, job in zip(frames, jobs, strict=True):
    padded = np.pad((frame[..., :3] @ [299, 587, 114] + 500) // 1000, 1, "edge")
    means = np.lib.stride_tricks.sliding_window_view(padded, (3, 3)).sum((2, 3)) // 9
    np.testing.assert_array_equal(job.result()["counts"], np.bincount(means.ravel(), minlength=256))
print(f"{len(frames)} histograms match NumPy's")
