"""A list of excluded persons reaches them by whatever id and spelling it has, or the run says that it cannot."""

import duckdb
import pytest
from backends.sites import Site
from ids.hospital import PEOPLE
from ids.opting_out import OPT_OUTS
from ids.test_excluded_persons import COPY, LIST, column, refusal
from origins.published import Published

from suture.core.origins import published_tables

BY_NHS = OPT_OUTS | {"column": "nhs", "person_columns": {"source.calls": "mrn"}}
MAYBE_NOBODY = BY_NHS | {"min_matched": 0}
BOTH = {"source/people.csv": "mrn,nhs,born\nH1,91,1970\nH2,92,1971\n", "source/calls.csv": "mrn,about\nH1,a\nH2,b\n"}
H1_HAS_LEFT = {"source/people.csv": "mrn,nhs,born\nH2,92,1971\n", "source/calls.csv": "mrn,about\nH2,c\n"}
BY_PERSON_ID = "SELECT person_id, about FROM source.calls JOIN target.person ON person_source_value = mrn"


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site", "duckdb", tmp_path / "omop.duckdb")


def with_calls(site, files, excluded=BY_NHS, people=PEOPLE, query=None, style="append"):
    load = {"from": "target.made" if query else "source.calls", "into": "target.calls", "style": style}
    people += f"; CREATE TABLE target.made AS {query}" if query else ""
    steps = [{"name": "people", "sql": "people.sql"}, {"name": "calls", "load": load}]
    return site.write({"cdm": "5.4", "steps": steps, "exclude_persons": excluded}, {"people.sql": people, **files})


@pytest.mark.parametrize("query", [None, BY_PERSON_ID])
def test_a_list_by_another_id_reaches_kept_rows_through_a_table_that_only_a_script_reads(site, query):
    with_calls(site, BOTH | {LIST: "nhs\n"}, query=query).run()
    record = with_calls(site, {LIST: "nhs\n91\n", "source/calls.csv": "mrn,about\nH1,c\nH2,d\n"}, query=query).run()
    assert sorted(column(site, "calls", "about")) == ["b", "d"]
    assert record.notes[-1].startswith("Checked that nothing of the 1 person")


@pytest.mark.parametrize("query", [None, BY_PERSON_ID])
def test_kept_rows_of_someone_who_has_left_need_a_list_by_the_id_that_they_have(site, query):
    with_calls(site, BOTH | {LIST: "nhs\n"}, query=query).run()
    with_calls(site, H1_HAS_LEFT, query=query).run()
    said = refusal(with_calls(site, {LIST: "nhs\n91\n"}, query=query).run)
    assert "target.calls may have rows of excluded persons" in said and "1 id that source.people does not have" in said
    assert "List the persons by the id that the steps use" in said
    record = with_calls(site, {LIST: "mrn\nh1\n"}, OPT_OUTS, query=query).run()
    assert set(column(site, "calls", "about")) == {"b", "c"}
    assert record.notes[-1].startswith("Checked that nothing of the 1 person")


def test_someone_whom_only_the_table_of_persons_has_lost_is_not_loaded(site):
    with_calls(site, BOTH | {LIST: "nhs\n91\n"}, style="replace").run()
    with_calls(site, {"source/people.csv": H1_HAS_LEFT["source/people.csv"]}, style="replace")
    site.run()
    assert column(site, "calls", "about") == ["b"]
    # Nothing says whose H3 is, and the list has an id that may be theirs.
    with_calls(site, {"source/calls.csv": "mrn,about\nH3,c\n", LIST: "nhs\n91\n93\n"}, style="replace")
    assert "target.calls may have rows of excluded persons" in refusal(site.run)


def test_the_stored_ids_lose_someone_who_left_before_opting_out_by_another_id(site, tmp_path):
    for files in (BOTH | {LIST: "nhs\n"}, H1_HAS_LEFT, {LIST: "nhs\n91\n"}):
        with_calls(site, files, MAYBE_NOBODY, style="replace").run()
    assert [row["id"] for row in Published(tmp_path / "omop.duckdb").rows(published_tables("ward").ids)] == [2]


def test_a_partial_run_stops_when_the_source_links_someone_else_to_the_list(site):
    with_calls(site, BOTH | {LIST: "nhs\n93\n"}, MAYBE_NOBODY).run()
    with_calls(site, {"source/people.csv": "mrn,nhs,born\nH1,93,1970\nH2,92,1971\n"}, MAYBE_NOBODY)
    assert "Run every step" in refusal(site.run, steps=["people"])
    site.run()
    assert set(column(site, "calls", "about")) == {"b"}


def test_a_sites_table_with_someone_who_has_left_is_not_said_to_be_checked(site, tmp_path):
    with_calls(site, BOTH | {LIST: "nhs\n"}, style="replace").run()
    with duckdb.connect(tmp_path / "omop.duckdb") as target:
        target.execute("CREATE TABLE study AS SELECT 1 AS person_id")
    record = with_calls(site, H1_HAS_LEFT | {LIST: "nhs\n91\n92\n"}, style="replace").run()
    assert "the pipeline did not make: study" in record.notes[-1]


def test_kept_rows_whose_visit_has_left_the_source_are_refused(site):
    load = {"from": "source.notes", "into": "target.notes", "style": "append"}
    steps = [{"name": "stays", "sql": "stays.sql"}, {"name": "notes", "load": load}]
    pipeline = {"steps": steps, "exclude_persons": OPT_OUTS}
    files = {"source/people.csv": "stay,mrn\nS1,H1\nS2,H2\n", "source/notes.csv": "stay,words\nS1,a\nS2,b\n"}
    site.write(pipeline, files | {"stays.sql": COPY, LIST: "mrn\n"}).run()
    later = {"source/people.csv": "stay,mrn\nS2,H2\n", "source/notes.csv": "stay,words\n", LIST: "mrn\nH1\n"}
    assert "its column stay has 1 id that source.people does not have" in refusal(site.write(pipeline, later).run)
    site.write(pipeline, {"source/people.csv": files["source/people.csv"]}).run()
    assert column(site, "notes", "words") == ["b"]


PERSONS = {"source/people.csv": "mrn\n0094347659\nAB-12\n1234567890123456\n8\n"}


@pytest.mark.parametrize(
    "listed", ["94347659", "\uff194347659", "009 434 7659", "'0094347659", '"=""0094347659"""', "\u200b94347659\xa0"]
)
def test_an_id_as_a_spreadsheet_saves_it_excludes_its_person(site, listed):
    site.script(COPY, PERSONS | {LIST: f"mrn\n{listed}\n"}, exclude_persons=OPT_OUTS).run()
    assert column(site, "copied", "mrn") == ["1234567890123456", "8", "AB-12"]


@pytest.mark.parametrize(
    ("listed", "reason"),
    [
        ("9.43477E+07", "exponent"),
        ('"94,347,659"', "punctuation"),
        ('"94347659,0"', "punctuation"),
        ("AB12", "punctuation"),
        ("1234567890123450", "digits after the 15th"),
        ("12-Mar", "a date"),
    ],
)
def test_an_id_that_a_spreadsheet_has_damaged_is_refused_with_its_line(site, listed, reason):
    site.script(COPY, PERSONS | {LIST: f"mrn,day\n8,x\n{listed},x\n"}, exclude_persons=OPT_OUTS)
    with pytest.raises(Exception, match=reason) as raised:
        site.run()
    assert raised.value.problems[0].line == 3 and listed not in str(raised.value)


def test_a_list_that_matches_nobody_is_refused_unless_the_site_expects_that(site):
    site.script(COPY, PERSONS | {LIST: "mrn\n1234567890123457\nH9\n"}, exclude_persons=OPT_OUTS)
    assert "has 2 ids and matches nobody" in refusal(site.run, accept_delivery=True)
    record = site.script(COPY, exclude_persons=OPT_OUTS | {"min_matched": 0}).run()
    assert record.notes[-1].startswith("Nobody was excluded")


def test_a_first_delivery_without_the_column_that_links_it_to_the_list_is_refused(site):
    with_calls(site, BOTH | {LIST: "nhs\n91\n", "source/people.csv": "mrn,born\nH1,1970\nH2,1971\n"})
    assert "No other table has values in a column 'nhs'" in refusal(site.run)


@pytest.mark.parametrize("name", ["mrn", "nhs", "id"])
def test_those_whom_a_run_has_excluded_may_leave_the_source(site, name):
    excluded, listed = BY_NHS | {"column": name}, "91" if name == "nhs" else "H1"
    with_calls(site, BOTH | {LIST: f"{name}\n{listed}\n"}, excluded).run()
    for born in (1972, 1973):
        with_calls(site, H1_HAS_LEFT | {"source/people.csv": f"mrn,nhs,born\nH2,92,{born}\n"}, excluded).run()
    assert column(site, "person", "year_of_birth") == [1973]
    assert "matches nobody" in refusal(with_calls(site, {LIST: f"{name}\n9434765919\n"}, excluded).run)


def test_they_do_not_come_back_when_the_source_changes_to_another_kind_of_id(site):
    site.script(COPY, {"source/people.csv": "mrn\n11\n12\n", LIST: "mrn\n11\n"}, exclude_persons=OPT_OUTS).run()
    site.script(COPY, {"source/people.csv": "mrn\nRX11\nRX12\n"}, exclude_persons=OPT_OUTS)
    assert "matches nobody" in refusal(site.run)


@pytest.mark.parametrize(("known", "listed"), [("aB1x", "Ab1X"), ("0071", "71"), ("aB 1", "'ab1")])
def test_someone_who_has_left_is_found_however_the_list_spells_their_id(site, tmp_path, known, listed):
    first = {name: text.replace("H1", known) for name, text in BOTH.items()} | {LIST: "mrn\n"}
    for files in (first, H1_HAS_LEFT, {LIST: f"mrn\n{listed}\n"}):
        record = with_calls(site, files, OPT_OUTS, query=BY_PERSON_ID).run()
    assert set(column(site, "calls", "about")) == {"b", "c"}
    assert [row["id"] for row in Published(tmp_path / "omop.duckdb").rows(published_tables("ward").ids)] == [2]
    assert record.notes[-1].endswith("the digests that keep them out.")


def test_a_table_that_punctuates_an_excluded_persons_id_is_refused_unless_that_is_another_person(site):
    files = {"source/people.csv": "mrn,born\n1001,1970\n", "source/calls.csv": 'mrn,about\n1001,a\n"1,001",b\n'}
    with_calls(site, files | {LIST: "mrn\n1001\n"}, OPT_OUTS)
    assert "only in the punctuation of their id" in refusal(site.run)
    with_calls(site, {"source/people.csv": 'mrn,born\n1001,1970\n"1,001",1971\n'}, OPT_OUTS).run()
    assert column(site, "calls", "about") == ["b"]


@pytest.mark.parametrize("people", ["mrn,born\nH1,1970\nH2,1971\n", "mrn,nhs,born\nH1,,1970\nH2,,1971\n"])
def test_they_do_not_come_back_when_a_delivery_lacks_the_column_that_the_list_has(site, people):
    with_calls(site, BOTH | {LIST: "nhs\n91\n"}, style="replace").run()
    with_calls(site, {"source/people.csv": people}, MAYBE_NOBODY, style="replace")
    assert "has the column 'nhs', with its values" in refusal(site.run)
