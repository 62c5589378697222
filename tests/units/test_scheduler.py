import random

import pytest

from benchmarks.simulation import Simulation
from gpusched.protocol import messages
from gpusched.protocol.jobs import Extras
from gpusched.scheduler import events
from gpusched.scheduler.state import MAX_RUNS, Stage


def check_ledgers(state):
    for worker in state.workers.values():
        runs = [run for context in worker.contexts.values() for run in context.runs.values()]
        assert worker.runs == len(runs) <= MAX_RUNS
        assert worker.used == sum(run.memory for run in runs) <= worker.memory
        assert (worker in state.open) == worker.has_room
        assert all(task.stage is Stage.RUNNING for run in runs for task in run.tasks)
    tasks = [task for client in state.clients.values() for task in client.tasks.values()]
    assert state.suspects.total() == sum(
        task.suspect and task.stage is Stage.QUEUED for task in tasks
    )


def simulation(seconds, clients=1, **keywords):
    made = Simulation(seconds, **keywords)
    for client in range(clients):
        made.join(client, user=client)
    return made


@pytest.mark.parametrize(("seconds", "jobs"), [(1.0, 40), (0.002, 200), (20e-6, 20_000)])
def test_uneven_devices_finish_close_to_the_ideal(seconds, jobs):
    run = simulation([3 * seconds, seconds])
    run.submit(0, jobs)
    run.finish()
    assert len(run.ended) == jobs
    assert run.now <= 1.1 * jobs * seconds * 3 / 4


def test_a_job_waits_for_a_much_faster_device():
    run = simulation([10.0, 0.1])
    run.submit(0, 2)
    run.finish()
    later = run.submit(0, 20)
    run.finish()
    assert {run.ended[0, job][1] for job in later} == {1}


def test_a_held_job_moves_on_when_the_faster_device_is_stuck():
    run = simulation([1.0, 0.1])
    run.submit(0, 2)
    run.finish()
    run.submit(0, 2)
    assert (run.state.workers[0].runs, run.state.holding) == (0, True)
    run.now += 5
    run.tell(events.Tick())
    assert run.state.workers[0].runs == 1


def test_one_job_does_not_wait_behind_another_clients_queue():
    run = simulation([0.001], clients=2)
    run.submit(0, 100_000)
    for _ in range(50):
        run.advance()
    submitted, (job,) = run.now, run.submit(1)
    while (1, job) not in run.ended:
        run.advance()
    assert run.ended[1, job][0] - submitted <= 0.01


def test_small_jobs_cannot_starve_one_that_needs_the_whole_device():
    run = simulation([0.001], clients=2, memory=1000)
    run.submit(0, 1000, memory=300)
    (large,) = run.submit(1, memory=1000)
    run.finish()
    assert run.ended[1, large][0] < 0.02


def test_jobs_fail_once_their_last_device_has_gone():
    run = simulation([1.0, 1.0])
    pinned, free = run.submit(0, 3, devices=(0,)), run.submit(0, 3)
    run.tell(events.WorkerLost(0, returning=False))
    run.finish()
    assert [run.ended[0, job][1] for job in pinned + free] == ["Unavailable"] * 3 + [1] * 3


@pytest.mark.parametrize("seed", range(30))
def test_every_job_ends_once_and_only_guilty_ones_fault(seed):
    chance = random.Random(seed)
    run = Simulation(
        [chance.choice([2e-5, 1e-3, 0.1]) for _ in range(chance.randint(1, 4))], 10_000
    )
    present, sent, bad, follows = [], {}, set(), {}
    for client in range(200):
        action = chance.random()
        if action < 0.05 or not present:
            run.join(client, user=chance.randrange(2))
            present.append(client)
            sent[client] = []
        elif action < 0.5:
            who, is_bad = chance.choice(present), chance.random() < 0.1
            after = chance.sample(sent[who], min(len(sent[who]), chance.choice([0, 0, 2])))
            made = run.submit(
                who,
                chance.choice([1, 1, 30]) if not is_bad else 1,
                chance.choice([10, 10, 4000, 10_000, 10_001]),
                b"bad" * is_bad,
                Extras(after=after),
                chance.choice([None, None, (0,)]),
            )
            sent[who] += made
            bad.update(made * is_bad)
            follows |= dict.fromkeys(made, after)
        elif action < 0.55 and sent[who := chance.choice(present)]:
            run.tell(events.ClientSent(who, messages.Cancel(1, chance.choices(sent[who], k=5))))
        elif action < 0.57:
            run.tell(events.ClientLeft(present.pop(chance.randrange(len(present)))))
        else:
            for _ in range(chance.randrange(5)):
                run.advance()
        check_ledgers(run.state)
    run.finish()
    check_ledgers(run.state)

    for client in present:
        for job in sent[client]:
            time, how = run.ended[client, job]
            assert run.endings[client, job] == 1
            assert how in ("CancelledError", "OutOfMemory") or (how == "KernelFault") == (
                job in bad
            )
            assert how != "Unavailable"
            if isinstance(how, int):
                assert all(run.ended[client, earlier][0] <= time for earlier in follows[job])
    assert not any(worker.used for worker in run.state.workers.values())
