"""Heat spreads through a plate. Each device keeps its rows, and only their borders travel."""

import sys
from pathlib import Path

import numpy as np

import gpusched as gs

HEIGHT, WIDTH, STEPS = 601, 400, 100

# This shape keeps its form and fades by a known factor a step.
angles = np.pi / (HEIGHT - 1) * 20, np.pi / (WIDTH - 1) * 10
start = np.outer(np.sin(angles[0] * np.arange(HEIGHT)), np.sin(angles[1] * np.arange(WIDTH)))
fading = np.cos(angles).mean()

with gs.local(sys.argv[1:] or None) as client:
    step = client.kernel(Path(__file__).with_suffix(".cu")).over((HEIGHT, WIDTH))
    # A plate this small would stay on one device unless `shards` insisted.
    step = step.options(shards=len(client.devices())).split(now=gs.rows(halo=1), next=gs.rows())
    a, b = client.put(start.astype(np.float32)), client.zeros(start.shape, np.float32)
    with client.plan() as two_steps:
        step(a, b, HEIGHT, WIDTH)
        step(b, a, HEIGHT, WIDTH)
    two_steps.run()
    result = two_steps.run(repeat=STEPS // 2 - 1)
    np.testing.assert_allclose(a.get(), start * fading**STEPS, atol=1e-5)

print(
    f"{STEPS} steps on devices {result.devices}: {result.moved // (STEPS - 2):,} bytes moved a step"
)
