"""Scenarios and studies."""

import json
import os
import subprocess
import sys

import duckdb
import pytest
from models.building import refusal, with_model
from pipeline.helpers import contents, query, resume, rows, run, validate, write_files

import suture
from suture.pipeline.control import pipeline_status

pytestmark = pytest.mark.slow

HEAVY = """
    import pyarrow as pa, pyarrow.compute as pc
    def model(data: pa.Table, cutoff: float):
        return data.filter(pc.greater(data["weight"], cutoff)).select(["id"])
"""
COUNT = """
    import pyarrow as pa
    def count(data: pa.Table):
        return [{"n": len(data), "saw": " ".join(data.column_names)}]
"""
SETTINGS = {
    "parameters": {"cutoff": 0.0},
    "scenarios": {"low": {"cutoff": 50}, "high": {"cutoff": 80}, "none": {"cutoff": 100}},
    "studies": {"range": ["low", "high"]},
}
STUDY = [("range", "high", 3), ("range", "low", 1), ("range", "low", 3)]


def heavy(folder, source=HEAVY, outputs=None, inputs=None, **settings):
    files = {"count.py": COUNT, **settings.pop("files", {})}
    inputs = {"data": "source.people"} if inputs is None else inputs
    return with_model(folder, source, inputs, outputs, files=files, **SETTINGS | settings)


def counting(name, **reading):
    inputs = {"data": {"from": "model", **reading}}
    return {"name": name, "python": "count.py", "inputs": inputs, "outputs": {"n": f"target.{name}"}}


@pytest.mark.parametrize("target", ["target.duckdb", "target.sqlite", "tables"])
def test_each_scenario_keeps_its_rows_and_a_rerun_replaces_only_its_own(tmp_path, target):
    place = heavy(tmp_path) / target
    record = run(tmp_path, studies=["range"], target=place)
    assert [step.name for step in record.steps] == ["model [low]", "model [high]"]
    assert rows(place, "out") == STUDY
    (tmp_path / "source/people.csv").write_text("id,weight,born\n7,85,\n")
    run(tmp_path, scenarios=["default", "high", "none"], target=place)
    assert rows(place, "out") == [("default", "default", 7), ("range", "high", 7), *STUDY[1:]]
    assert [tuple(result)[2:] for result in suture.step_results("model", tmp_path, target=place)] == [
        ("default", "default", 1),
        ("default", "none", 0),
        ("range", "high", 1),
        ("range", "low", 2),
    ]


def test_later_steps_read_their_own_scenario_a_named_one_the_study_or_all(tmp_path):
    script = """CREATE TABLE target.joined AS SELECT scenarioname, value, count(*) AS n
        FROM target.out JOIN target.scenario_values USING (scenarioname) WHERE parameter = 'cutoff' GROUP BY ALL"""
    after = [counting("own"), counting("named", scenario="high"), counting("study", scope="study")]
    after += [counting("every", scope="model"), {"name": "join", "sql": "join.sql"}]
    heavy(tmp_path, after=after, files={"join.sql": script})
    assert validate(tmp_path, studies=["range"]).problems == []
    run(tmp_path, studies=["range"], scenarios=["default"])
    assert rows(tmp_path, "own", "scenarioname, n, saw") == [("default", 2, "id"), ("high", 1, "id"), ("low", 2, "id")]
    assert rows(tmp_path, "named") == [(1, "id")]
    assert rows(tmp_path, "study", "studyname, n") == [("default", 2), ("range", 3)]
    assert rows(tmp_path, "every") == [(5, "studyname scenarioname id")]
    assert rows(tmp_path, "joined") == [("default", "0.0", 2), ("high", "80.0", 1), ("low", "50.0", 2)]
    assert "step 'model' has not run for scenario 'none'" in str(refusal(tmp_path, steps=["own"], scenarios=["none"]))
    run(tmp_path, steps=["model", "own"], scenarios=["none"])
    assert rows(tmp_path, "own", "scenarioname, n") == [("default", 2), ("high", 1), ("low", 2), ("none", 0)]


COMPARE = "CREATE TABLE target.sizes AS SELECT scenarioname, count(*) AS n FROM target.out GROUP BY 1"
ADULTS = "CREATE TABLE target.adults AS SELECT * FROM source.people"
HEAVIER = "id,weight,born\n7,85,\n8,95,\n9,55,\n"


def compared(folder, **settings):
    """The model reads a table that a script makes, and a later script compares its scenarios."""
    files = {"adults.sql": ADULTS, "compare.sql": COMPARE, **settings.pop("files", {})}
    steps = {"before": [{"name": "adults", "sql": "adults.sql"}], "after": [{"name": "compare", "sql": "compare.sql"}]}
    return heavy(folder, inputs={"data": "target.adults"}, files=files, **steps, **settings)


def test_a_file_that_the_model_names_counts_unless_the_model_writes_it(tmp_path):
    source = """
    import pathlib, pyarrow as pa
    def model(data: pa.Table, cutoff: float):
        pathlib.Path("log.txt").write_text(str(cutoff))
        return data.slice(0, int((pathlib.Path("rates") / "rows.txt").read_text()))
    """
    run(
        compared(tmp_path, source=source, files={"models/rates/rows.txt": "1", "models/log.txt": ""}), studies=["range"]
    )
    run(compared(tmp_path, source=source, files={"models/rates/rows.txt": "1"}), scenarios=["low"])
    error = refusal(compared(tmp_path, source=source, files={"models/rates/rows.txt": "2"}), scenarios=["low"])
    assert "scenario 'high' in target.out, but the file models/rates/rows.txt has changed" in str(error)
    run(tmp_path, studies=["range"])
    assert rows(tmp_path, "sizes") == [("high", 2), ("low", 2)]


@pytest.mark.parametrize(
    ("file", "reading"),
    [
        ("models/rates_2024.csv", 'pyarrow.csv.read_csv("setar"[::-1] + f"_{year}.csv")["n"][0].as_py()'),
        ("data/rates_2024.csv", """duckdb.sql(f"SELECT n FROM '../data/rates_{year}.csv'").fetchall()[0][0]"""),
        ("../rates/2024.csv", 'pandas.read_csv(json.load(open("where.json"))["rates"] + f"/{year}.csv").n[0]'),
    ],
)
def test_a_file_whose_name_is_computed_counts_and_unrelated_files_do_not(tmp_path, file, reading):
    library = reading.partition(".read_csv")[0].partition(".sql")[0]
    source = f"""
    import json, time, pyarrow as pa, {library}
    def model(data: pa.Table, cutoff: float, year: int = 2024):
        open(f"trace_{{cutoff}}.txt", "w").write(str(time.time_ns()))
        return data.slice(0, {reading})
    """
    folder, files = tmp_path / "pipeline", {file: "n\n1\n", "models/where.json": '{"rates": "../../rates"}'}
    run(compared(folder, source=source, files=files), studies=["range"])
    unrelated = {"README.md": "New", "models/README.txt": "New", "compare.sql": f"{COMPARE} -- new", "saved.csv": "a"}
    write_files(folder, files | unrelated)
    run(folder, scenarios=["low"])
    write_files(folder, {file: "n\n2\n"})
    assert f"{file.removeprefix('..')} has changed since they were made" in str(refusal(folder, scenarios=["low"]))


def test_resume_runs_a_model_again_only_if_a_file_that_it_may_read_is_added_edited_or_removed(tmp_path):
    source = """
    import glob
    def model():
        return [{"n": sum(int(open(name).read()) for name in glob.glob("*.txt"))}]
    """
    files = {"models/a.txt": "1", "stop.sql": "SELECT error('stop')"}
    with_model(tmp_path, source, {}, files=files, after=[{"name": "stop", "sql": "stop.sql"}])
    refusal(tmp_path)
    for edit, words in (
        (lambda: write_files(tmp_path, {"README.md": "New"}), None),
        (lambda: write_files(tmp_path, {"models/b.txt": "20"}), "the file models/b.txt has changed"),
        (lambda: (tmp_path / "models/a.txt").unlink(), "the list of files that the model may read has changed"),
    ):
        edit()
        with pytest.raises(suture.SutureError, match="stop"):
            resume(tmp_path)
        notes = " ".join(suture.Pipeline(tmp_path).status()[0].notes)
        assert words in notes if words else "changed" not in notes
    write_files(tmp_path, {"models/b.txt": "30", "stop.sql": "SELECT 1"})
    resume(tmp_path)
    assert rows(tmp_path, "out") == [(30,)]


def test_results_are_compared_only_if_they_were_made_from_the_same_things(tmp_path):
    run(compared(tmp_path), studies=["range"])
    high = SETTINGS["scenarios"] | {"high": {"cutoff": 10}}
    for changed, words in (
        ({"files": {"source/people.csv": HEAVIER}}, "target.adults has changed"),
        ({"files": {"adults.sql": f"{ADULTS} WHERE id > 1"}}, "target.adults has changed"),
        ({"source": HEAVY.replace("greater", "less")}, "step 'model' or its model has changed"),
        ({"scenarios": high}, "the value of $cutoff has changed"),
        ({"studies": {"range": ["low"]}}, "its study has changed"),
    ):
        error = refusal(compared(tmp_path, **changed), scenarios=["low"])
        assert f"step 'compare' would use the results of scenario 'high' in target.out, but {words}" in str(error)
        assert "suture pipeline run --scenario low --scenario high --pipeline" in error.epilogue
    # None of these changes what the other scenarios would give.
    run(compared(tmp_path, files={"adults.sql": f"{ADULTS} -- all"}), parameters={"cutoff": 70})
    assert rows(tmp_path, "sizes") == [("default", 1), ("high", 1), ("low", 2)]
    compared(tmp_path, files={"source/people.csv": HEAVIER})
    run(tmp_path, scenarios=["low", "high"], drop_results=["default"])
    run(tmp_path, steps=["compare"])
    assert rows(tmp_path, "sizes") == [("high", 2), ("low", 3)]
    assert rows(tmp_path, "scenario_values", "scenarioname") == [("high",), ("low",)]


def test_a_baseline_stays_old_and_a_removed_scenario_is_never_counted(tmp_path):
    run(compared(tmp_path), studies=["range"])
    run(compared(tmp_path, files={"source/people.csv": HEAVIER}, baselines=["high"]), scenarios=["low"])
    assert rows(tmp_path, "sizes") == [("high", 1), ("low", 3)]
    error = refusal(compared(tmp_path, scenarios={"low": {"cutoff": 50}}, studies={}), scenarios=["low"])
    assert "'high' in target.out, but pipeline.yaml no longer has that scenario" in str(error)
    assert "run --scenario low --drop-results high --pipeline" in error.epilogue
    assert "hihg names no results" in str(refusal(tmp_path, scenarios=["low"], drop_results=["hihg"]))
    run(tmp_path, scenarios=["low"], drop_results=["high"])
    assert rows(tmp_path, "sizes") == [("low", 2)]
    assert [result.scenario for result in suture.step_results("model", tmp_path)] == ["low"]


def test_a_model_is_refused_only_for_the_results_that_lie_behind_its_inputs(tmp_path):
    study = counting("study", scope="study") | {"inputs": {"data": {"from": "own", "scope": "study"}}}
    run(heavy(tmp_path, after=[counting("own"), study]), studies=["range"])
    (tmp_path / "source/people.csv").write_text(HEAVIER)
    run(tmp_path, scenarios=["none"])
    assert rows(tmp_path, "own", "scenarioname, n") == [("high", 1), ("low", 2), ("none", 0)]
    error = refusal(tmp_path, scenarios=["low"])
    assert "step 'study' would use the results of scenario 'high' in target.out, but source.people has" in str(error)


def test_a_history_may_be_old_and_a_dropped_table_starts_from_nothing(tmp_path):
    outputs = {"out": {"into": "target.out", "style": "append"}}
    run(compared(tmp_path, outputs=outputs), studies=["range"])
    compared(tmp_path, outputs=outputs, files={"source/people.csv": HEAVIER})
    for scenario in ("low", "high", "low"):
        run(tmp_path, scenarios=[scenario])
    assert rows(tmp_path, "sizes") == [("high", 3), ("low", 5)]
    with duckdb.connect(tmp_path / "target.duckdb") as target:
        target.execute("DROP TABLE out")
    run(tmp_path, scenarios=["low"])
    assert [result[3:] for result in suture.step_results("model", tmp_path)] == [("low", 3)]


def test_results_with_no_record_as_from_an_earlier_release_are_kept_but_not_compared(tmp_path):
    place = compared(tmp_path) / "tables"
    run(tmp_path, studies=["range"], target=place)
    state = json.loads((place / "suture.json").read_text())
    for stored in state["pipelines"].values():
        del stored["scenario_results"]
    (place / "suture.json").write_text(json.dumps(state))
    assert "'high' in target.out, but Suture has no record" in str(refusal(tmp_path, scenarios=["low"], target=place))
    run(compared(tmp_path, baselines=["range"]), scenarios=["low"], target=place)
    assert rows(place, "out") == STUDY


def test_a_standardise_step_cannot_convert_every_scenarios_rows(tmp_path):
    events = {"from": "target.out", "code": "id", "vocabulary": "Ours", "person": "id", "start": "id"}
    step = {"name": "events", "standardise": events | {"default_table": "observation"}}
    assert "would convert them all" in str(refusal(heavy(tmp_path, after=[step], cdm="5.4")))


def test_get_results_follows_the_scope(tmp_path):
    source = '''
        from akumen_api import get_results
        def akumen(data, scope, **kwargs):
            """
            - Input: data [scenario]
            - Input: scope [string]
            - Output: copy [tabular]
            """
            return {"copy": get_results(data, "out", scope)}
    '''
    after = [
        {
            "name": f"by_{s}",
            "python": "a.py",
            "inputs": {"data": "model", "scope": s},
            "outputs": {"copy": f"target.{s}"},
        }
        for s in ("scenario", "study", "model")
    ]
    run(heavy(tmp_path, after=after, files={"a.py": source}), studies=["range"])
    assert [rows(tmp_path, table) for table in ("scenario", "study", "model")] == [STUDY] * 3


def test_append_and_upsert_match_rows_within_a_scenario(tmp_path):
    source = "def model(cutoff: float, v: int): return dict.fromkeys('au', [{'k': 1, 'v': v}])"
    outputs = {"a": {"into": "target.a", "style": "append"}, "u": {"into": "target.u", "style": "upsert", "key": "k"}}
    heavy(tmp_path, source, outputs, {}, parameters={"cutoff": 0.0, "v": 1})
    run(tmp_path, studies=["range"])
    for _ in range(2):
        run(tmp_path, scenarios=["low"], parameters={"v": 2})
    assert rows(tmp_path, "a", "scenarioname, v") == [("high", 1), ("low", 1), ("low", 2)]
    assert rows(tmp_path, "u", "scenarioname, v") == [("high", 1), ("low", 2)]


def test_columns_grow_to_take_every_scenario(tmp_path):
    source = """
        def model(cutoff: float):
            if cutoff == 0:
                return []
            return [{50: {"x": 1, "y": None}, 80: {"x": 1.5, "y": 2, "z": "new"}, 100: {"x": 3, "y": None}}[cutoff]]
    """
    heavy(tmp_path, source, inputs={})
    for _ in range(2):
        run(tmp_path, studies=["range", "default"])
        assert rows(tmp_path, "out", "x, y, z") == [(1, None, None), (1.5, 2, "new"), (3, None, None)]


def test_a_study_that_was_killed_goes_on_from_the_scenario_that_it_was_in(tmp_path):
    source = f"""{HEAVY}
    def watched(data: pa.Table, cutoff: float):
        import os
        with open("calls.log", "a") as calls:
            print(cutoff, file=calls)
        if cutoff == 80 and os.getenv("KILL_SUTURE"):
            os.kill(os.getppid(), 9)
        return model(data, cutoff)
    """
    step = {"function": "watched", "environment": ["KILL_SUTURE"]}
    killed, calm = (heavy(tmp_path / name, source, step=step) for name in ("killed", "calm"))
    command = [sys.executable, "-m", "suture", "pipeline", "run", "--study", "range"]
    subprocess.run(command, cwd=killed, env=os.environ | {"KILL_SUTURE": "yes"})
    assert pipeline_status(killed)[0].status == "interrupted"
    assert not (killed / "target.duckdb").exists()
    resume(killed)
    assert (killed / "models/calls.log").read_text().split() == ["50.0", "80.0", "80.0"]
    run(calm, studies=["range"])
    assert contents(killed) == contents(calm)
    assert query(killed, "SELECT count(*) FROM out") == [(3,)]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("CREATE TABLE target.t AS SELECT $cutoff AS c", "cannot use $cutoff"),
        ("CREATE TABLE target.t AS SELECT count(*) FROM target.out", "would mix them"),
        ("UPDATE target.out SET id = id + 1 WHERE scenarioname = 'low'", "which 'model' keeps by scenario"),
    ],
)
def test_a_script_cannot_mix_or_lose_scenarios(tmp_path, script, words):
    assert words in str(refusal(heavy(tmp_path, after=[{"name": "s", "sql": "s.sql"}], files={"s.sql": script})))


@pytest.mark.parametrize(
    ("settings", "options", "words"),
    [
        ({}, {"scenarios": ["hihg"]}, "no scenario 'hihg'. Did you mean 'high'?"),
        ({}, {"studies": ["other"]}, "There are: range."),
        ({}, {"studies": ["range"], "parameters": {"cutoff": 1}}, "would mislabel its results"),
        ({"studies": {"a": ["low"], "b": ["low"]}}, {}, "in the study 'a' already"),
        ({"baselines": ["hihg"]}, {}, "no scenario or study 'hihg'"),
        ({"studies": {"a": []}}, {}, "has no scenario"),
        ({"studies": {}, "scenarios": {"a": {"cutof": 1}}}, {}, "no parameter 'cutof'"),
        ({"studies": {}, "scenarios": {"a": {"cutoff": "x"}}}, {}, "takes a number"),
        ({"studies": {}, "scenarios": {"Default": {}}}, {}, "a run that names none"),
        ({"studies": {}, "scenarios": {"../a": {}}}, {}, "cannot be a scenario's name"),
        ({"inputs": {"data": "source.people", "cutoff": 1}}, {"scenarios": ["low"]}, "no model takes a parameter"),
        ({"source": "def model(cutoff: float): return [{'ScenarioName': 'x'}]", "inputs": {}}, {}, "Rename it"),
    ],
)
def test_what_is_refused(tmp_path, settings, options, words):
    assert words in str(refusal(heavy(tmp_path, **settings), **options))
