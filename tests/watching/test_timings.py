"""A result's summary, the statistics and the trace."""

import json
import pickle
import re
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest

import gpusched as gs
from gpusched.daemon.histogram import Histogram
from support import INDEX, Service, floats, saxpy_over, spinner

PEEK = "__global__ void peek(const float* x, const float* few, float* y) { *y = *x + *few; }"
HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J"


@pytest.fixture
def fresh(device):
    with gs.local([device]) as client:
        yield client


def slices(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def test_a_copy_bound_result_names_the_array_to_keep(client):
    result = client.kernel(PEEK)[1, 1](np.ones(8 << 20, np.float32), floats(1), gs.out(1))
    timings, text = result.timings, str(result)
    share = 1 - timings.kernel / (timings.upload + timings.kernel + timings.download)
    assert f"{share:.0%} of this job was copying; keep x on the card with client.put." in text
    rate = float(re.search(r"upload .* 32.0 MiB at ([\d.]+) GB/s", text)[1])
    assert rate == pytest.approx((32 << 20) / timings.upload / 1e9, rel=0.01)
    assert str(pickle.loads(pickle.dumps(result))) == text


def test_a_compute_bound_result_says_so(client):
    assert "of this job was computing" in str(spinner(client)(50_000_000, gs.out(1)))


def test_a_notebook_gets_names_as_text(client):
    source = "template <class T> __global__ void b(T* out) { *out = 1; }"
    html = client.kernel(source, "b<float>")[1, 1](gs.out(1))._repr_html_()
    assert "b&lt;float&gt; took" in html
    assert html.count("<progress") == 4


def test_stats_agree_with_the_results(fresh):
    spin = spinner(fresh)
    times = sorted(spin(1_000_000 * (1 + i % 7), gs.out(1)).timings.kernel for i in range(101))
    list(saxpy_over(fresh, 1).map([{"a": 1}] * 300, x=floats(1), y=floats(1), n=1))
    stats = fresh.stats()
    by_kernel = {each.kernel: each for each in stats.kernels}
    assert {name: each.count for name, each in by_kernel.items()} == {"spin": 101, "saxpy": 300}
    assert by_kernel["spin"].median == pytest.approx(times[50], rel=0.012)
    assert by_kernel["spin"].p99 == pytest.approx(times[99], rel=0.012)
    assert by_kernel["spin"].computing == pytest.approx(sum(times))
    (seconds,) = stats.gpu_seconds.values()
    assert seconds == pytest.approx(sum(each.computing + each.copying for each in stats.kernels))


def test_a_histogram_stays_small_and_close():
    times, histogram = np.random.default_rng(1).lognormal(-7, 3, 100_000), Histogram()
    for seconds in times.tolist():
        histogram.add(seconds, 1)
    assert len(pickle.dumps(histogram)) < 10_000
    assert histogram.quantile(0.99) == pytest.approx(np.quantile(times, 0.99), rel=0.02)
    assert histogram.up_to(range(-9, -8))[0] == (2**-9, np.sum(times <= 2**-9))


def test_a_trace_puts_each_stage_when_it_happened(fresh, tmp_path):
    spin, windows = spinner(fresh).options(name=HOSTILE), []
    for _ in range(5):  # for longer than the clock keeps one anchor
        start = time.monotonic()
        result = spin(20_000_000, np.zeros(1, np.int32))
        windows.append((start, time.monotonic(), result.timings.kernel))
        time.sleep(0.4)
    events = slices(fresh.trace(tmp_path / "trace.json"))
    assert [event["name"] for event in events] == ["upload", "spin", "download"] * 5
    for (start, end, seconds), event in zip(windows, events[1::3], strict=True):
        assert start < event["ts"] / 1e6 < end - seconds
        assert event["dur"] == pytest.approx(seconds * 1e6, abs=1)
        assert event["args"]["name"] == HOSTILE
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(events[3:]))


def test_a_trace_has_every_page_once(fresh, tmp_path):
    saxpy = saxpy_over(fresh, 1)
    for _ in range(2100):
        saxpy(1, floats(1), floats(1), 1)
    assert [e["cat"] for e in slices(fresh.trace(tmp_path / "t"))].count("kernel") == 2100
    with pytest.raises(gs.Error, match="cannot be written"):
        fresh.trace(tmp_path / "no" / "folder")


@pytest.mark.gpu
def test_a_trace_shows_copies_overlapping_kernels(fresh, tmp_path):
    source = f"""__global__ void slow(float* x) {{
        {INDEX} float v = x[i]; for (int k = 0; k < 3000; k++) v = v * v + 0.1f; x[i] = v; }}"""
    items = [{"x": fresh.empty(8 << 20, np.float32)} for _ in range(12)]
    for _ in range(2):
        list(fresh.kernel(source).over(8 << 20).map(items))
    events = slices(fresh.trace(tmp_path / "trace.json"))
    kernels, uploads = ([e for e in events if e["cat"] == stage] for stage in ("kernel", "upload"))
    assert any(
        k["ts"] < u["ts"] + u["dur"] / 2 < k["ts"] + k["dur"] for k in kernels for u in uploads
    )
    kernels.sort(key=lambda event: event["ts"])  # these fill the card, so they take turns
    assert all(a["ts"] + a["dur"] < b["ts"] + 50 for a, b in pairwise(kernels[12:]))


def test_the_command_records_only_what_comes_next(device, tmp_path):
    with Service(devices=[device]) as service, gs.connect(service.address) as client:
        saxpy_over(client, 1)(1, floats(1), floats(1), 1)
        with ThreadPoolExecutor() as threads:
            done = threads.submit(service.command, "trace", tmp_path / "t.json", "--seconds", 2)
            spin = spinner(client)
            while not done.done():
                spin(10_000_000, gs.out(1))
    assert done.result().returncode == 0
    assert {event["args"]["kernel"] for event in slices(tmp_path / "t.json")} == {"spin"}
