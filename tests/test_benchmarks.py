"""The benchmarks run, and their checks can fail. No test here looks at a time."""

import re
import sys

import pytest
from click.testing import CliRunner

from benchmarks import workload
from benchmarks.__main__ import main
from benchmarks.harness import Bench, BenchmarkError, Contender, Timing
from benchmarks.peers import handwritten_sql
from benchmarks.report import comparison
from benchmarks.suites.rules import check_counts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="the harness times commands with POSIX calls"),
]


def python(name, code, verify=lambda _: None):
    return Contender(name, lambda output: (sys.executable, "-S", "-c", code, output), verify)


def test_the_rules_suite_runs_and_its_results_are_right(tmp_path):
    result = CliRunner().invoke(main, ["rules", "--quick", "--folder", str(tmp_path)])
    assert result.exit_code == 0, result.output
    assert re.findall("^### (.*)", result.stdout, re.MULTILINE) == [
        "100 persons",
        "300 persons",
        "600 rules: many codes on few columns",
        "600 rules: many columns",
    ]


def test_the_extremes_suite_runs_and_its_results_are_right(tmp_path):
    result = CliRunner().invoke(main, ["extremes", "--quick", "--folder", str(tmp_path)])
    assert result.exit_code == 0, result.output
    assert len(re.findall("^### .*: (load|scan)$", result.stdout, re.MULTILINE)) == 4


def test_a_lost_row_is_noticed(tmp_path):
    folder, output = workload.cached(Bench(tmp_path), 20), tmp_path / "out"
    handwritten_sql.main(folder, output)
    check_counts(folder, output)
    drugs = output / "drug_exposure.tsv"
    drugs.write_text("".join(drugs.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(BenchmarkError, match="in drug_exposure"):
        check_counts(folder, output)


def test_contenders_are_warmed_up_then_take_turns_in_empty_folders(tmp_path):
    log, verified = tmp_path / "log", []
    code = (
        "import os, sys; assert not os.listdir(sys.argv[1]); os.mkdir(sys.argv[1] + '/x'); open({!r}, 'a').write({!r})"
    )
    timings = Bench(tmp_path, repeats=2).race(*(python(n, code.format(str(log), n), verified.append) for n in "ab"))
    assert log.read_text() == "ababab"
    assert [len(timing.runs) for timing in timings] == [2, 2]
    assert len(verified) == 2


def test_peak_memory_is_each_commands_own(tmp_path):
    hungry, idle = Bench(tmp_path, quick=True).race(python("hungry", "b'x' * 100_000_000"), python("idle", "pass"))
    assert idle.peak_bytes < 50e6 < 100e6 < hungry.peak_bytes


def test_a_failed_command_gives_no_time(tmp_path):
    with pytest.raises(BenchmarkError, match="status 1:\nbroken"):
        Bench(tmp_path).race(python("a", "raise SystemExit('broken')"))


def test_only_a_finished_folder_is_reused(tmp_path):
    bench, made = Bench(tmp_path), []
    with pytest.raises(ZeroDivisionError):
        bench.cached("data", lambda _: 1 / 0)
    assert bench.cached("data", made.append) == bench.cached("data", made.append)
    assert len(made) == 1


def test_medians_are_compared_with_the_peers():
    peer, ours = Timing("peer", [1, 2, 9], 0), Timing("ours", [3], 0)
    assert [row[-1] for row in comparison("", peer, ours).rows] == ["1.00x", "1.50x"]
