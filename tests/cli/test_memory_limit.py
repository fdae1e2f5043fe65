"""Every command that reads data takes --memory-limit, and each DuckDB that it opens is given a part of that."""

import os
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest
from click.testing import CliRunner

import suture
from suture.cli.root import suture as command
from suture.core.limits import memory_for_children, resources
from tools.command_reference import contexts

READING_NO_DATA = """
    pipeline export, pipeline import, pipeline pause, pipeline prepare, pipeline rollback, pipeline schema,
    pipeline status, pipeline stop, vocab fetch-model, display cdm table, display cdm tables, display json,
    display rules dag, display rules delta, display rules flatten, display rules json,
    info data_folder, info install_folder, info version"""


def test_only_commands_that_read_no_data_lack_the_option():
    lacking = {
        context.command_path.removeprefix("suture ")
        for context in contexts()
        if not hasattr(context.command, "commands")
        and not any("--memory-limit" in parameter.opts for parameter in context.command.params)
    }
    assert lacking == {name.strip() for name in READING_NO_DATA.split(",")}


@pytest.fixture
def limits_given(monkeypatch):
    """The memory limit of each DuckDB that is opened, in bytes."""
    connect, found = duckdb.connect, []

    def watched(*arguments, config):
        found.append(int(config.get("memory_limit", "0B").removesuffix("B")))
        return connect(*arguments, config=config)

    monkeypatch.setattr(duckdb, "connect", watched)
    return found


def test_the_limit_reaches_every_duckdb_of_a_command(tmp_path, monkeypatch, limits_given):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "extract").mkdir()
    (tmp_path / "extract" / "beds.csv").write_text("bed,ward\n1,north\n")

    def keeps_to_the_limit(words):
        limits_given.clear()
        done = CliRunner().invoke(command, [*words.split(), "--memory-limit", "500MB"], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return limits_given and all(0 < limit < 500e6 for limit in limits_given)

    assert keeps_to_the_limit("pipeline init . --source extract --target out.duckdb")
    (tmp_path / "pipeline.yaml").write_text("format: 1\nname: beds\nsteps:\n  - {name: beds, sql: beds.sql}\n")
    (tmp_path / "beds.sql").write_text("CREATE TABLE target.beds AS SELECT * FROM source.beds")
    for words in ("pipeline validate", "pipeline run", "pipeline plan", "trace beds bed=1", "scan out.duckdb"):
        assert keeps_to_the_limit(words), words
    assert resources().memory is None

    limits_given.clear()
    suture.Pipeline(memory_limit="500MB").ledger()
    assert limits_given and all(limits_given)


def test_the_smaller_of_two_limits_holds_and_the_variable_is_only_a_default(monkeypatch):
    monkeypatch.setenv("SUTURE_MEMORY_LIMIT", "300MB")
    assert resources() == (300e6, None)
    with suture.resource_limits("1GiB", threads=2), suture.resource_limits("2GB"):
        assert resources() == (2**30, 2)
    with suture.resource_limits("1GB"), ThreadPoolExecutor(1) as other_work:
        assert other_work.submit(resources).result() == (300e6, None)
        os.environ.update(memory_for_children())
    assert resources() == (1e9, None)


def test_a_limit_that_is_too_small_is_refused_before_anything_is_done(tmp_path):
    done = CliRunner().invoke(command, ["demo", str(tmp_path / "demo"), "--memory-limit", "10MB"])
    assert done.exit_code == 1 and "'10MB' is not a usable memory limit" in done.output
    assert not (tmp_path / "demo").exists()
