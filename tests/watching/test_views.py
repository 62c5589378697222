"""`gpusched top` in a terminal, and the dashboard in a browser."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

import gpusched as gs
from gpusched_cli.dashboard.server import Dashboard
from support import Service, children, eventually, http_get

COMMAND = [sys.executable, "-m", "gpusched_cli"]
SHOWN = "<img src=x onerror=document.title=1>[red]"


@contextmanager
def dashboard(service):
    words = [*COMMAND, "dashboard", "--address", service.address]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


def test_top_redraws_in_a_terminal_and_shows_names_as_text(eventful):
    ours, theirs = pty.openpty()
    words, seen = [*COMMAND, "top", "--address", eventful.address], b""
    environment = os.environ | {"COLUMNS": "200", "LINES": "40", "TERM": "xterm"}
    process = subprocess.Popen(words, stdout=theirs, env=environment)
    os.close(theirs)  # so that reading fails if it has crashed
    while seen.count(b"GPU-TIME") < 3:
        seen += os.read(ours, 1 << 16)
    process.send_signal(signal.SIGINT)
    while b"\x1b[?1049l" not in seen:  # it gives the screen back
        seen += os.read(ours, 1 << 16)
    assert process.wait() == 0
    assert f"{SHOWN}\\x1b[2J  spin    running" in seen.decode()
    assert b"KernelFault" in seen


def test_top_prints_once_into_a_pipe(eventful):
    done = eventful.command("top")
    assert done.stdout.count("GPU-TIME") == 1
    assert "\x1b" not in done.stdout
    (fault,) = json.loads(eventful.command("top", "--json").stdout)["faults"]
    assert fault["kind"] == "KernelFault"


@pytest.mark.gpu
def test_sensors_tell_our_contexts_from_other_programs(eventful):
    code = "import gpusched_worker.cuda.cards as c; c.open_card('0'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", code], **pipes) as other,
        gs.connect(eventful.address) as client,
    ):
        other.stdout.readline()
        eventually(lambda: client.activity().sensors[0].use > 50)
        eventually(lambda: other.pid in {each.pid for each in client.activity().sensors[0].others})
        (sensors,), worker = client.activity().sensors, client.devices()[0].pid
        other.stdin.write(b"\n")
    assert 10 < sensors.temperature < 100
    assert 10 < sensors.power < 1.2 * sensors.power_limit
    assert 0 < sensors.used < sensors.memory
    pids = {program.pid for program in sensors.others}
    assert pids.isdisjoint(children(worker))


def test_the_dashboard_needs_its_token(eventful):
    with dashboard(eventful) as url:
        origin = url.rsplit("/", 2)[0]
        assert origin.startswith("http://127.0.0.1:")
        for path in ("/", "/data", "/wrong/data", "/%C3%A9/", "//data"):
            assert http_get(origin + path)[0] == 403
        assert [http_get(url + name)[0] for name in ("", "data", "server.py")] == [200, 200, 404]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_shows_names_as_text_and_draws_a_timeline(eventful, browser, scheme):
    page, requests, problems = browser.new_page(color_scheme=scheme), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    with dashboard(eventful) as url:
        page.goto(url)
        page.locator("#faults td").first.wait_for()
        assert SHOWN in page.inner_text("#jobs")
        assert SHOWN in page.inner_text("#faults")
        assert "ready" in page.inner_text("#devices")
        box = page.locator("canvas").bounding_box()
        page.mouse.move(box["x"] + box["width"] - 1, box["y"] + 10)
        assert f"saxpy ({SHOWN}" in page.inner_text("#detail")
        red = page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
        assert (red < 128) == (scheme == "dark")
        assert (page.title(), page.locator("img").count(), problems) == ("gpusched", 0, [])
        assert all(request.startswith(url) for request in requests)
    page.close()


def test_the_page_says_when_the_daemon_has_gone_and_recovers(device, browser):
    page = browser.new_page()
    with Service(devices=[device]) as service, dashboard(service) as url:
        page.goto(url)
        page.get_by_text("Live").wait_for()
        service.kill()
        page.locator("body.stale").wait_for()
        page.dblclick("#pause")
        assert page.inner_text("#connection") != "Live"
        service.restart()
        page.get_by_text("Live").wait_for()
        assert "ready" in page.inner_text("#devices")


def test_the_dashboard_outlasts_a_daemon_that_stays_away():
    with Service(devices=["cpu"]) as service:
        client = gs.connect(service.address, reconnect_seconds=0)
        with Dashboard(client, 0) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            service.kill()
            assert http_get(server.url + "data")[0] == 503
            service.restart()
            assert http_get(server.url + "data")[0] == 200
            server.shutdown()
