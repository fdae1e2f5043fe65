import json
from collections import Counter
from random import Random

import duckdb
import pyarrow as pa
import pytest
from pyarrow import parquet
from rules.harness import ASTHMA, CONDITIONS, Converter, block, condition, invoke, rules

TABLE = "id,empty,note\n" + "".join(f"{n:03},,a|{n}\n" for n in range(20))


@pytest.fixture
def file(tmp_path):
    return Converter(tmp_path).file


def shown(*arguments, status=0):
    return json.loads(invoke("display", *arguments, status=status).stdout)


def test_a_table_is_printed_in_aligned_columns(file):
    printed = invoke("display", "dataframe", file("t.csv", TABLE), "--head", "2", "--drop-na").output
    assert printed == "id   note\n000  a|0\n001  a|1\n"


def test_a_sample_is_repeatable_and_in_file_order(file):
    arguments = (
        "dataframe",
        file("t.csv", TABLE),
        "--sample",
        "5",
        "--drop-col",
        "NOTE",
        "--drop-col",
        "empty",
        "--json",
    )
    rows = shown(*arguments)["rows"]
    assert rows == sorted(rows) == shown(*arguments)["rows"] != [[f"{n:03}"] for n in range(5)]
    assert [len(row) for row in rows] == [1] * 5


def test_markup_and_control_characters_stay_text(file):
    path = file("t.csv", "id,note\n007,a|b_c\x1b[2J\n")
    assert r"| 007  | a\|b_c\x1b[2J |" in invoke("display", "dataframe", path, "--markdown").output
    assert r"a|b\_c" in invoke("display", "dataframe", path, "--latex").output
    assert r"a|b_c\x1b[2J" in invoke("display", "dataframe", path).output


def test_ragged_lines_and_unknown_columns_are_named(file):
    path = file("t.csv", "id:note\n1:a\n2\n")
    assert shown("dataframe", path, "--sep", ":", "--json")["notes"] == [
        "Line 3 is not shown: ragged row: too few fields."
    ]
    assert (
        "Did you mean 'note'?"
        in invoke("display", "dataframe", path, "--sep", ":", "--drop-col", "noet", status=1).output
    )
    assert "no such file" in invoke("display", "dataframe", path.with_name("absent.csv"), status=1).output


def test_diff_ignores_order_and_format_but_counts_repeats(file):
    first = file("a.csv", "id,x\n1,a\n2,b\n2,b\n")
    assert "same rows" in invoke("display", "diff", first, file("b.tsv", "X\tid\nb\t2\na\t1\nb\t2\n")).output
    second = file("c.csv", "id,x\n2,b\n1,a\n3,c\n")
    rows = [[str(first), 3, "2", "b"], [str(second), 4, "3", "c"]]
    assert shown("diff", first, second, "--json", status=1)["rows"] == rows
    assert shown("diff", first, second, "--json", "-n", "1", status=1)["rows"] == rows[:1]
    assert "has the columns y" in invoke("display", "diff", first, file("d.csv", "id,x,y\n"), status=1).output


@pytest.mark.parametrize("command", [("json",), ("rules", "json")])
def test_rules_are_printed_and_their_sources_listed(file, command):
    both = rules(
        observation={"labs.csv": block("seen", ["observation_datetime"], kg={"*": {"observation_concept_id": [1]}})}
    )
    path = file("rules.json", both)
    assert shown(*command, path) == both
    assert shown(*command, path, "--list-tables") == ["patients.csv", "labs.csv"]
    assert shown(*command, path, "--list-fields") == {
        "patients.csv": ["id", "born", "sex"],
        "labs.csv": ["id", "seen", "kg"],
    }


def test_delta_flatten_and_dag(file):
    old, new = file("old.json", CONDITIONS), file("new.json", rules(condition_occurrence=[condition(), condition(9)]))
    assert shown("rules", "delta", old, new)["cdm"] == {
        "condition_occurrence": {"condition_occurrence 2": condition(9)}
    }
    assert ["condition_concept_id", "diagnoses.csv", "code", "asthma", str(ASTHMA)] in [
        row[2:] for row in shown("rules", "flatten", old, "--json")["rows"]
    ]
    assert '"patients.csv: sex" -> "person.gender_concept_id";' in invoke("display", "rules", "dag", old).output


def test_the_cdm():
    rows = shown("cdm", "table", "Measurement", "--cdm", "5.4", "--json")["rows"]
    assert rows[:2] == [
        ["measurement_id", "integer", "yes", "primary"],
        ["person_id", "integer", "yes", "person.person_id"],
    ]
    assert rows[-1][0] == "meas_event_field_concept_id"
    assert ["person", "cdm", 18] in shown("cdm", "tables", "--json")["rows"]
    assert "Did you mean 'person'?" in invoke("display", "cdm", "table", "persons", status=1).output


def test_a_folder_of_parts_is_shown_and_compared_as_one_table(file, tmp_path):
    (parts := tmp_path / "beds").mkdir()
    for n in (10, 2):
        parquet.write_table(pa.table({"bed": [n]}), parts / f"part-{n}.parquet")
    assert shown("dataframe", parts, "--json")["rows"] == [["2"], ["10"]]
    assert shown("diff", parts, file("t.csv", "bed\n2\n"), "--json", status=1)["rows"] == [[str(parts), 2, "10"]]
    assert "Name one of its files" in invoke("display", "dataframe", tmp_path, status=1).output


def test_a_database_is_not_taken_for_text(tmp_path):
    duckdb.connect(tmp_path / "omop.duckdb").close()
    assert "it is a database" in invoke("display", "dataframe", tmp_path / "omop.duckdb", status=1).output


@pytest.mark.parametrize("seed", range(3))
def test_diff_gives_the_surplus_copies_of_each_row(file, seed):
    random = Random(seed)
    tables = [[(random.choice("ab"), random.choice(["x", "y", ""])) for _ in range(20)] for _ in range(2)]
    paths = [file(f"{n}.csv", "id,x\n" + "".join(f"{a},{b}\n" for a, b in rows)) for n, rows in enumerate(tables)]
    found = shown("diff", *paths, "--json", status=1)["rows"]
    for path, rows, others in zip(paths, tables, reversed(tables), strict=True):
        assert Counter((a, b or "") for side, _, a, b in found if side == str(path)) == Counter(rows) - Counter(others)


def test_more_rows_than_fit_the_memory_limit_are_refused(file):
    wide = file("wide.csv", ",".join(f"c{n}" for n in range(100)) + "\n" + ("1," * 99 + "1\n") * 5000)
    limit = "--memory-limit", "256MB"
    assert "Give fewer rows with --head" in invoke("display", "dataframe", wide, *limit, status=1).output
    assert len(shown("dataframe", wide, "--sample", "2", "--json", *limit)["rows"]) == 2
