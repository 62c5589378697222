"""Shares, priorities and turns, in the real scheduler with imaginary devices."""

from collections import Counter

import pytest
from msgspec.structs import replace

from benchmarks.invariants import check_ledgers
from benchmarks.simulation import Simulation
from gpusched.protocol import messages
from gpusched.protocol.jobs import READ, TRANSFER, WRITE, Job, Launch
from gpusched.quotas import Quota
from gpusched.scheduler import events
from units.sliced_simulation import SlicedSimulation


def shared_by(weights, seconds, kind=Simulation, **keywords):
    """Each user has one client, of the same number."""
    run = kind(seconds, **keywords)
    for user, weight in enumerate(weights):
        run.join(user, user, Quota(weight=weight))
    return run


def with_few_contexts(run, most):
    for ready in run.readies:
        run.tell(replace(ready, max_contexts=most))
    return run


def go_on(run, seconds):
    """How many jobs of each client ended meanwhile."""
    start = run.now
    while run.now < start + seconds and run.advance():
        pass
    return Counter(client for (client, _), (when, _) in run.ended.items() if when > start)


def wait_of(run, client, job):
    submitted = run.now
    while (client, job) not in run.ended:
        assert run.advance()
    return run.now - submitted


@pytest.mark.parametrize("devices", [1, 2, 12])
@pytest.mark.parametrize("seconds", [0.001, 0.02, 5.0])
def test_weights_hold_for_jobs_of_any_length(devices, seconds):
    run = shared_by([10, 1], [seconds] * devices, SlicedSimulation)
    for client in (0, 1):
        run.submit(client, 300 * devices)
    go_on(run, 30 * seconds)
    ended = go_on(run, 220 * seconds)
    assert 8 < ended[0] / ended[1] < 12
    assert ended.total() >= 215 * devices


@pytest.mark.parametrize("seconds", [0.003, 0.02])
def test_weights_hold_for_a_chain(seconds):
    run = shared_by([10, 1], [seconds])
    run.submit(0, 300, accesses={run.create_array(0, 256): READ | WRITE})
    run.submit(1, 300)
    go_on(run, 30 * seconds)
    ended = go_on(run, 220 * seconds)
    assert 8 < ended[0] / ended[1] < 12


def test_nobody_gives_way_to_a_job_that_is_overdue():
    run = shared_by([1000, 1], [0.02])
    run.submit(0), run.submit(1)
    run.finish()
    run.submit(0), run.submit(1, 2)
    assert (run.state.workers[0].runs, run.state.holding) == (1, True)
    run.now += 1
    run.tell(events.Tick())
    assert run.state.workers[0].runs == 3


def test_a_job_that_waits_for_a_drained_device_earns_its_user_no_credit():
    run = shared_by([1, 1], [0.005] * 2)
    run.tell(events.WorkerDrained(1, True))
    run.submit(0, devices=(1,)), run.submit(1, 1000)
    run.finish()
    run.submit(0, 2000)
    assert wait_of(run, 1, *run.submit(1)) < 0.03


def test_a_guest_who_had_a_device_alone_makes_no_newcomer_wait():
    run = shared_by([1, 0.1, 1], [0.02] * 2)
    run.submit(0, 5000, devices=(0,)), run.submit(1, 200, devices=(1,))
    go_on(run, 5)
    for client in (2, 1):
        assert wait_of(run, client, *run.submit(client, devices=(0,))) < 0.3


@pytest.mark.parametrize("devices", [1, 2])
def test_priority_holds_between_long_kernels(devices):
    run = shared_by([1], [0.02] * devices)
    run.join(1)
    run.submit(0, 4), run.submit(1, 4)
    run.finish()
    urgent, rest = run.submit(0, 60, priority=9), run.submit(1, 60, priority=-9)
    run.finish()
    last = max(run.ended[0, job][0] for job in urgent)
    assert sum(run.ended[1, job][0] < last for job in rest) <= devices


def test_an_urgent_job_takes_its_upload_along():
    run = shared_by([1], [0.002])
    run.submit(0, accesses={(array := run.create_array(0, 256)): READ})
    run.finish()
    rest = run.submit(0, 500)
    upload = Job(10**6, 0, b"", b"", 0, ((0, array, WRITE),))
    run.tell(events.ClientSent(0, messages.Submit([Launch(TRANSFER)], [upload])))
    (urgent,) = run.submit(0, accesses={array: READ}, priority=9)
    assert wait_of(run, 0, urgent) < 0.03
    run.finish()
    assert run.seen[urgent][array] == (upload.id,)
    assert [run.endings[0, job] for job in (*rest, upload.id)] == [1] * 501


def test_past_max_contexts_busy_users_take_long_turns():
    run, opened = with_few_contexts(shared_by([1] * 3, [0.01]), 2), set()
    while run.now < 20:
        for client in range(3):  # each calls in a loop
            if not run.state.clients[client].tasks:
                run.submit(client)
        run.advance()
        opened |= run.state.contexts.keys()
    assert len(opened) <= 10
    assert min(Counter(client for client, _ in run.ended).values()) > 300


def test_spills_and_drains_keep_to_max_contexts():
    run = with_few_contexts(shared_by([1] * 6, [0.01], memory=40 << 20), 2)
    arrays = [run.create_array(client, 8 << 20) for client in range(6)]
    for _ in range(2):
        for client, array in enumerate(arrays):
            run.submit(client, 3, accesses={array: READ | WRITE})
        while run.advance():
            check_ledgers(run.state)
    assert [how for _, how in run.ended.values()] == [0] * 36
    run.tell(events.WorkerDrained(0, True))
    for _ in range(10):
        check_ledgers(run.state)
        run.finish()
        run.tell(events.Tick())
    assert not run.state.workers[0].copies


@pytest.mark.parametrize("most", [1, 2])
def test_a_user_who_needs_anothers_array_spilled_gets_a_turn(most):
    run = with_few_contexts(shared_by([1] * 3, [0.01], memory=40 << 20), most)
    for client in (0, 1):
        run.submit(client, 10_000, accesses={run.create_array(client, 12 << 20): READ | WRITE})
    go_on(run, 1)
    job = run.submit(2, accesses={run.create_array(2, 32 << 20): READ | WRITE})
    assert wait_of(run, 2, *job) < 20


def test_no_job_goes_to_a_context_that_was_retired_for_its_own_spill():
    run = with_few_contexts(shared_by([1] * 2, [0.01], memory=40 << 20), 1)
    run.submit(0, accesses={run.create_array(0, 4 << 20): READ | WRITE})
    run.finish()
    run.submit(1, accesses={run.create_array(1, 28 << 20): READ})  # zeros, which need no spill
    run.finish()
    run.now += 1
    (job,) = run.submit(1, memory=20 << 20)
    assert not any(context.closing and context.runs for context in run.state.contexts.values())
    run.finish()
    assert run.ended[1, job][1] == 0


def test_a_job_takes_a_slow_device_rather_than_wait_for_one_where_it_gives_way():
    run = shared_by([100, 1], [0.02, 0.06])
    run.submit(0, 2000, devices=(0,))
    assert max(wait_of(run, 1, *run.submit(1)) for _ in range(20)) < 0.1


def test_an_array_leaves_a_device_whose_contexts_are_all_busy_at_once():
    run = with_few_contexts(shared_by([1] * 3, [0.01] * 2, peers=False), 2)
    array = run.create_array(0, 1 << 20)
    run.submit(0, accesses={array: READ | WRITE}, devices=(0,))
    run.finish()
    run.submit(1, 3000, devices=(0,)), run.submit(2, 3000, devices=(0,))
    go_on(run, 1)
    assert wait_of(run, 0, *run.submit(0, accesses={array: READ}, devices=(1,))) < 0.1


def test_runs_that_overlap_on_a_device_pay_for_that_time_once():
    run = shared_by([1], [0.002])
    run.end_of = lambda worker, work: run.now + 0.002  # as on a card's streams
    run.submit(0, 300)
    run.finish()
    assert run.now < 0.3
    assert run.state.users["0"].seconds == pytest.approx(run.now)


def test_users_who_slow_each_other_on_a_card_pay_for_half_of_it_each():
    run = shared_by([1, 1], [1.0], SlicedSimulation)
    for client in (0, 1):
        run.submit(client)
    run.finish()
    assert [user.seconds for user in run.state.users.values()] == [1.0, 1.0]


def test_one_tiny_trial_does_not_batch_the_long_jobs_that_follow_it():
    run = shared_by([1], [1e-5] * 4)
    run.submit(0)
    run.finish()
    run.seconds[:] = [1.0] * 4
    run.submit(0, 400)
    run.finish()
    assert run.now < 105
