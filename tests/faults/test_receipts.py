"""A call that ends on its receipt, before the scheduler has heard of it."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest

import gpusched as gs
from support import A_WHILE, Service, children, eventually, is_running, saxpy_over, spinner

LARGE = 100_000  # such a result stays in the memory that the job wrote


@pytest.fixture
def client(service):
    with gs.connect(service.address) as client:
        yield client


@contextmanager
def looking_out(client):
    """As it would on a machine with more cores, and for longer."""
    with mock.patch.object(client.session.inbox, "_spin_seconds", 30):
        yield


@contextmanager
def called_past_a_frozen_daemon(service, client, spin):
    def freeze():
        eventually(lambda: watcher.status().devices[0].running)
        service.process.send_signal(signal.SIGSTOP)
        was_in_time = thawed.wait(25)
        service.process.send_signal(signal.SIGCONT)
        return was_in_time

    spin(1, gs.out(LARGE))
    client.devices()
    with gs.connect(service.address) as watcher, ThreadPoolExecutor() as threads:
        thawed = threading.Event()
        frozen = threads.submit(freeze)
        with looking_out(client):
            result = spin(3 * A_WHILE, gs.out(LARGE))
        try:
            yield result
        finally:
            thawed.set()
        assert frozen.result()


def test_it_has_its_timings_and_the_next_question_knows_of_it(service, client):
    with called_past_a_frozen_daemon(service, client, spinner(client)) as result:
        assert result["count"][0] == 1
        assert 0.5 < result.timings.kernel <= result.timings.total
        assert result.devices == [0]
    assert [kernel.count for kernel in client.stats().kernels] == [2]


@pytest.mark.parametrize("victim", ["worker", "daemon"])
def test_it_never_runs_again(service, client, victim):
    worker, spin = client.devices()[0].pid, spinner(client)
    with called_past_a_frozen_daemon(service, client, spin) as result:
        result["count"][:] = 7
        if victim == "worker":
            os.kill(worker, signal.SIGKILL)
            eventually(lambda: not is_running(worker))
        else:
            service.restart()
    assert spin(1, [0])["count"][0] == 1
    client.close()
    assert np.all(result["count"] == 7)


def test_a_failure_or_a_long_text_comes_through_the_scheduler(client):
    with looking_out(client), pytest.raises(gs.KernelFault, match="past the end of y"):
        saxpy_over(client, 9)(1, np.ones(9, "f4"), gs.out(8), 9)
    talk = client.kernel('__global__ void k(int n) { while (n--) printf("line\\n"); }')[1, 1]
    with looking_out(client):
        assert [talk(n).stdout for n in (1, 100)] == ["line\n", "line\n" * 100]


def test_a_client_that_leaves_on_it_spares_the_context(service, client):
    worker = client.devices()[0].pid
    spinner(client)(1, [0])
    contexts, leaver = children(worker), gs.connect(service.address)
    with called_past_a_frozen_daemon(service, leaver, spinner(leaver)):
        leaver.session.leave()
    assert spinner(client)(1, [0])["count"][0] == 1
    assert children(worker) == contexts


def test_calls_in_turn_from_two_clients_keep_within_a_quota_of_one(device):
    with Service(devices=[device], **{"quota.queued_jobs": 1}) as service, ExitStack() as stack:
        clients = [stack.enter_context(gs.connect(service.address)) for _ in range(2)]
        launches = [spinner(client) for client in clients]
        with looking_out(clients[0]), looking_out(clients[1]):
            assert all(launch(1, [0])["count"][0] == 1 for launch in launches * 300)
