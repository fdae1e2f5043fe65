"""Every engine gives DuckDB's rows, ids, ledger and lists."""

import json

import pytest
from rules.test_cases import CASES, PEER_FAULTS

from suture.package import DATA_FOLDER

RULES = {"cdm": "5.3", "steps": [{"name": "rules", "rules": "rules.json"}]}


def test_the_sample(on_both):
    rules = (DATA_FOLDER / "test" / "rules" / "v2.json").read_bytes()
    outcome = on_both(RULES, {"rules.json": rules}, source=DATA_FOLDER / "test" / "inputs")
    assert outcome.tables["person"] and outcome.lists


@pytest.mark.parametrize("name", PEER_FAULTS)
def test_the_carrot_corpus(on_both, corpus, name):
    folder = corpus / "carrot" / name
    outcome = on_both(RULES, {"rules.json": (folder / "rules.json").read_bytes()}, source=folder / "inputs")
    assert outcome.tables["person"]


@pytest.mark.parametrize("folder", CASES, ids=lambda path: path.name)
def test_the_awkward_cases(on_both, folder):
    case = json.loads((folder / "case.json").read_text("utf-8"))
    outcome = on_both(RULES, {"rules.json": (folder / "rules.json").read_bytes()}, source=folder / "inputs")
    if not case.get("options"):
        assert bool(outcome.refusal) == ("refuse" in case)
        assert all(len(outcome.tables[table]) == len(rows) for table, rows in case.get("expect", {}).items())
