"""One workbench and one browser for all the tests here. Each test fills the workbench's folder anew."""

import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect
from web.relay import Relay

import suture
from benchmarks.browser import chromium, workbench
from suture.pipeline.control import stop_pipeline

VIEWPORT = {"width": 1280, "height": 800}
CUT_OFF = re.compile(
    "net::ERR_|Failed to fetch dynamically imported module|WebSocket (connection to|is already in CLOS)"
)
"""What the browser logs when the relay cuts its connection."""
_browser, _contexts = ExitStack(), []


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Sends the tests that use the workbench to one worker, so that it starts only once."""
    for item in items:
        if "served" in item.fixturenames and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("workbench"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    """Closes the browser before any other folder's test, because Playwright keeps an event loop in this thread."""
    try:
        return (yield)
    finally:
        if not (nextitem and nextitem.path.is_relative_to(Path(__file__).parent)):
            _browser.close()


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workbench") / "ward"
    folder.mkdir()
    with workbench(folder) as address:
        yield folder, address


@pytest.fixture
def folder(served):
    folder, _ = served
    yield folder
    with suppress(suture.SutureError):
        stop_pipeline(folder)
    shutil.rmtree(folder)
    folder.mkdir()


@pytest.fixture
def write(folder):
    def write(files):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, "utf-8")

    return write


@pytest.fixture
def terminal(folder):
    """Starts a run as a terminal would."""
    started = []

    def run():
        command = [sys.executable, "-m", "suture", "pipeline", "run", "--pipeline", folder]
        started.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))

    yield run
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def relay(served):
    """A way to the workbench that can be slowed and cut. Use it as in `visit(page, f"{relay.url}/scripts")`."""
    with Relay(urlsplit(served[1]).port) as relay:
        yield relay


@pytest.fixture
def context(served):
    if not shutil.which("chromium"):
        pytest.skip("Chromium is absent; .ci/install-servers installs it")
    if not _contexts:
        _, address = served
        expect.set_options(timeout=60_000)
        browser = _browser.enter_context(chromium())
        _contexts.append(browser.new_context(viewport=VIEWPORT, base_url=address.partition("/?")[0]))
        _browser.callback(_contexts.clear)
        _contexts[0].set_default_timeout(60_000)
        _contexts[0].request.get(address, max_redirects=0)
    return _contexts[0]


@pytest.fixture
def page(request, context, served, folder):
    """Any test fails if a request leaves the workbench, or if a page's script fails or is refused."""
    asked, errors = [], []
    relay = request.getfixturevalue("relay") if "relay" in request.fixturenames else None
    with context.new_page() as page:
        page.on("request", lambda request: asked.append(request.url))
        page.on("websocket", lambda socket: asked.append(socket.url))
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("console", lambda said: said.type == "error" and errors.append(said.text))
        yield page
    hosts = {urlsplit(url).netloc for url in asked if not url.startswith(("blob:", "data:"))}
    assert hosts
    assert hosts <= {urlsplit(url).netloc for url in (served[1], relay and relay.url) if url}
    assert [error for error in errors if not (relay and CUT_OFF.search(error))] == []
