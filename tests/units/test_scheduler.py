import random

import pytest

from benchmarks.simulation import Simulation
from gpusched.protocol import messages
from gpusched.protocol.jobs import READ, WRITE
from gpusched.scheduler import events
from units.invariants import check_ledgers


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


def test_a_chain_waits_on_the_device_and_not_in_the_scheduler():
    run = simulation([0.001, 0.001])
    run.submit(0, 3, accesses={run.create_array(0, 1000): READ | WRITE})
    assert sorted(worker.runs for worker in run.state.workers.values()) == [0, 2]


def test_independent_chains_use_both_devices_and_stay_with_their_data():
    run = simulation([0.001, 0.001])
    for _ in range(2):
        run.submit(0, 200, accesses={run.create_array(0, 100 << 20): READ | WRITE})
    run.finish()
    assert run.now < 0.21
    assert run.moved == 0


@pytest.mark.parametrize(("jobs", "copies"), [(2, 0), (500, 2)])
def test_a_shared_input_is_copied_once_to_each_device_if_that_pays(jobs, copies):
    run = simulation([0.001] * 3)
    array = run.create_array(0, 100 << 20)
    for _ in range(2):
        run.submit(0, accesses={array: READ | WRITE})
        run.finish()
    run.submit(0, accesses={array: READ})
    run.finish()
    run.submit(0, jobs, accesses={array: READ})
    run.finish()
    assert run.moved == copies * (100 << 20)


@pytest.mark.parametrize("seed", range(150))
def test_through_faults_and_spills_each_job_ends_once_and_sees_the_writes_before_it(seed):
    chance = random.Random(seed)
    speeds = [chance.choice([2e-5, 1e-3, 0.1]) for _ in range(chance.randint(1, 4))]
    run = Simulation(speeds, 10_240, peers=chance.random() < 0.5)
    present, sent, arrays, bad, uses = [], {}, {}, set(), {}
    fault_rate = chance.choice([0, 0.02, 0.1])
    for client in range(200):
        action, who = chance.random(), chance.choice(present or [None])
        if action < 0.03 or not present:
            run.join(client, user=chance.randrange(2))
            present.append(client)
            sent[client] = []
            arrays[client] = [run.create_array(client, chance.choice([1, 3000])) for _ in range(6)]
        elif action < 0.55:
            is_bad = chance.random() < fault_rate
            chosen = chance.sample(arrays[who], chance.randrange(4))
            accesses = {array: chance.choice([READ, READ | WRITE]) for array in chosen}
            count = 1 if is_bad else chance.choice([1, 1, 20])
            memory = chance.choice([0, 10, 10, 1000, 1000, 1000, 10_241 if fault_rate else 0])
            made = run.submit(
                who, count, memory, b"bad" * is_bad, accesses, chance.choice([None, None, (0,)])
            )
            sent[who] += made
            bad.update(made * is_bad)
            uses |= dict.fromkeys(made, accesses)
        elif action < 0.58 and sent[who]:
            run.tell(events.ClientSent(who, messages.Cancel(1, chance.choices(sent[who], k=3))))
        elif action < 0.63:
            for cause in list(run.state.clients[who].failures):
                run.tell(events.ClientSent(who, messages.FailureSeen(cause)))
        elif action < 0.64:
            present.remove(who)
            run.tell(events.ClientLeft(who))
        elif action < 0.65 and run.state.contexts:
            run.kill(chance.choice(list(run.state.contexts)), faulted=False)
        else:
            for _ in range(chance.randrange(12)):
                run.advance()
        check_ledgers(run.state)
    run.finish()
    check_ledgers(run.state)

    for client in present:
        written = dict.fromkeys(arrays[client], ())
        for job in sent[client]:
            how = run.ended[client, job][1]
            assert run.endings[client, job] == 1
            if isinstance(how, int):
                assert job not in bad
                assert run.seen.get(job, {}) == {array: written[array] for array in uses[job]}
                written |= {a: (*written[a], job) for a in uses[job] if uses[job][a] & WRITE}
            elif not uses[job] and how not in ("CancelledError", "OutOfMemory"):
                assert (how, job in bad) == ("KernelFault", True)
        run.tell(events.ClientLeft(client))
    run.finish()
    stores = [run.state.host, *run.state.workers.values()]
    assert not any(store.used or store.shared_slabs for store in stores)
