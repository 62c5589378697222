"""A Monte-Carlo sweep of BPSK's bit error rate, one job a point, plotted against theory."""

import argparse
import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import gpusched as gs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="bit_errors.png")
output = parser.parse_args().output

BLOCKS, THREADS, BITS_A_THREAD = 64, 256, 256
BITS = BLOCKS * THREADS * BITS_A_THREAD
decibels = np.arange(10)
ratios = 10 ** (decibels / 10)

with gs.local() as client:
    count_errors = client.kernel(Path(__file__).with_suffix(".cu"))[BLOCKS, THREADS]
    points = [{"noise": (2 * ratio) ** -0.5, "seed": seed} for seed, ratio in enumerate(ratios)]
    results = count_errors.map(points, bits=BITS_A_THREAD, errors=gs.out(1))
    measured = np.array([result["errors"][0] / BITS for result in results])

theory = np.array([0.5 * math.erfc(math.sqrt(ratio)) for ratio in ratios])
np.testing.assert_array_less(abs(measured - theory), 5 * np.sqrt(theory / BITS))

axes = (figure := Figure()).subplots()
axes.semilogy(decibels, theory, label="0.5 erfc(sqrt(Eb/N0))")
axes.semilogy(decibels, measured, "o", label=f"{BITS:,} bits a point")
axes.set(xlabel="Eb/N0 (dB)", ylabel="Bit error rate")
axes.legend()
figure.savefig(output)
print(f"{len(points)} points within 5 standard errors of theory: {output}")
