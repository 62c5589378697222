import pytest

from benchmarks.simulation import Simulation
from benchmarks.soak import soak
from gpusched.protocol.jobs import READ, WRITE
from gpusched.protocol.messages import Cause
from gpusched.scheduler import events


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


def test_a_user_who_keeps_crashing_waits_for_contexts_and_others_do_not():
    run = simulation([0.001], clients=2)
    for _ in range(6):
        run.submit(0)
        while not run.state.contexts:
            run.advance()
        (context,) = run.state.contexts.values()
        run.tell(events.ContextLost(context.id, Cause.KERNEL, "crashed"))
    submitted, (held,), (other,) = run.now, run.submit(0), run.submit(1)
    run.finish()
    assert run.ended[1, other][0] - submitted < 0.01
    assert run.ended[0, held][0] - submitted >= 4


@pytest.mark.parametrize("seed", range(100))
def test_through_faults_and_spills_each_job_ends_once_and_sees_the_writes_before_it(seed):
    assert soak(seed) > 100
