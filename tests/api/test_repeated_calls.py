"""A small call that keeps repeating runs as a graph, which must change nothing that users see."""

import time

import numpy as np
import pytest

import gpusched as gs
from support import SAXPY, floats

OFTEN = 100
OBEY = """
__global__ void obey(const long long* orders, int* y) {
    for (long long left = orders[0], last = clock64(), now; left > 0; last = now)
        if ((now = clock64()) > last) left -= min(now - last, 20000000LL);
    if (orders[1] < 0) __trap();
    y[orders[1]] = 7;
}"""


@pytest.fixture
def obey(client):
    launch = client.kernel(OBEY)[1, 1].options(device=0)

    def call(ticks=0, index=0):
        return launch(np.array([ticks, index]), gs.out(4))

    for _ in range(OFTEN):
        call()
    return call


def test_each_repeat_has_its_own_contents_scalars_grid_and_kernel(client):
    add, subtract = client.kernel(SAXPY), client.kernel(SAXPY.replace("+=", "-="))
    kinds = [(add[1, 3], 2, [2, 2, 2]), (add[1, 3], 5, [5, 5, 5]), (add[1, 2], 2, [2, 2, 0])]
    for index in range(OFTEN):
        for launch, a, factors in (*kinds, (subtract[1, 3], 2, [-2, -2, -2])):
            x, y = floats(index, 1, -index), floats(1, index, 3)
            expected = y + factors * x
            launch(a, x, y, 3)
            assert (y == expected).all()


def test_an_output_starts_as_zeros_each_time(obey):
    for index in (0, 3, 1, 2):
        assert obey(index=index)["y"].tolist() == [7 * (each == index) for each in range(4)]


def test_a_repeat_that_takes_longer_is_awaited_and_timed(obey):
    before = time.monotonic()
    result = obey(ticks=100_000_000, index=2)
    assert 0.03 < result.timings.kernel < time.monotonic() - before
    assert result["y"][2] == 7
    assert min(obey().timings.kernel for _ in range(5)) < 0.03


@pytest.mark.parametrize(("index", "words"), [(4, "obey wrote past the end of y"), (-1, "obey")])
def test_a_fault_in_one_repeat_is_reported_once(obey, index, words):
    with pytest.raises(gs.KernelFault, match=words):
        obey(index=index)
    assert all(obey()["y"][0] == 7 for _ in range(OFTEN))
