"""A row keeps its settings when its concept's domain sends it to another table."""

from datetime import date, datetime

import pytest
from pipeline.helpers import query, rows, run
from steps.coded import CONCEPTS, coded, listed, vocabulary

from suture import SutureError
from suture.steps.standardise.declaration import DOMAINS

CODES = ("cond", "drug", "proc", "meas", "obs", "dev", "spec")
EVENTS = "who,day,code,written,other,until,why\n" + "".join(
    f"a,2020-01-02,{code},{code.upper()},other,2020-01-05 10:00:00,cured\n" for code in CODES
)


def of_each_table(folder, suffix):
    return [query(folder, f"SELECT {d.prefix}_{suffix} FROM {table}")[0][0] for table, d in DOMAINS.items()]


@pytest.mark.parametrize("settings", [{"source_value": "written"}, {"columns": {"Condition_Source_Value": "written"}}])
def test_the_source_value_follows_the_row(tmp_path, settings):
    run(coded(tmp_path, EVENTS + "b,2020-01-02,cond,,,,\n", vocabulary="Std", **settings))
    assert of_each_table(tmp_path, "source_value") == [code.upper() for code in CODES]
    assert rows(tmp_path, "condition_occurrence", "person_id, condition_source_value") == [(1, "COND"), (2, "cond")]
    assert listed(tmp_path, "losses", "column") == []


def test_a_setting_for_one_table_wins_there_and_stays_there(tmp_path):
    columns = {
        "drug_source_value": "other",
        "drug_type_concept_id": 5,
        "condition_occurrence.condition_type_concept_id": 6,
    }
    run(coded(tmp_path, EVENTS, vocabulary="Std", source_value="written", columns=columns))
    assert of_each_table(tmp_path, "source_value") == ["COND", "other", "PROC", "MEAS", "OBS", "DEV", "SPEC"]
    assert of_each_table(tmp_path, "type_concept_id") == [6, 5, *[32817] * 5]


@pytest.mark.parametrize(("cdm", "without_an_end"), [("5.4", ["5", "6", "8"]), ("5.3", ["4", "5", "6", "8"])])
def test_other_settings_follow_and_a_cell_with_no_column_is_listed(tmp_path, cdm, without_an_end):
    ends = {"condition_end_date": "until", "condition_end_datetime": "until"}
    columns = {**ends, "condition_type_concept_id": 5, "condition_source_concept_id": 7, "stop_reason": "why"}
    run(coded(tmp_path, EVENTS, vocabulary="Std", columns=columns, cdm=cdm))
    assert of_each_table(tmp_path, "type_concept_id") == [5] * 7
    drug = "drug_exposure_end_date, drug_exposure_end_datetime, drug_source_concept_id, stop_reason"
    assert rows(tmp_path, "drug_exposure", drug) == [(date(2020, 1, 5), datetime(2020, 1, 5, 10), 7, "cured")]
    losses = listed(tmp_path, "losses", "column", "line", "reason")
    assert {reason for *_, reason in losses} == {"its domain's table has no column for it"}
    assert [line for column, line, _ in losses if column == "until"] == without_an_end
    assert [line for column, line, _ in losses if column == "why"] == ["4", "5", "6", "7", "8"]


@pytest.mark.parametrize(
    ("code", "answer", "table"),
    [("cond", "No", "condition"), ("cond", "NEGATIVE", "condition"), ("drug", "false", "drug"), ("proc", "-", "proc")],
)
def test_a_row_does_not_become_the_event_that_its_value_denies(tmp_path, code, answer, table):
    concepts = CONCEPTS | {4188540: ("Std", "-", "Meas Value", "S", "")}
    events = f"who,day,code,answer\na,2020-01-02,{code},yes\nb,2020-01-02,{code},{answer}\n"
    value = {"column": "answer", "vocabulary": "Std"}
    with pytest.raises(SutureError, match=rf"target\.{table}\w+ would get 1 record, .* 'answer' says that the event"):
        run(coded(tmp_path, events, files=vocabulary(concepts), vocabulary="Std", value=value))


def test_a_zero_denies_the_event_of_a_code_whose_other_values_are_ones(tmp_path):
    def events(*answers):
        return "who,day,code,answer\n" + "".join(f"a,2020-01-02,{each}\n" for each in answers)

    with pytest.raises(SutureError, match=r"target\.condition_occurrence would get 2 records"):
        run(coded(tmp_path, events("cond,1", "cond,0", "cond,0", "cond,", "cond2,0"), vocabulary="Std", value="answer"))
    run(coded(tmp_path, events("cond,1", "cond,0", "cond,3"), vocabulary="Std", value="answer"))
    assert len(rows(tmp_path, "condition_occurrence", "person_id")) == 3


def test_a_no_is_kept_as_an_answer_and_a_negative_result_or_a_zero_denies_nothing(tmp_path):
    answers = ("obs,no", "meas,no", "proc,negative", "cond,0")
    events = "who,day,code,answer\n" + "".join(f"a,2020-01-02,{each}\n" for each in answers)
    run(coded(tmp_path, events, vocabulary="Std", value="answer"))
    assert [rows(tmp_path, table, "value_source_value") for table in ("observation", "measurement")] == [[("no",)]] * 2
    assert [rows(tmp_path, table, "person_id") for table in ("procedure_occurrence", "condition_occurrence")] == [
        [(1,)]
    ] * 2
