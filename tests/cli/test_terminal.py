import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from rules.harness import CONDITIONS, DIAGNOSES, Converter, invoke

import suture


def test_info():
    folder = Path(suture.__file__).resolve().parent
    said = [invoke("info", name).output.strip() for name in ("version", "install_folder", "data_folder")]
    assert said == [suture.__version__, str(folder), str(folder / "data")]
    assert invoke("-v").output.strip() == suture.__version__


def test_python_can_be_profiled():
    assert "function calls" in invoke("-cp", "info", "version").stderr


@pytest.mark.parametrize(
    "flags",
    [("-nc", "lots"), ("--format-level", "3"), ("--date-order", "uk"), ("--sep", "ab"), ("--max-rejected", "101")],
)
def test_wrong_usage_exits_with_2(flags):
    assert flags[0] in invoke("run", "map", "--rules", "rules.json", *flags, "inputs", status=2).output


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_progress_bar_is_drawn_only_on_a_terminal(tmp_path):
    command = [sys.executable, "-m", "suture", *Converter(tmp_path).prepare(CONDITIONS, diagnoses=DIAGNOSES)]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    screen, terminal = os.openpty()
    drawn = b""
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as run:
        os.close(terminal)
        # Linux ends a terminal's output with an error.
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                drawn += chunk
    os.close(screen)
    assert run.returncode == 0
    assert b"100%" in drawn
    assert b"Publishing" in drawn
