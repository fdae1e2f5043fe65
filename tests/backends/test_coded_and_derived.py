"""Standard concepts and derived tables are the same on every engine."""

import random
from datetime import date, timedelta

import pytest
from backends.conftest import WITH_CONNECT
from pipeline.helpers import write_files
from pipeline.valid_cdm import deaths
from steps.coded import CONCEPTS, PEOPLE, USUAL, vocabulary
from steps.test_derive import BLANKS, COLUMNS, INGREDIENTS, VOCABULARY
from steps.test_dose_eras import EACH_KIND, STRENGTHS, random_exposures, taking
from steps.test_dotless_codes import WITH_ICD
from steps.test_visits_and_dates import BOTH, EVENTS, STAYS


@WITH_CONNECT
def test_standard_concepts(on_both, tmp_path):
    codes = [code for _, code, *_ in CONCEPTS.values()] + ["", "unknown", "Unknown", "é", "NA", "NULL"]
    values = ["1.5", "<5", "pos", "", "007", "1e2", "high", "=5.1", "\uff1c2", "overlap", "NULL"]
    events = "who,day,code,result,unit\n" + "".join(
        f"{'aabbc'[n % 5]},13/{13 if n == 3 else 1}/{2000 + n},{code},{values[n % 11]},{('mg', 'Mg', 'x')[n % 3]}\n"
        for n, code in enumerate(codes * 2)
    )
    events += "".join(f"a,13/1/{year},{code},overlap,\n" for year in (1990, 2005, 2012) for code in ("reused", "obs"))
    events += "a,13/1/2020,meas,260385009,\n"
    declared = USUAL | {"value": {"column": "result", "vocabulary": ["Std", "Src"]}, "unit": "unit"}
    steps = [{"name": "people", "sql": "people.sql"}, {"name": "events", "standardise": declared}]
    files = {"people.sql": PEOPLE, "source/events.csv": events}
    outcome = on_both({"cdm": "5.4", "steps": steps}, files, vocab=write_files(tmp_path, vocabulary()) / "vocab")
    assert all(outcome.tables[name] for name in ("condition_occurrence", "measurement", "observation", "specimen"))


def test_impossible_cells_and_drug_ends(on_both, tmp_path):
    chance = random.Random(2)
    cells = {
        "code": ["drug", "drug", "proc", "meas", "007"],
        "until": ["", "", "2019-01-01", "2020-01-02", "2020-01-02 09:00", "2020-03-01", "9999-12-31"],
        "days": ["", "", "-30", "0", "28", "9999", "99999999999"],
        "amount": ["", "-1", "2", "10"],
        "kind": ["32838", "32857", "32818"],
        "result": ["=5.1", "Positive", "(3)", "7"],
    }
    events = f"who,day,{','.join(cells)}\n" + "".join(
        f"a,2020-01-02 10:00,{','.join(map(chance.choice, cells.values()))}\n" for _ in range(120)
    )
    columns = {"days_supply": "days", "quantity": "amount", "range_low": "amount", "range_high": "days"}
    declared = USUAL | {"end": "until", "type": "kind", "value": "result", "columns": columns}
    steps = [{"name": "people", "sql": "people.sql"}, {"name": "events", "standardise": declared}]
    files = {"people.sql": PEOPLE, "source/events.csv": events}
    outcome = on_both({"cdm": "5.4", "steps": steps}, files, vocab=write_files(tmp_path, vocabulary()) / "vocab")
    assert all(outcome.tables[name] for name in ("drug_exposure", "procedure_occurrence", "measurement"))


@pytest.mark.parametrize("period", [{}, {"gap_days": 20}])
def test_derived_tables(on_both, tmp_path, period):
    chance = random.Random(1)

    def event(concepts, *more):
        start = date(2020, 1, 1) + timedelta(chance.randrange(600))
        end = chance.choice(["CAST(NULL AS DATE)", f"DATE '{start + timedelta(chance.randrange(-3, 60))}'"])
        end = chance.choice([end] * 18 + ["DATE '9999-12-31'", "DATE '2099-12-31'"])
        return ", ".join(map(str, (chance.randint(1, 4), chance.choice(concepts), f"DATE '{start}'", end, *more)))

    rows = {
        "person": [f"{n}, 1980, 2, 29" for n in range(1, 6)],
        "death": ["1, DATE '2020-12-01'"],
        "condition_occurrence": [event([0, 7, 8]) for _ in range(60)],
        "drug_exposure": [event([*INGREDIENTS], chance.choice([0, 1, 28, 9999])) for _ in range(60)],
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
    outcome = on_both({"cdm": "5.4", "steps": steps, "accept": BLANKS}, {"events.sql": script}, vocab=vocab)
    assert all(outcome.tables[name] for name in tables)


def test_dotless_codes_dates_from_visits_visits_by_time_and_parameters(on_both, tmp_path):
    query = "SELECT * FROM source.events WHERE code <> $code AND length(who) > $lowest"
    declared = {name: value for name, value in USUAL.items() if name != "from"} | BOTH | {"query": query}
    declared["vocabulary"] = ["Src", "Std", "ICD10CM", "ICD9CM", "ICD9Proc"]
    steps = [{"name": "people", "sql": "people.sql"}, {"name": "events", "standardise": declared}]
    events = EVENTS + "".join(f"a,,{code},v2\n" for code in ("E119", "4019", "it's"))
    settings = {"cdm": "5.4", "parameters": {"code": "it's", "lowest": -1}, "steps": steps}
    files = {"people.sql": PEOPLE + STAYS, "source/events.csv": events}
    outcome = on_both(settings, files, vocab=write_files(tmp_path, WITH_ICD) / "vocab")
    conditions = {row["condition_source_value"]: row for row in outcome.tables["condition_occurrence"]}
    assert conditions.keys() == {"reused", "cond2", "E119", "4019"}
    assert conditions["E119"]["condition_concept_id"] == 1


def test_dose_eras_and_deaths_in_periods(on_both, tmp_path):
    period = {"tables": ["drug_exposure", "death"], "gap_days": 200}
    step = {"name": "derived", "derive": ["dose_era", "observation_period"], "observation_period": period}
    files = {"events.sql": taking(*EACH_KIND, *random_exposures(2, 40)) + deaths(5)}
    vocab = write_files(tmp_path, STRENGTHS) / "vocab"
    outcome = on_both({"cdm": "5.4", "steps": [{"name": "events", "sql": "events.sql"}, step]}, files, vocab=vocab)
    assert len(outcome.tables["dose_era"]) > 20
