"""Standard concepts and derived tables are the same on every engine."""

import random
from datetime import date, timedelta

import pytest
from engines.conftest import WITH_CONNECT
from pipeline.helpers import write_files
from steps.coded import CONCEPTS, PEOPLE, USUAL, vocabulary
from steps.test_derive import COLUMNS, INGREDIENTS, VOCABULARY


@WITH_CONNECT
def test_standard_concepts(on_both, tmp_path):
    codes = [code for _, code, *_ in CONCEPTS.values()] + ["", "unknown", "Unknown", "é"]
    values = ["1.5", "<5", "pos", "", "260385009", "1e2", "high"]
    events = "who,day,code,result,unit\n" + "".join(
        f"{'aabbc'[n % 5]},13/{13 if n == 3 else 1}/{2000 + n},{code},{values[n % 7]},{('mg', 'Mg', 'x')[n % 3]}\n"
        for n, code in enumerate(codes * 2)
    )
    declared = USUAL | {"value": {"column": "result", "vocabulary": "Std"}, "unit": "unit"}
    steps = [{"name": "people", "sql": "people.sql"}, {"name": "events", "standardise": declared}]
    files = {"people.sql": PEOPLE, "source/events.csv": events}
    outcome = on_both({"cdm": "5.4", "steps": steps}, files, vocab=write_files(tmp_path, vocabulary()) / "vocab")
    assert all(outcome.tables[name] for name in ("condition_occurrence", "measurement", "observation", "specimen"))


@pytest.mark.parametrize("period", [{}, {"gap_days": 20}])
def test_derived_tables(on_both, tmp_path, period):
    chance = random.Random(1)

    def event(concepts, *more):
        start = date(2020, 1, 1) + timedelta(chance.randrange(600))
        end = chance.choice(["CAST(NULL AS DATE)", f"DATE '{start + timedelta(chance.randrange(-3, 60))}'"])
        return ", ".join(map(str, (chance.randint(1, 4), chance.choice(concepts), f"DATE '{start}'", end, *more)))

    rows = {
        "person": [f"{n}, 1980, 2, 29" for n in range(1, 6)],
        "death": ["1, DATE '2020-12-01'"],
        "condition_occurrence": [event([0, 7, 8]) for _ in range(60)],
        "drug_exposure": [event([*INGREDIENTS], chance.choice([0, 1, 28])) for _ in range(60)],
    }
    script = ""
    for table, own in rows.items():
        is_event = table not in ("person", "death")
        values = ", ".join(f"({f'{n}, ' * is_event}{row})" for n, row in enumerate(own))
        script += f"INSERT INTO target.{table} ({f'{table}_id, ' * is_event}{COLUMNS[table]}) VALUES {values};"
    tables = ["observation_period", "condition_era", "drug_era", "cdm_source", "vocabulary"]
    steps = [
        {"name": "events", "sql": "events.sql"},
        {"name": "derived", "derive": tables, "observation_period": period},
    ]
    vocab = write_files(tmp_path, VOCABULARY) / "vocab"
    outcome = on_both({"cdm": "5.4", "steps": steps}, {"events.sql": script}, vocab=vocab)
    assert all(outcome.tables[name] for name in tables)
