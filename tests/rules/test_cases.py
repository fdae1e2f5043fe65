"""Cases that are data: a folder of rules, inputs and what must come of them."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from rules.harness import Output, read

CASES = sorted(path for path in (Path(__file__).parents[1] / "cases").iterdir() if path.is_dir())
# For each case of the corpus, the files of carrot-transform's in which one of its known faults shows.
MISSING_DATE, PERSON_LOST_OR_REPEATED = {"condition_occurrence.tsv"}, {"person.tsv", "summary_mapstream.tsv"}
PEER_FAULTS = {
    "condition": MISSING_DATE,
    "covid_14June2021": MISSING_DATE,
    "covid_v1": MISSING_DATE | {"person.tsv"},
    "covid_v2": set(),
    "covid_v2_table_names": set(),
    "duplications": PERSON_LOST_OR_REPEATED,
    "floats": PERSON_LOST_OR_REPEATED,
    "integration_test1": PERSON_LOST_OR_REPEATED,
    "integration_test1_v2": PERSON_LOST_OR_REPEATED,
    "mapping_person": {"person.tsv"},
    "observe_smoking": set(),
}


def assert_has_rows(output, table, wanted):
    """The table has as many rows, in any order, with the values of the columns that each wanted row names."""
    written = output.rows(table)
    assert len(written) == len(wanted)
    for columns in {tuple(row) for row in wanted}:
        missing = Counter(tuple(row.values()) for row in wanted if tuple(row) == columns)
        assert not missing - Counter(tuple(row[column] for column in columns) for row in written)
    keys = [row[f"{table}_id"] for row in written if f"{table}_id" in row]
    assert len(set(keys)) == len(keys)


def mended_rows(expected, table):
    """carrot-transform's rows, with one row a person, no erased source value and every date derived."""
    rows = Output(expected).rows(table)
    if table == "person":
        people = {row["SOURCE_SUBJECT"]: {"person": row["SOURCE_SUBJECT"]} for row in read(expected / "person_ids.tsv")}
        for row in reversed(rows):
            people[row["person"]] = {k: v for k, v in row.items() if v or not k.endswith("_source_value")}
        return list(people.values())
    return [
        {k: v or (row.get(f"{k}time", "")[:10] if k.endswith("_date") else "") for k, v in row.items()} for row in rows
    ]


@pytest.mark.parametrize("folder", CASES, ids=lambda path: path.name)
def test_case(convert, folder):
    case = json.loads((folder / "case.json").read_text("utf-8"))
    tables = {"patients": None} | {path.stem: path.read_bytes() for path in (folder / "inputs").iterdir()}
    arguments = (folder / "rules.json", *case.get("options", ()))
    if "refuse" in case:
        said = convert.refused(*arguments, **tables).lower()
        assert [word for word in case["refuse"] if word.lower() not in said] == []
        return
    output = convert(*arguments, **tables)
    for table, rows in case["expect"].items():
        assert_has_rows(output, table, rows)
    if "rejected" in case:
        assert len(output.rejects) == case["rejected"]


@pytest.mark.parametrize("name", PEER_FAULTS)
def test_output_is_carrot_transforms_byte_for_byte_but_for_its_faults(convert, corpus, name):
    folder = corpus / "carrot" / name
    shutil.copytree(folder / "inputs", convert.inputs)
    output = convert(folder / "rules.json", patients=None)
    expected = {path.name: path.read_bytes() for path in (folder / "expected").iterdir()}
    assert {file for file in expected if (output.folder / file).read_bytes() != expected[file]} == PEER_FAULTS[name]
    for table in output.ledger["targets"]:
        wanted = mended_rows(folder / "expected", table)
        assert_has_rows(output, table, wanted)
        assert table == "person" or output.rows(table) == wanted


def test_every_case_of_the_corpus_is_run(corpus):
    assert {path.parent.name for path in corpus.glob("carrot/*/case.json")} == set(PEER_FAULTS)
