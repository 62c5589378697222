import random

import numpy as np
import pytest

from benchmarks.invariants import check_ledgers
from gpusched.protocol import messages
from gpusched.scheduler import events
from units.split_simulation import BLOCK, SplitSimulation, stencil

ROWS, UNDECLARED = (True, True), (False, False)


def seconds_of_steps(speeds, blocks, declared, count):
    run, size, times = SplitSimulation(speeds), blocks * BLOCK, []
    arrays = [run.create_array(0, size) for _ in range(2)]
    for _ in range(count):
        started = run.now
        run.step(*arrays, size, 1, declared)
        run.finish()
        times.append(run.now - started)
        arrays.reverse()
    return times


@pytest.mark.parametrize("declared", [ROWS, UNDECLARED])
@pytest.mark.parametrize("speeds", [[1, 3], [3, 1], [1] * 8, [1, 2, 3, 4], [50, 1]])
def test_uneven_devices_finish_close_to_the_ideal_from_the_first_job(speeds, declared):
    ideal = 4000 * 1e-3 / sum(1 / speed for speed in speeds)
    assert max(seconds_of_steps([s * 1e-3 for s in speeds], 4000, declared, 4)) < 1.1 * ideal


def test_a_far_slower_device_is_left_out():
    assert max(seconds_of_steps([1e-3, 1.0], 100, ROWS, 4)[1:]) < 0.101


@pytest.mark.parametrize("seed", range(120))
def test_through_spills_and_kills_each_read_gives_the_right_bytes_or_an_error(seed):
    chance = random.Random(seed)
    size = chance.randint(1, 40_000)
    memory = chance.choice([1 << 30, 5 * size + 8000, size // 2 + 8000])
    speeds = [chance.choice([1e-7, 1e-4, 3e-4, 1e-2]) for _ in range(chance.randint(1, 7))]
    run = SplitSimulation(speeds, memory=memory, peers=chance.random() < 0.5)
    arrays, kill_rate = [run.create_array(0, size) for _ in range(3)], chance.choice([0, 0, 0.1])
    program = []
    for _ in range(40):
        action, (source, target) = chance.random(), chance.sample(arrays, 2)
        start, end = chance.choice([(0, size), sorted(chance.choices(range(size + 1), k=2))])
        if action < 0.6:
            halo, shards = chance.choice([0, 1, 100]), chance.choice([0, 0, 3, 9])
            declared = (
                ROWS
                if memory < size
                else chance.choice([ROWS, ROWS, (False, True), UNDECLARED, None])
            )
            job = run.step(source, target, size, halo, declared, shards)
            program.append((job, "step", source, target, halo))
        else:
            values = (
                np.frombuffer(chance.randbytes(end - start), np.uint8) if action < 0.75 else None
            )
            job, buffer = run.transfer(target, size, start, end, values)
            program.append((job, "get" if values is None else "set", buffer, target, start))
        for _ in range(chance.choice([0, 3, 50])):
            run.advance()
            check_ledgers(run.state)
        if chance.random() < kill_rate and run.state.contexts:
            run.kill(chance.choice(list(run.state.contexts)), messages.Cause.UNKNOWN)
        if chance.random() < kill_rate:
            run.tell(events.ClientSent(0, messages.Cancel(1, [chance.choice(program)[0]])))
    run.finish()

    expected = {array: np.zeros(size, np.uint8) for array in arrays}
    for job, kind, given, target, detail in program:
        how = run.ended[0, job][1]
        assert run.endings[0, job] == 1
        if isinstance(how, str):
            assert kill_rate or (how == "OutOfMemory" and memory < 3 * size + 8000)
        elif kind == "step":
            stencil(expected[given], expected[target], 0, size, detail)
        elif kind == "set":
            expected[target][detail : detail + len(given)] = given
        else:
            assert (given == expected[target][detail : detail + len(given)]).all()
    run.tell(events.ClientLeft(0))
    run.finish()
    assert not any(store.used for store in (run.state.host, *run.state.workers.values()))
