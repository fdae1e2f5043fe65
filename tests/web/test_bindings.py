"""The workbench takes the bindings that other pipeline commands take."""

import os
import subprocess
import sys

from pipeline.helpers import make_pipeline, write_files
from playwright.sync_api import expect

from benchmarks.browser import visit


def test_the_pages_show_the_bindings_that_the_command_was_given(context, tmp_path):
    folder = make_pipeline(tmp_path / "ward", scripts={"a": "CREATE TABLE a AS FROM source.s"})
    write_files(tmp_path, {"extract/s.csv": "x\n1\n", "more/icu/wards.csv": "x\n1\n"})
    command = [
        sys.executable,
        "-m",
        "suture",
        "ui",
        "--pipeline",
        folder,
        "--source",
        "extract",
        "--source",
        "more",
        "--target",
        "o.duckdb",
    ]
    env = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env, cwd=tmp_path) as server:
        try:
            address = server.stdout.readline().split()[1]
            with context.new_page() as page:
                visit(page, address)
                visit(page, f"{address.partition('?')[0]}pipeline")
                expect(page.get_by_label("Source", exact=True)).to_have_value(f"{tmp_path}/extract | {tmp_path}/more")
                expect(page.get_by_label("Target", exact=True)).to_have_value(str(tmp_path / "o.duckdb"))
        finally:
            server.terminate()
