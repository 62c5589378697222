"""A cloud of stars collapses, in a plan that is replayed. Its energy must stay what it was."""

import sys
from pathlib import Path

import numpy as np

import gpusched as gs

SOURCE = Path(__file__).with_suffix(".cu")
N, DT, STEPS, SOFTENING = 512, 0.01, 400, 0.1


def energies(positions: np.ndarray, velocities: np.ndarray) -> tuple[float, float]:
    places, masses = positions[:, :3].astype(float), positions[:, 3].astype(float)
    distances = np.sqrt(((places[:, None] - places) ** 2).sum(-1) + SOFTENING**2)
    potential = -np.triu(np.outer(masses, masses) / distances, 1).sum()
    return masses @ (velocities**2).sum(1) / 2, potential


start = np.random.default_rng(1).normal(size=(N, 4)).astype(np.float32)
start[:, 3] = 1 / N

with gs.local(sys.argv[1:] or None) as client:
    kick, drift = (client.kernel(SOURCE, name).over(N) for name in ("kick", "drift"))
    # Each device keeps its own stars' velocities. Only positions are gathered, for the kick.
    kick = kick.split(velocities=gs.rows())
    drift = drift.split(positions=gs.rows(), velocities=gs.rows())
    positions, velocities = client.put(start), client.zeros((N, 3), np.float32)
    with client.plan() as leapfrog:
        drift(positions, velocities, DT / 2, N)
        kick(positions, velocities, DT, N)
        drift(positions, velocities, DT / 2, N)
    result = leapfrog.run(repeat=STEPS)
    kinetic, potential = energies(positions.get(), velocities.get())

before = sum(energies(start, np.zeros((N, 3))))
np.testing.assert_allclose(kinetic + potential, before, rtol=1e-4)
np.testing.assert_array_less(0.1, kinetic)  # stars that never moved would keep their energy too
print(
    f"{STEPS} steps on devices {result.devices}: energy {before:.6f} to {kinetic + potential:.6f}"
)
