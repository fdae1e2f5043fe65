import random
from collections import Counter
from datetime import date, datetime

import pytest
from pipeline.helpers import contents, make_pipeline, query, rows, run, validate
from pipeline.valid_cdm import ALWAYS, conditions, visits
from steps.coded import PEOPLE, USUAL, VALID, athena, coded, listed, of_codes, vocabulary

from suture import SutureError
from suture.steps.standardise.declaration import DOMAINS

DAY = date(2020, 1, 2)
NO_CONCEPT = "no standard concept (kept with concept 0)"


def records(folder):
    """The table, source value, source concept and concept of every event."""
    parts = [
        f"SELECT '{table}', {d.prefix}_source_value, {0 if table == 'specimen' else f'{d.prefix}_source_concept_id'},"
        f" {d.prefix}_concept_id FROM {table}"
        for table, d in DOMAINS.items()
    ]
    return Counter(query(folder, " UNION ALL ".join(parts)))


def account(record):
    (counts,) = record.step("events").ledger["sources"].values()
    return tuple(counts[name] for name in ("read", "loaded", "unmapped", "rejected"))


def site_map(*pairs, vocabulary="Src"):
    values = ", ".join(f"('{code}', 0, '{vocabulary}', {target}, 'Std', {ALWAYS})" for code, target in pairs)
    columns = "source_code, source_concept_id, source_vocabulary_id, target_concept_id, target_vocabulary_id"
    return f"INSERT INTO target.source_to_concept_map ({columns}, valid_start_date, valid_end_date) VALUES {values};"


def site_concept(concept_id, vocabulary, code, *links):
    script = f"""INSERT INTO target.concept
        VALUES ({concept_id}, 'Local', 'Observation', '{vocabulary}', 'Any', NULL, '{code}', {ALWAYS}, NULL);"""
    return script + "".join(
        f"INSERT INTO target.concept_relationship VALUES ({concept_id}, {target}, '{relationship}', {ALWAYS}, NULL);"
        for relationship, target in links
    )


@pytest.mark.parametrize("cdm", ["5.3", "5.4"])
def test_each_row_goes_to_the_table_of_its_domain(tmp_path, cdm):
    events = of_codes("cond", "drug", "proc", "meas", "obs", "dev", "spec", "race")
    folder = coded(tmp_path, events, vocabulary="Std", cdm=cdm)
    assert validate(folder).problems == []
    assert account(run(folder)) == (8, 8, 0, 0)
    assert records(folder) == Counter(
        [
            ("condition_occurrence", "cond", 1, 1),
            ("drug_exposure", "drug", 2, 2),
            ("procedure_occurrence", "proc", 3, 3),
            ("measurement", "meas", 4, 4),
            ("observation", "obs", 5, 5),
            ("device_exposure", "dev", 6, 6),
            ("specimen", "spec", 0, 7),
            ("observation", "race", 8, 8),
        ]
    )
    for table, domain in DOMAINS.items():
        shared = f"person_id, {domain.start}_date, {domain.start}_datetime, {domain.prefix}_type_concept_id"
        assert set(rows(folder, table, shared)) == {(1, DAY, datetime(2020, 1, 2), 32817)}


def test_codes_find_their_concepts_and_the_rest_are_kept_with_0(tmp_path):
    codes = ("two", "retired", "replaced", "007", "cond", "lonely", "either", "stale", "withdrawn", "7", "7", "")
    folder = coded(tmp_path, of_codes(*codes))
    record = run(folder)
    assert account(record) == (12, 12, 0, 0)
    assert record.step("events").ledger["targets"] == {
        "condition_occurrence": 10,
        "drug_exposure": 1,
        "procedure_occurrence": 2,
        "measurement": 1,
    }
    assert records(folder) == Counter(
        [
            ("condition_occurrence", "two", 101, 1),
            ("condition_occurrence", "two", 101, 9),
            ("procedure_occurrence", "two", 101, 3),
            ("condition_occurrence", "retired", 102, 1),
            ("condition_occurrence", "replaced", 110, 9),
            ("condition_occurrence", "007", 113, 1),
            ("drug_exposure", "cond", 112, 2),
            ("procedure_occurrence", "lonely", 104, 0),
            ("measurement", "either", 105, 0),
            ("condition_occurrence", "stale", 106, 0),
            ("condition_occurrence", "withdrawn", 111, 0),
            ("condition_occurrence", "7", 0, 0),
            ("condition_occurrence", "7", 0, 0),
            ("condition_occurrence", None, 0, 0),
        ]
    )
    assert listed(folder, "unmapped", "value", "rows", "vocabulary", "reason") == [
        ("7", "2", "Src", "not in the vocabulary"),
        ("", "1", "Src", "blank"),
        ("either", "1", "Src", "has no mapping"),
        ("lonely", "1", "Src", "has no mapping"),
        ("stale", "1", "Src", "its target is not a valid standard concept"),
        ("withdrawn", "1", "Src", "has no mapping"),
    ]


def test_a_compound_domain_goes_to_the_default_table_if_it_names_it(tmp_path):
    run(coded(tmp_path, of_codes("either"), default_table="procedure_occurrence"))
    assert list(records(tmp_path)) == [("procedure_occurrence", "either", 105, 0)]


def test_a_column_can_name_each_rows_vocabulary(tmp_path):
    events = """
        who,day,code,system,name
        a,2020-01-02,cond,std,
        a,2020-01-02,cond,Our system,
        a,2020-01-02,cond,,"It's a ""cough"" of some kind"
    """.rstrip(" ")
    run(coded(tmp_path, events, vocabulary={"column": "system", "names": {"our SYSTEM": "Src"}}, label="name"))
    assert sorted(concept for *_, concept in records(tmp_path)) == [0, 1, 2]
    assert listed(tmp_path, "unmapped", "value", "label") == [("cond", 'It\'s a "cough" of some kind')]


def test_maps_to_value_unit_and_operator_are_paired_where_only_one_target_fits(tmp_path):
    record = run(coded(tmp_path, of_codes("history", "both values", "mixed", "unclear", "low")))
    assert rows(tmp_path, "observation", "observation_id, observation_source_value, value_as_concept_id") == [
        (1, "history", 1),
        (2, "both values", 1),
        (3, "both values", 9),
        (4, "mixed", 10),
        (5, "unclear", None),
    ]
    columns = "measurement_source_value, value_as_concept_id, unit_concept_id, operator_concept_id"
    assert rows(tmp_path, "measurement", columns) == [("low", None, 20, 14), ("unclear", None, None, None)]
    assert rows(tmp_path, "condition_occurrence", "condition_source_value") == [("mixed",)]
    assert listed(tmp_path, "unpaired", "value") == [("unclear",)]
    assert listed(tmp_path, "losses", "line") == [("5",)]
    assert "unpaired.tsv" in record.step("events").notes[0]


def test_only_a_row_that_names_its_values_vocabulary_has_a_code(tmp_path):
    cells = ["260385009,sct", "260385009,", "999,sct", "pos,Other", "pos,"]
    events = "who,day,code,result,system\n" + "".join(f"a,2020-01-02,meas,{cell}\n" for cell in cells)
    vocabulary = {"column": "system", "names": {"sct": "Std"}}
    run(coded(tmp_path, events, value={"column": "result", "vocabulary": vocabulary}))
    found = rows(tmp_path, "measurement", "measurement_id, value_as_number, value_as_concept_id")
    assert found == [(1, None, 11), (2, 260385009, None), (3, None, 0), (4, None, 0), (5, None, 0)]
    unmapped = [("999", "Std"), ("pos", "Other"), ("pos", "events.result")]
    assert listed(tmp_path, "unmapped", "value", "vocabulary") == unmapped


def test_values_and_units(tmp_path):
    cells = ["1.5,mg", "2,Mg", "3,MG", "pos,", "260385009,", "cloudy,", "<0.5,mg", ">= 10,", "<none,", ","]
    events = "who,day,code,result,unit\n" + "".join(f"a,2020-01-02,meas,{cell}\n" for cell in cells)
    events += "a,2020-01-02,obs,<0.5,\na,2020-01-02,obs,4,\n"
    run(coded(tmp_path, events, value={"column": "result", "vocabulary": "Std"}, unit="unit"))
    columns = "measurement_id, value_source_value, operator_concept_id, value_as_number, value_as_concept_id"
    assert rows(tmp_path, "measurement", f"{columns}, unit_source_value, unit_concept_id") == [
        (1, "1.5", None, 1.5, None, "mg", 20),
        (2, "2", None, 2, None, "Mg", 21),
        (3, "3", None, 3, None, "MG", 0),
        (4, "pos", None, None, 10, None, None),
        (5, "260385009", None, None, 11, None, None),
        (6, "cloudy", None, None, 0, None, None),
        (7, "<0.5", 4171756, 0.5, None, "mg", 20),
        (8, ">= 10", 4171755, 10, None, None, None),
        (9, "<none", None, None, 0, None, None),
        (10, None, None, None, None, None, None),
    ]
    assert rows(tmp_path, "observation", "value_as_number, value_as_string") == [(4, None), (None, "<0.5")]
    assert listed(tmp_path, "unmapped", "column", "value") == [
        ("result", "<none"),
        ("result", "cloudy"),
        ("unit", "MG"),
    ]


def test_a_value_whose_sign_is_unclear_stays_text_and_is_listed(tmp_path):
    cells = ["\u22123.5", "<\uff10.\uff15", "(3.5)", "3.5-", "trace"]
    events = "who,day,code,result\n" + "".join(f"a,2020-01-02,meas,{cell}\n" for cell in cells)
    run(coded(tmp_path, events, value="result"))
    found = rows(tmp_path, "measurement", "value_source_value, value_as_number")
    assert dict(found) == dict(zip(cells, [-3.5, 0.5, None, None, None], strict=True))
    lost = [(line, reason.partition(":")[0]) for line, reason in listed(tmp_path, "losses", "line", "reason")]
    assert lost == [("4", "number in brackets"), ("5", "minus after a number"), ("6", NO_CONCEPT)]


def test_a_file_as_a_german_spreadsheet_saves_it(tmp_path):
    events = "Lab export\nWHO;Day ;CODE;Result\n\n a ;31.01.2020;meas;1,5\nb;01.02.2020 08:30; meas ;<0,25\n"
    run(coded(tmp_path, events.encode("cp1252"), value="result"))
    assert rows(
        tmp_path, "measurement", "person_id, measurement_datetime, measurement_concept_id, value_as_number"
    ) == [
        (1, datetime(2020, 1, 31), 4, 1.5),
        (2, datetime(2020, 2, 1, 8, 30), 4, 0.25),
    ]


def test_rows_without_a_person_or_a_date_are_rejected_by_line(tmp_path):
    events = "who,day,code,n\na,2020-01-02,two,1\n,2020-01-02,x,1\nz,2020-01-02,x,1\na,,x,1\na,2020-02-30,x,1\n"
    events += "a,2020-01-02\na,2020-01-02,x,many\n"
    assert account(run(coded(tmp_path, events, sources={"events": {"columns": {"n": "integer"}}}))) == (7, 1, 0, 6)
    assert listed(tmp_path, "rejects", "line", "reason") == [
        ("3", "blank person id"),
        ("4", "unknown person"),
        ("5", "blank date"),
        ("6", "not a valid date"),
        ("7", "ragged row: too few fields"),
        ("8", "not an integer"),
    ]
    assert listed(tmp_path, "unmapped", "value") == []


def test_visits_and_providers_are_linked_but_never_another_persons_visit(tmp_path):
    before = f"""{visits((7, 1, None), (8, 2, None), (9, 2, None))}
        UPDATE target.visit_occurrence SET visit_source_value = if(visit_occurrence_id = 9, 'v2', 'v1');
        INSERT INTO target.provider (provider_id, npi) VALUES (5, '0123');"""
    events = "who,day,code,stay,doctor\n" + "".join(
        f"{who},2020-01-02,007,{cells}\n" for who, cells in (("a", "v1,0123"), ("b", "v1,"), ("a", "v2,123"))
    )
    run(coded(tmp_path, events, before=before, visit="stay", provider={"column": "doctor", "by": "npi"}))
    columns = "condition_occurrence_id, visit_occurrence_id, provider_id"
    assert rows(tmp_path, "condition_occurrence", columns) == [(1, 7, 5), (2, 8, None), (3, None, None)]
    assert listed(tmp_path, "losses", "line", "reason") == [("4", "unknown visit"), ("4", "unknown provider")]


def test_other_columns_ends_and_what_a_table_has_no_room_for(tmp_path):
    events = f"""
        who,day,until,code,days,why
        a,2020-01-02,2020-03-01,drug,5,
        a,2020-01-02,,drug,30,{"x" * 21}
        a,2020-01-02,soon,drug,few,
        a,2020-01-02,2020-01-05,meas,,
    """.rstrip(" ")
    columns = {
        "days_supply": "days",
        "stop_reason": "why",
        "drug_exposure.route_concept_id": 9,
        "sig": {"constant": "'"},
    }
    run(coded(tmp_path, events, end="until", columns=columns, type=32838, fit_lengths=True))
    shown = "drug_exposure_id, drug_exposure_end_date, verbatim_end_date, days_supply, stop_reason"
    assert rows(tmp_path, "drug_exposure", shown) == [
        (1, date(2020, 3, 1), date(2020, 3, 1), 5, None),
        (2, date(2020, 1, 31), None, 30, "x" * 20),
        (3, date(2020, 1, 31), None, None, None),
    ]
    assert set(rows(tmp_path, "drug_exposure", "route_concept_id, sig, drug_type_concept_id")) == {(9, "'", 32838)}
    assert listed(tmp_path, "losses", "line", "column", "reason") == [
        ("3", "why", "longer than the column allows (cut)"),
        ("4", "until", "not a valid date"),
        ("4", "days", "not an integer"),
        ("5", "until", "its domain's table has no column for it"),
    ]


def test_a_drug_in_a_list_of_allergies_is_no_exposure(tmp_path):
    run(coded(tmp_path, of_codes("drug", "obs"), as_values={"Drug": 555}))
    assert rows(tmp_path, "drug_exposure") == []
    assert rows(tmp_path, "observation", "observation_concept_id, value_as_concept_id") == [(5, None), (555, 2)]


def test_a_sites_mappings_win_over_the_vocabulary(tmp_path):
    local = 2_000_000_001
    before = site_map(("two", 2), ("history", 4), ("retired", 0), ("007", 9), ("unused", 12), ("ours", 6))
    before += site_map(("milligram", 20), vocabulary="UCUM")
    before += site_concept(local, "Src", "new", ("Maps to", 4), ("Maps to value", 10), ("Maps to unit", 21))
    before += site_concept(local + 1, "Src", "replaced") + site_concept(local + 2, "Src", "waiting")
    codes = ("two", "history", "retired", "007", "ours", "new", "replaced", "waiting")
    events = "who,day,code,unit\n" + "".join(f"a,2020-01-02,{c},{'milligram' * (c == 'history')}\n" for c in codes)
    run(coded(tmp_path, events, before=before, unit="unit"))
    assert records(tmp_path) == Counter(
        [
            ("drug_exposure", "two", 101, 2),
            ("measurement", "history", 103, 4),
            ("condition_occurrence", "retired", 102, 1),
            ("condition_occurrence", "007", 113, 9),
            ("device_exposure", "ours", 0, 6),
            ("measurement", "new", local, 4),
            ("condition_occurrence", "replaced", 110, 9),
            ("observation", "waiting", local + 2, 0),
        ]
    )
    columns = "measurement_source_value, value_as_concept_id, unit_concept_id"
    assert rows(tmp_path, "measurement", columns) == [("history", None, 20), ("new", 10, 21)]


def test_a_copy_of_the_vocabulary_in_the_target_changes_nothing(tmp_path):
    events = of_codes("two", "history", "stale", "low", "replaced", "spec", "x")
    copy = "INSERT INTO target.concept SELECT * FROM vocab.concept;"
    copy += "INSERT INTO target.concept_relationship SELECT * FROM vocab.concept_relationship;"
    mapped = site_map(("two", 2))
    run(coded(tmp_path / "plain", events, before=mapped))
    run(coded(tmp_path / "copied", events, before=copy + mapped))
    for table in DOMAINS:
        assert rows(tmp_path / "plain", table) == rows(tmp_path / "copied", table)


def test_ids_go_on_from_earlier_steps_and_a_rerun_gives_the_same(tmp_path):
    before = conditions((40, 1, None))
    folder = coded(tmp_path, of_codes("replaced", "two"), before=before)
    run(folder)
    first = contents(folder)
    ids = rows(folder, "condition_occurrence", "condition_occurrence_id, condition_concept_id")
    assert ids == [(40, 0), (41, 9), (42, 1), (43, 9)]
    run(folder, threads=1)
    assert contents(folder) == first
    run(folder, steps=["events"])
    assert contents(folder) == first


def test_a_query_gives_the_same_ids_in_whatever_order_its_rows_come(tmp_path):
    lines = [f"{'ab'[n % 2]},2020-01-{1 + n % 9:02},{('TWO', 'X', '007')[n % 3]}\n" for n in range(30)]
    select = "WITH e AS (SELECT * FROM source.events) SELECT who, day, lower(code) AS code FROM e -- all"
    for name in ("one", "other"):
        random.Random(name).shuffle(lines)
        files = {"q.sql": select + "\n;"}
        declared = {"from": None, "query": "q.sql" if name == "one" else select}
        folder = coded(tmp_path / name, "who,day,code\n" + "".join(lines), files=files, **declared)
        assert validate(folder).problems == []
        assert account(run(folder)) == (30, 30, 0, 0)
    assert len(rows(tmp_path / "one", "condition_occurrence")) == 40
    assert contents(tmp_path / "one") == contents(tmp_path / "other")


def test_a_typed_table_of_the_target_with_its_own_lines_and_person_ids(tmp_path):
    before = """CREATE TABLE target.staged AS SELECT * FROM (VALUES
        (70, 2, DATE '2020-01-02', 'meas', CAST(1.234 AS DOUBLE)), (90, 3, DATE '2020-01-02', 'meas', 1e-7)
    ) t (row_id, who, day, code, result);"""
    declared = {"from": "target.staged", "line": "row_id", "person": {"column": "who", "by": "person_id"}}
    run(coded(tmp_path, "", before=before, value="result", **declared))
    assert rows(tmp_path, "measurement", "person_id, measurement_date, value_as_number") == [(2, DAY, 1.234)]
    assert listed(tmp_path, "rejects", "line", "reason") == [("90", "unknown person")]


def test_columns_and_tables_that_a_delivery_may_lack(tmp_path):
    run(coded(tmp_path / "columns", of_codes("007"), start=["start", "day"], end=["stop", None]))
    assert rows(tmp_path / "columns", "condition_occurrence", "condition_start_date, condition_end_date") == [
        (DAY, None)
    ]
    record = run(coded(tmp_path / "table", of_codes("007"), optional=True, **{"from": "source.absent"}))
    assert record.step("events").notes == ["There is no source.absent, so nothing was done."]
    assert account(run(coded(tmp_path / "rows", of_codes()))) == (0, 0, 0, 0)


def test_a_vocabulary_of_plain_csv_files(tmp_path):
    files = {name: text.replace(b"\t", b",") for name, text in vocabulary().items() if name.endswith(".csv")}
    run(coded(tmp_path, of_codes("retired"), files=files))
    assert list(records(tmp_path)) == [("condition_occurrence", "retired", 102, 1)]


def test_a_vocabulary_that_has_none_of_the_codes_is_pointed_out(tmp_path):
    notes = run(coded(tmp_path, of_codes("two"), vocabulary="Std")).step("events").notes
    assert "No code is in the vocabulary" in notes[0]


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"code": "kode"}, "has no column 'kode'.*Did you mean 'code'"),
        ({"from": "source.event"}, "no table 'event'"),
        ({"from": "events"}, "from"),
        ({"query": "SELECT 1"}, "either `from` or `query`"),
        ({"from": None, "query": "DELETE FROM target.person"}, "takes one SELECT"),
        ({"from": None, "query": "SELECT * FROM read_csv('x.csv')"}, "only by role"),
        ({"from": None, "query": "SELECT who, day FROM source.events"}, "has no column 'code'"),
        ({"from": None, "query": "SELECT * FROM source.events", "end": "stop"}, "stop"),
        ({"columns": {"day_supply": "day"}}, "Did you mean 'days_supply'"),
        ({"columns": {"person_id": "who"}}, "filled by the declaration itself"),
        ({"columns": {"days_supply": {"constant": "1; DROP"}}}, "does not fit days_supply"),
        ({"visit": {"column": "who", "by": "visit_source"}}, "Did you mean 'visit_source_value'"),
        ({"default_table": "person"}, "default_table"),
        ({"vocabulary": {"colum": "x"}}, "colum"),
    ],
)
def test_a_wrong_declaration_is_found_by_validate_and_refused_by_run(tmp_path, declared, message):
    folder = coded(tmp_path, of_codes("drug"), **declared)
    assert validate(folder).problems[0].file == "pipeline.yaml"
    with pytest.raises(SutureError, match=message):
        run(folder)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"before": "INSERT INTO target.person (person_id, person_source_value) VALUES (3, 'a');"}, "belong to either"),
        ({"person": "code"}, "every row was rejected"),
        ({"from": None, "query": "SELECT *, 1 AS n FROM source.events", "line": "n"}, "distinct integers"),
    ],
)
def test_data_that_cannot_be_linked_fails_the_run(tmp_path, declared, message):
    with pytest.raises(SutureError, match=message):
        run(coded(tmp_path, of_codes("drug", "obs"), **declared))
    assert not (tmp_path / "target.duckdb").exists()


@pytest.mark.parametrize("seed", range(3))
def test_random_vocabularies_agree_with_plain_python(tmp_path, seed):
    chance, tables = random.Random(seed), {domain.id: table for table, domain in DOMAINS.items() if table != "specimen"}
    concepts = {
        n: (
            chance.choice("AB"),
            f"c{n}",
            chance.choice([*tables, "Race"]),
            *chance.choice(["S ", "S ", "  ", "C ", "SD"]),
        )
        for n in range(1, 60)
    }
    concepts = {n: tuple(part.strip() for part in concept) for n, concept in concepts.items()}
    pairs = {(chance.choice([*concepts]), chance.choice([*concepts])) for _ in range(80)}
    links = [(*pair, "Maps to", chance.choice(["", "", "D"])) for pair in sorted(pairs)]
    codes, expected = [f"c{chance.randrange(70)}" for _ in range(300)], Counter()
    for code in codes:
        source = next((n for n, concept in concepts.items() if concept[:2] == ("A", code)), 0)
        stated = [target for start, target, _, invalid in links if start == source and not invalid] or [source]
        for target in [n for n in stated if n and concepts[n][3:] == ("S", "")] or [0]:
            table = tables.get(concepts[target or source][2], "observation") if source else "device_exposure"
            expected[table, code, source, target] += 1
    declared = USUAL | {"vocabulary": "A", "default_table": "device_exposure"}
    steps = [{"name": "people", "sql": "people.sql"}, {"name": "events", "standardise": declared}]
    files = vocabulary(concepts, links) | {"source/events.csv": of_codes(*codes), "people.sql": PEOPLE}
    assert account(run(make_pipeline(tmp_path, files, cdm="5.4", steps=steps))) == (300, 300, 0, 0)
    assert records(tmp_path) == expected
    for table in tables.values():
        ids = rows(tmp_path, table, f"{table}_id")
        assert ids == [(n,) for n in range(1, len(ids) + 1)]


def test_a_sites_map_beside_the_download_is_used_or_refused(tmp_path):
    files = athena(source_to_concept_map=[("ours", 0, "Ward", "", 1, "Std", *VALID, "")])
    name = "vocab/SOURCE_TO_CONCEPT_MAP.csv"
    files[name] += b"\t" * 8 + b"\n"
    run(coded(tmp_path / "tabs", of_codes("ours"), files=files, vocabulary="Ward"))
    assert rows(tmp_path / "tabs", "condition_occurrence", "condition_concept_id") == [(1,)]

    files[name] = files[name].replace(b"\t", b",")
    with pytest.raises(SutureError, match="Move it out of the download, and add its mappings"):
        run(coded(tmp_path / "commas", of_codes("ours"), files=files, vocabulary="Ward"))
