"""Someone who was excluded stays out whatever later deliveries say, until the site confirms that they may come back."""

from random import Random
from zipfile import ZipFile

import pytest
from backends.sites import Site
from fhir.test_links_and_deletions import as_lines, patient
from ids.opting_out import OPT_OUTS
from ids.test_excluded_persons import COPY, LIST, column, refusal
from rules.harness import invoke

import suture
from suture.backends.registry import open_target
from suture.pipeline.exclusion.history import History, SourceIds
from suture.pipeline.exclusion.keys import Keys
from suture.pipeline.state import TargetState

PEOPLE = "source/people.csv"
BY_NHS = OPT_OUTS | {"column": "nhs", "person_columns": {"source.people": "mrn"}}
COMING_BACK = "whom an earlier run excluded"


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site", "duckdb", tmp_path / "omop.duckdb")


def lines(header, *rows):
    return "".join(f"{row}\n" for row in (header, *rows))


def copying(site, files=None, excluded=OPT_OUTS, **more):
    return site.script(COPY, files, exclude_persons=excluded, **more)


def test_a_merged_patient_stays_out_after_the_export_has_dropped_the_link(site):
    def delivered(*patients):
        files = {"source/Patient.ndjson": as_lines([*patients, patient("other")]), LIST: "id\nold\n"}
        excluded = OPT_OUTS | {"column": "id", "person_columns": {"source.patient": "id"}}
        script = "CREATE TABLE target.copied AS SELECT id FROM source.patient"
        record = site.script(script, files, exclude_persons=excluded).run()
        assert column(site, "copied", "id") == ["other"]
        return record

    delivered(patient("old", "replaced-by", "Patient/new"), patient("new"))
    assert "matched nobody" not in delivered(patient("new")).notes[-1]
    delivered()
    delivered(patient("new", "replaced-by", "Patient/newer"), patient("newer"))
    assert delivered(patient("newer")).ledger["patient"]["excluded"] == 1


@pytest.mark.parametrize("nhs", ["", "95"])
def test_someone_stays_out_after_their_listed_number_is_blanked_or_changed(site, nhs):
    script = f"{COPY}; CREATE TABLE target.jabs AS SELECT * FROM source.jabs"
    for number in ("91", nhs):
        files = {PEOPLE: lines("mrn,nhs", f"H1,{number}", "H2,92"), LIST: "nhs\n91\n"}
        files["source/jabs.csv"] = lines("nhs,jab", f"{number or 91},a", "92,b")
        record = site.script(script, files, exclude_persons=BY_NHS).run()
    assert (column(site, "copied", "mrn"), column(site, "jabs", "jab")) == (["H2"], ["b"])
    assert "1 of the list's ids found someone only by an earlier delivery" in record.notes[-1]


def test_the_list_can_release_someone_who_was_linked_to_it_by_mistake(site):
    others = "H3,93", "H4,94", "H5,95"
    copying(site, {PEOPLE: lines("mrn,nhs", "H1,91", "H2,91", *others), LIST: "nhs\n91\n93\n"}, BY_NHS).run()
    corrected = {PEOPLE: lines("mrn,nhs", "H1,", "H2,92", *others)}
    assert "`wrongly_linked`" in copying(site, corrected, BY_NHS).run().notes[-1]
    assert column(site, "copied", "mrn") == ["H4", "H5"]
    # H1 is on another id's row, and the source still links H3.
    released = {LIST: "nhs,not_mrn\n91,h2\n93,H3\n93,H1\n"}
    record = copying(site, released, BY_NHS | {"wrongly_linked": "not_mrn"}).run()
    assert any("1 person came back" in note for note in record.notes)
    assert column(site, "copied", "mrn") == ["H2", "H4", "H5"]
    copying(site, {LIST: "nhs\n91\n93\n"}, BY_NHS).run()
    assert column(site, "copied", "mrn") == ["H2", "H4", "H5"]


def test_their_rows_stay_out_after_the_visit_that_led_to_them_has_gone(site):
    script = f"{COPY}; CREATE TABLE target.notes AS SELECT * FROM source.notes"
    files = {"source/notes.csv": "stay,words\nS1,a\nS2,b\nS3,c\n", LIST: "mrn\nH1\n"}
    for stays in (["S1,H1", "S2,H2"], ["S2,H2"]):
        site.script(script, files | {PEOPLE: lines("stay,mrn", *stays)}, exclude_persons=OPT_OUTS).run()
        assert column(site, "notes", "words") == ["b", "c"]


@pytest.mark.parametrize(("listed", "count"), [((), 2), (("H1",), 1), (("H3", "H4"), 2), (("H2", "H8", "H9"), 1)])
def test_nobody_comes_back_until_the_site_confirms_how_many_have_withdrawn(site, listed, count):
    everyone = [f"H{n}" for n in range(1, 6)]
    copying(site, {PEOPLE: lines("mrn", *everyone), LIST: "mrn\nH1\nH2\n"}).run()
    copying(site, {LIST: lines("mrn", *listed)})
    said = refusal(site.run, accept_delivery=True, new_ids=True)
    assert f"{count} person" in said and COMING_BACK in said and f"--accept-withdrawals {count}" in said
    assert COMING_BACK in refusal(site.run, accept_withdrawals=count - 1)
    assert column(site, "copied", "mrn") == everyone[2:]
    assert any("came back" in note for note in site.resume(accept_withdrawals=count).notes)
    site.run()
    assert column(site, "copied", "mrn") == [mrn for mrn in everyone if mrn not in listed]


def test_a_wrong_list_is_noticed_when_an_excluded_person_is_delivered_again(site):
    copying(site, {PEOPLE: "mrn\nH1\nH2\nH3\n", LIST: "mrn\nH1\n"}).run()
    copying(site, {PEOPLE: "mrn\nH2\nH3\n", LIST: "mrn\nH2\n"}).run()
    assert COMING_BACK in refusal(copying(site, {PEOPLE: "mrn\n h1\nH2\nH3\n"}).run)


def test_a_list_that_has_lost_its_leading_zeros_does_not_swap_two_persons(site):
    copying(site, {PEOPLE: "mrn\n007\n7\n8\n", LIST: "mrn\n007\n"}).run()
    site.run()
    assert column(site, "copied", "mrn") == ["7", "8"]
    copying(site, {LIST: "mrn\n7\n"}).run()
    assert column(site, "copied", "mrn") == ["8"]


def test_a_first_list_must_mostly_match_and_may_then_grow(site):
    files = {PEOPLE: lines("mrn", 11, 12, 13), LIST: lines("mrn", 11, 21, 22, 23)}
    said = refusal(copying(site, files).run)
    assert "only 1 of the 4 ids" in said and "min_matched" in said
    assert "only 1 of the 4 ids" in refusal(copying(site, excluded=OPT_OUTS | {"min_matched": 0.3}).run)
    copying(site, excluded=OPT_OUTS | {"min_matched": 0.2}).run()
    copying(site, {LIST: lines("mrn", 11, *range(21, 30))}).run()
    assert column(site, "copied", "mrn") == ["12", "13"]


def test_a_list_like_the_last_one_proves_nothing_once_its_persons_have_left(site):
    copying(site, {PEOPLE: lines("mrn", 11, 12, 13), LIST: "mrn\n11\n"}).run()
    assert "matches nobody" in refusal(copying(site, {PEOPLE: lines("mrn", 12, 13), LIST: "mrn\n21\n"}).run)


def test_a_source_whose_persons_all_have_new_ids_of_the_same_form_is_refused(site):
    copying(site, {PEOPLE: lines("mrn", 11, 12, 13), LIST: "mrn\n11\n"}).run()
    assert "matches nobody" in refusal(copying(site, {PEOPLE: lines("mrn", 51, 52, 53)}).run)


def test_a_delivery_of_only_new_rows_need_not_have_any_earlier_person(site):
    load = {"from": "source.people", "into": "target.copied", "style": "append"}
    pipeline = {"steps": [{"name": "copy", "load": load}], "exclude_persons": OPT_OUTS}
    for people in ((11, 12), (13,)):
        site.write(pipeline, {PEOPLE: lines("mrn", *people), LIST: "mrn\n11\n"}).run()
    assert column(site, "copied", "mrn") == ["12", "13"]
    assert "matches nobody" in refusal(site.write(pipeline, {PEOPLE: "mrn\nRX11\n"}).run)


def test_trials_samples_plans_and_a_new_target_know_what_the_target_remembers(site, tmp_path):
    more = {"reconcile": {"source": {"patients": {"table": "people", "id": "mrn"}}}}
    copying(site, {PEOPLE: "mrn,nhs\nH1,91\nH2,92\n", LIST: "nhs\n91\n"}, BY_NHS, **more).run()
    copying(site, {PEOPLE: "mrn,nhs\nH1,\nH2,92\n"}, BY_NHS, **more)
    (moved := Site(site.folder, "duckdb", tmp_path / "new.duckdb")).run(ids_from=tmp_path / "omop.duckdb")
    moved.run()
    (site.folder / "suture.local.yaml").write_text(f"source: source\ntarget: {tmp_path / 'omop.duckdb'}\n")
    (trial := Site(site.folder, "duckdb", tmp_path / "trial.duckdb")).run()
    (pipeline := suture.Pipeline(site.folder)).run(sample=2)
    for each in (moved, trial, Site(site.folder, "duckdb", site.folder / ".suture/sample.duckdb")):
        assert column(each, "copied", "mrn") == ["H2"]

    (site.folder / LIST).write_text("nhs\n")
    assert COMING_BACK in refusal(pipeline.plan)
    assert pipeline.plan(accept_withdrawals=1).rows["copied"].added == 1
    assert COMING_BACK in refusal(pipeline.run)
    invoke("pipeline", "resume", "--accept-withdrawals", "1", "--pipeline", site.folder)
    assert column(site, "copied", "mrn") == ["H1", "H2"]


def test_the_target_does_not_have_what_it_takes_to_test_an_id(site, tmp_path):
    def remembered(each):
        copying(each, {PEOPLE: "mrn\nH1\nH2\n", LIST: "mrn\nH1\n"}).run()
        return TargetState.read(open_target(each.options().target).published().state, "ward").excluded

    ours, other = remembered(site), Site(tmp_path / "other" / "site", "duckdb", tmp_path / "other.duckdb")
    assert remembered(other)["persons"] != ours["persons"]
    assert History(Keys(site.folder), ours).is_mostly_among({"H1"})
    assert not History(Keys(other.folder), ours).is_mostly_among({"H1"})

    key = (file := site.folder / "exclusion.key").read_text().strip()
    assert file.stat().st_mode & 0o077 == 0 and "/exclusion.key" in (site.folder / ".gitignore").read_text()
    suture.Pipeline(site.folder).export(tmp_path / "sent.zip")
    assert "exclusion.key" not in ZipFile(tmp_path / "sent.zip").namelist()
    assert [path for path in tmp_path.rglob("*") if path.is_file() and key.encode() in path.read_bytes()] == [file]


def test_a_run_without_the_key_is_refused_until_it_is_given_or_given_up(site, monkeypatch):
    copying(site, {PEOPLE: "mrn,nhs\nH1,91\nH2,92\nH3,93\n", LIST: "nhs\n91\n93\n"}, BY_NHS).run()
    key = (file := site.folder / "exclusion.key").read_text()
    file.write_text(key[:40])
    copying(site, {PEOPLE: "mrn,nhs\nH1,\nH2,92\nH3,93\n"}, BY_NHS)
    assert "the key for excluded persons is damaged" in refusal(site.run)
    file.unlink()
    assert "earlier runs excluded 2 persons, and the key that recognises them is missing" in refusal(site.run)

    with monkeypatch.context() as environment:
        environment.setenv("SUTURE_EXCLUSION_KEY", key)
        site.run()
    assert column(site, "copied", "mrn") == ["H2"]

    assert "--accept-withdrawals 2" in refusal(lambda: site.run(accept_withdrawals=1))
    record = site.resume(accept_withdrawals=2)
    assert column(site, "copied", "mrn") == ["H1", "H2"] and "The key was missing" in " ".join(record.notes)
    assert site.run(full=True).status == "done"


@pytest.mark.parametrize("seed", range(5))
def test_the_history_finds_exactly_those_whom_a_plain_record_would(seed, tmp_path):
    random, stored, record = Random(seed), {}, set()
    for _ in range(12):
        listed = {f"N{n}" for n in random.sample(range(20), random.randrange(20))}
        numbers = {f"P{n}": f"N{random.choice([n, n, n + 1, 99])}" for n in random.sample(range(20), 14)}
        excluded = {(number, person) for person, number in numbers.items() if number in listed}

        def divided(pairs, numbers=numbers):
            theirs = {person for _, person in pairs}
            return SourceIds(theirs, numbers.keys() - theirs, ())

        history, included = History(Keys(tmp_path), stored), divided(excluded).included
        found = history.still_listed(listed, divided(excluded))
        held = {(number, person) for number, persons in found.items() for person in persons}
        assert held == {(number, person) for number, person in record if number in listed and person in included}
        ids = divided(excluded := excluded | held)
        withdrawn = {(number, person) for number, person in record if person in ids.included}
        coming_back = history.coming_back(listed, ids)
        assert len(coming_back) == len(withdrawn)
        history.forget(coming_back)
        history.remember({number: {p for n, p in excluded if n == number} for number, _ in excluded}, ids)
        record = {pair for pair in record if pair[0] not in dict(withdrawn)} | excluded
        stored = history.stored()
