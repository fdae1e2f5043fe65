"""A workbench as a user starts it, and a browser that keeps to itself."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic")


@contextmanager
def workbench(folder: Path) -> Iterator[str]:
    """Gives its address, with the token."""
    command = [sys.executable, "-m", "suture", "ui", "--pipeline", folder]
    # NiceGUI changes its ways where it finds pytest's variable.
    env = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as server:
        try:
            yield server.stdout.readline().split()[1]
        finally:
            server.terminate()


@contextmanager
def chromium() -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)


def visit(page: Any, address: str) -> None:
    """Returns once the page is live and nothing on it is loading."""
    page.goto(address)
    page.wait_for_function(
        "window.did_handshake && document.querySelector('h1') && !document.querySelector('.loading')"
    )
