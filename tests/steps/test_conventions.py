"""What the CDM's field notes and THEMIS ask of dates, amounts and values."""

import random
from datetime import date, datetime, timedelta

import pytest
from pipeline.helpers import query, rows, run
from ruamel.yaml import YAML
from steps.coded import CONCEPTS, coded, dated_map, listed, of_codes, vocabulary
from steps.test_standardise import account, records, site_concept, site_map

import suture
from suture.quality.reconcile.running import ReconcileOptions

pytestmark = pytest.mark.slow

DAY = date(2020, 1, 2)
CONDITIONS = "condition_occurrence_id, condition_source_concept_id, condition_concept_id"


def on_days(code, *days):
    return "who,day,code\n" + "".join(f"a,{day},{code}\n" for day in days)


@pytest.mark.parametrize("vocab", ["athena", "plain files", "copied to the target"])
def test_a_reused_code_gets_the_concept_of_its_date(tmp_path, vocab):
    plain = {name: text.replace(b"\t", b",") for name, text in vocabulary().items() if name.endswith(".csv")}
    copy = "INSERT INTO target.concept SELECT * FROM vocab.concept WHERE concept_id = 115;"
    events = on_days("reused", "1995-01-01", "2009-12-31 23:59:00", "1 Jan 2010", "2150-01-01", "1994-12-31")
    files, before = plain if vocab == "plain files" else {}, copy if vocab == "copied to the target" else ""
    run(coded(tmp_path, events, files=files, before=before))
    assert rows(tmp_path, "condition_occurrence", CONDITIONS) == [(1, 115, 1), (2, 115, 1), (3, 0, 0)]
    assert rows(tmp_path, "procedure_occurrence", "procedure_source_concept_id, procedure_concept_id") == [(116, 3)] * 2
    assert listed(tmp_path, "unmapped", "rows", "reason") == [("1", "reused code: no concept was valid on that date")]


def test_a_code_with_two_concepts_on_its_date_gets_neither_and_reconciles(tmp_path):
    run(coded(tmp_path, on_days("overlap", "1960-01-01", "2010-01-01", "2015-12-31", "2016-01-01")))
    assert rows(tmp_path, "condition_occurrence", CONDITIONS) == [(1, 117, 1), (2, 0, 0), (3, 0, 0), (4, 118, 9)]
    assert listed(tmp_path, "unmapped", "rows", "reason") == [
        ("2", "reused code: several concepts were valid on that date")
    ]
    assert listed(tmp_path, "losses", "line") == [("3",), ("4",)]
    lines = suture.reconcile(tmp_path, ReconcileOptions(only=["concepts"])).concepts.lines
    assert {line.concept_id: line.verdict for line in lines} == {0: "Unmapped", 1: "OK", 9: "OK"}


def test_a_placeholder_start_gets_no_end_beyond_the_calendar_and_starts_no_period(tmp_path):
    coded(tmp_path, on_days("drug", "9999-12-31", "1901-01-01", "2020-01-02"), type=32838)
    settings = YAML().load(tmp_path / "pipeline.yaml")
    settings["steps"].append({"name": "periods", "derive": ["observation_period"]})
    YAML().dump(settings, tmp_path / "pipeline.yaml")
    run(tmp_path)
    assert query(tmp_path, "SELECT CAST(max(drug_exposure_end_date) AS TEXT) FROM drug_exposure") == [("9999-12-31",)]
    assert rows(tmp_path, "observation_period", "observation_period_start_date") == [(DAY,)]


def test_a_sites_mapping_settles_a_reused_code(tmp_path):
    run(coded(tmp_path, on_days("overlap", "2012-01-01"), before=dated_map("overlap", (9, "2024-05-01", "2099-12-31"))))
    assert rows(tmp_path, "condition_occurrence", CONDITIONS) == [(1, 0, 9)]


def test_a_sites_mappings_follow_the_date_only_where_one_succeeds_another(tmp_path):
    before = dated_map("ours", (1, "1970-01-01", "2009-12-31"), (9, "2010-01-01", "2099-12-31"))
    before += dated_map("both", (1, "2023-01-01", "2099-12-31"), (9, "2024-01-01", "2099-12-31"))
    run(coded(tmp_path, on_days("ours", "2005-01-01", "2020-01-01") + "a,2020-01-01,both\n", before=before))
    found = rows(tmp_path, "condition_occurrence", "condition_occurrence_id, condition_concept_id")
    assert found == [(1, 1), (2, 9), (3, 1), (4, 9)]


def test_reused_codes_and_values_agree_with_plain_python(tmp_path):
    chance = random.Random(0)
    days = [date(1990, 1, 1) + timedelta(chance.randrange(12_000)) for _ in range(200)]
    events = "who,day,code,result\n" + "".join(f"a,{day},{chance.choice(['obs', 'race'])},overlap\n" for day in days)
    run(coded(tmp_path, events, value={"column": "result", "vocabulary": "Src"}))
    expected = [(n, 1 if day.year < 2010 else 0 if day.year < 2016 else 9) for n, day in enumerate(days, 1)]
    assert rows(tmp_path, "observation", "observation_id, value_as_concept_id") == expected


def test_impossible_amounts_are_left_empty_and_give_no_end(tmp_path):
    cells = ["30,60,2", "-30,-60,-1", "9999,0.5,999", "999,0,99", "0,,", "1825,1,0"]
    events = "who,day,code,days,amount,repeats\n" + "".join(f"a,{DAY},drug,{each}\n" for each in cells)
    events += "".join(f"a,{DAY},{code},,-2,\n" for code in ("proc", "dev", "spec"))
    run(coded(tmp_path, events, columns={"days_supply": "days", "quantity": "amount", "refills": "repeats"}))
    shown = "drug_exposure_id, days_supply, quantity, refills, drug_exposure_end_date - drug_exposure_start_date"
    assert rows(tmp_path, "drug_exposure", shown) == [
        (1, 30, 60, 2, 29),
        (2, None, None, None, 0),
        (3, None, 0.5, None, 0),
        (4, None, 0, 99, 0),
        (5, 0, None, None, 0),
        (6, 1825, 1, 0, 1824),
    ]
    for table in ("procedure_occurrence", "device_exposure", "specimen"):
        assert rows(tmp_path, table, "quantity") == [(None,)]
    negative, high = "negative (left empty)", "too high to be real (left empty)"
    assert listed(tmp_path, "losses", "line", "column", "reason") == [
        *(("3", column, negative) for column in ("days", "amount", "repeats")),
        *(("4", column, high) for column in ("days", "repeats")),
        ("5", "days", high),
        *((line, "amount", negative) for line in ("8", "9", "10")),
    ]


@pytest.mark.parametrize("as_column", [False, True])
def test_an_end_before_its_start_is_left_empty_in_every_domain(tmp_path, as_column):
    stems = {
        "007": ("condition_occurrence", "condition_end"),
        "proc": ("procedure_occurrence", "procedure_end"),
        "dev": ("device_exposure", "device_exposure_end"),
        "drug": ("drug_exposure", "drug_exposure_end"),
    }
    ends = ("2020-01-01", "2020-01-02", "2020-01-02 09:00", "2020-01-02 11:00")
    events = "who,day,code,until\n" + "".join(f"a,{DAY} 10:00,{code},{end}\n" for code in stems for end in ends)
    columns = {f"{stem}_{kind}": "until" for _, stem in stems.values() for kind in ("date", "datetime")}
    run(coded(tmp_path, events, **({"columns": columns} if as_column else {"end": "until"})))
    for table, stem in stems.values():
        assert rows(tmp_path, table, f"{table}_id, {stem}_date, {stem}_datetime") == [
            (1, DAY if table == "drug_exposure" else None, None),
            (2, DAY, None),
            (3, DAY, None),
            (4, DAY, datetime(2020, 1, 2, 11)),
        ]
    assert listed(tmp_path, "losses", "line", "reason") == [
        (str(line), "ends before it starts (left empty)") for line in range(2, 18, 2)
    ]


def test_an_inverted_range_is_left_empty(tmp_path):
    events = f"who,day,code,low,high\na,{DAY},meas,9,10\na,{DAY},meas,10,9\na,{DAY},meas,-2,\n"
    run(coded(tmp_path, events, columns={"range_low": "low", "range_high": "high"}))
    found = rows(tmp_path, "measurement", "measurement_id, range_low, range_high")
    assert found == [(1, 9, 10), (2, None, None), (3, -2, None)]
    assert listed(tmp_path, "losses", "line", "column") == [("3", "low"), ("3", "high")]


def test_a_drug_with_no_end_or_supply_ends_as_its_type_says(tmp_path):
    cells = {"32838,,": 29, "38000177,,": 29, "32857,,": 89, "32818,,": 0, "32817,,": 0, ",,": 0}
    cells |= {"32838,7,": 6, "32838,7,2020-01-04": 2, "32838,7,2019-01-04": 6, "32838,-7,": 29}
    events = "who,day,code,kind,days,until\n" + "".join(f"a,{DAY},drug,{each}\n" for each in cells)
    run(coded(tmp_path, events, type="kind", end="until", columns={"days_supply": "days"}))
    found = query(tmp_path, "SELECT drug_exposure_end_date FROM drug_exposure ORDER BY drug_exposure_id")
    assert found == [(DAY + timedelta(days),) for days in cells.values()]


def test_operators_and_text_with_no_vocabulary_for_values(tmp_path):
    expected = {
        "=5.1": (4172703, 5.1, None),
        "= -2": (4172703, -2, None),
        "=<3": (4171754, 3, None),
        "=>3": (4171755, 3, None),
        "\uff1c0.5": (4171756, 0.5, None),
        "\u22678": (4171755, 8, None),
        "5.1": (None, 5.1, None),
        "Positive": (None, None, 0),
        "=high": (None, None, 0),
    }
    events = "who,day,code,result\n" + "".join(f"a,{DAY},meas,{cell}\n" for cell in expected)
    run(coded(tmp_path, events + f"a,{DAY},obs,=5.1\na,{DAY},obs,Positive\na,{DAY},obs,\n", value="result"))
    shown = "value_source_value, operator_concept_id, value_as_number, value_as_concept_id"
    assert {cell: tuple(rest) for cell, *rest in rows(tmp_path, "measurement", shown)} == expected
    shown = "observation_id, value_as_number, value_as_string, value_as_concept_id"
    assert rows(tmp_path, "observation", shown) == [
        (1, 5.1, None, None),
        (2, None, "Positive", 0),
        (3, None, None, None),
    ]
    # The lists keep text that starts with = from being taken for a formula.
    assert listed(tmp_path, "unmapped", "value", "rows") == [("Positive", "2"), ("'=high", "1")]
    assert listed(tmp_path, "losses", "line") == [("9",), ("10",), ("12",)]


def test_a_code_that_spells_a_missing_value_makes_no_record_and_is_counted(tmp_path):
    codes = ("007", "NA", "NA", "NULL", "N/A", "\\N", "Na")
    record = run(coded(tmp_path, of_codes(*codes), before=site_concept(2_000_000_001, "Src", "NULL")))
    assert sorted(code for _, code, _, _ in records(tmp_path)) == ["007", "Na"]
    assert account(record) == (7, 2, 5, 0)
    assert record.step("events").ledger["sources"]["events"]["missing_values"] == {"code": 5}
    assert "stands for a missing value: 5." in record.step("events").notes[0]
    assert listed(tmp_path, "unmapped", "value", "rows", "reason")[0] == (
        "NA",
        "2",
        "taken for a missing value, so no record was made",
    )
    assert listed(tmp_path, "losses", "line") == [("8",)]
    lines = suture.reconcile(tmp_path, ReconcileOptions(only=["concepts"])).concepts.lines
    assert {line.code: line.verdict for line in lines} == {"007": "OK"} | dict.fromkeys(codes[1:], "Unmapped")


@pytest.mark.parametrize(
    ("declared", "concept"),
    [
        ({"before": site_map(("NA", 4))}, 4),
        ({"files": vocabulary(CONCEPTS | {99: ("Src", "NA", "Measurement", "", "")})}, 0),
        ({"missing_values": ["NULL"]}, 0),
    ],
)
def test_sodium_is_an_event_once_anything_says_that_it_is_a_code(tmp_path, declared, concept):
    run(coded(tmp_path, of_codes("NA", "NULL"), default_table="measurement", **declared))
    assert [(table, code, own) for table, code, _, own in records(tmp_path)] == [("measurement", "NA", concept)]


@pytest.mark.parametrize(("result", "kept"), [("140", [("NA", 0, 140)]), ("NA", []), ("", [])])
def test_an_unmapped_na_is_sodium_only_if_it_has_results(tmp_path, result, kept):
    events = f"who,day,code,result\na,{DAY},NA,{result}\na,{DAY},NULL,140\n"
    run(coded(tmp_path, events, value="result", default_table="measurement"))
    assert rows(tmp_path, "measurement", "measurement_source_value, measurement_concept_id, value_as_number") == kept
    assert listed(tmp_path, "unmapped", "value") == [("NA",), ("NULL",)]


def test_a_value_or_unit_that_spells_a_missing_value_is_none(tmp_path):
    events = f"who,day,code,result,unit\na,{DAY},meas,NA,NULL\na,{DAY},meas,None,None\n"
    run(coded(tmp_path, events, value="result", unit="unit"))
    found = rows(tmp_path, "measurement", "measurement_id, value_as_concept_id, unit_concept_id")
    assert found == [(1, None, None), (2, 0, None)]
    assert listed(tmp_path, "unmapped", "column", "value") == [("result", "None")]


def test_text_values_are_mapped_under_the_name_that_the_list_gives(tmp_path):
    events = f"who,day,code,Test Result\na,{DAY},meas,Positive\n"
    folder = coded(tmp_path, events, value="Test Result")
    run(folder)
    project = suture.MappingProject(folder)
    suture.add_unmapped(project)
    assert list(project.vocabularies()) == ["events.test result"]
    run(
        coded(tmp_path, events, value="Test Result", before=site_map(("Positive", 10), vocabulary="events.test result"))
    )
    assert rows(folder, "measurement", "value_as_concept_id") == [(10,)]
