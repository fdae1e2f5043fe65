"""What a decision does to a code's rows, which concepts it refuses, and how it is undone."""

import json
import random

import duckdb
import pytest
from mappings.ward import (
    CONCEPTS,
    GLUCOSE,
    HEART,
    HISTORY,
    ICD,
    IN_URINE,
    MG_DL,
    MMOL_L,
    PIPELINE,
    POSITIVE,
    SODIUM,
    approved,
    cli,
    make_ward,
    to,
    write_vocabulary,
)
from pipeline.helpers import write_files

import suture
from suture import SutureError
from suture.api.running import run_pipeline
from suture.mappings.bulk import apply_bulk, plan_bulk
from suture.mappings.decisions import ConflictError, LockedError
from suture.mappings.effects import effect, outcome
from suture.vocabulary.model import Match


def suggest(project, **matches):
    found = {("Lab", code): [Match(CONCEPTS[n], score, "") for n, score in each] for code, each in matches.items()}
    with project.writing():
        project.suggested.save(found)


@pytest.fixture(scope="module")
def two_targets(tmp_path_factory):
    """A vocabulary that maps LOINC's 1-1 to two concepts."""
    return write_vocabulary(tmp_path_factory.mktemp("two"), links=[(ICD, HEART, "Maps to")])


@pytest.fixture
def known(tmp_path, two_targets):
    project = suture.MappingProject(make_ward(tmp_path / "known", two_targets))
    (tmp_path / "codes.csv").write_text("code,count\n1-1,309\n")
    suture.add_codes(project, tmp_path / "codes.csv", vocabulary="LOINC")
    return project


def test_the_vocabularys_targets_are_shown_and_not_dropped_unseen(known):
    shown = cli(known.folder, "review", "1-1")
    assert "309 rows makes 2 rows: Glucose in Urine (102) in measurement, and Heart disease (105) in condition" in shown
    one = ("review", "1-1", "--approve", "--concept", IN_URINE)
    loss = "The converted data loses 309 rows, because Heart disease (105) will no longer be recorded"
    assert loss in cli(known.folder, *one, "--dry-run")
    assert loss in " ".join(cli(known.folder, *one, status=1).split())
    assert loss in cli(known.folder, "review", keys="/\nurine\n1\nn\nq\n")
    assert known.code("1-1").mappings == ()
    assert "No row changes" in cli(known.folder, "review", "1-1", "--approve")
    assert approved(known.code("1-1")) == [IN_URINE, HEART]
    known.undo()
    assert approved(known.decide("1-1", "approved", [SODIUM], add=True)) == [IN_URINE, SODIUM, HEART]
    known.undo()
    assert loss in cli(known.folder, *one, "--only")
    assert approved(known.code("1-1")) == [IN_URINE]


def test_python_drops_none_of_the_vocabularys_targets_unasked(known):
    with pytest.raises(SutureError, match="loses 309 rows"):
        known.decide("1-1", "approved", [IN_URINE])
    assert known.code("1-1").mappings == ()
    assert approved(known.decide("1-1", "approved", [IN_URINE], only=True)) == [IN_URINE]
    known.undo()
    cli(known.folder, "review", keys="/\nurine\n1\ny\nq\n")
    assert approved(known.code("1-1")) == [IN_URINE]


@pytest.mark.slow
def test_a_run_gives_the_rows_what_was_said(known):
    suture.add_column(known, "labs.test")
    before = known.code(("LOINC", "1-1"))
    said = effect(known, before, known.decide(before, "ignored")).words
    assert said.startswith("No row changes.") and said.endswith("That comes from the vocabulary.")
    suture.add_column(known, "labs.test", vocabulary="Lab")
    assert "finds this code in LOINC first" in outcome(known, known.decide(("Lab", "1-1"), "approved", [SODIUM])).words
    history = known.decide("FH", "approved", [to(HEART), to(MG_DL, "Maps to unit")])
    assert "is not used, because no target has a column for it" in outcome(known, history).words
    known.decide("GLU", "approved", [GLUCOSE, HISTORY])
    assert "Each of its 2 rows gets concept 0" in outcome(known, known.decide("NA", "ignored")).words
    suture.generate_script(known)
    run_pipeline(known.folder)
    tables = {"measurement": "measurement", "observation": "observation", "condition_occurrence": "condition"}
    query = " UNION ".join(f"SELECT {p}_source_value, {p}_concept_id FROM {table}" for table, p in tables.items())
    with duckdb.connect(known.folder / "target.duckdb", read_only=True) as target:
        rows = set(target.sql(query).fetchall())
    outcomes = [(code.code, outcome(known, code).main) for code in known.codes().codes]
    assert rows == {(code, n) for code, main in outcomes for n in [m.concept_id for m in main] or [0]}


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        ("mg/dl", ["--concept", HEART], "domain Condition, but unit_concept_id takes only Unit"),
        ("mg/dl", ["--concept", MG_DL, "--concept", MMOL_L], "only one target"),
        ("mg/dl", ["--concept", MG_DL, "--value", POSITIVE], "cannot have a value"),
        ("GLU", ["--concept", MG_DL], "cannot be what a clinical row records"),
        ("GLU", ["--concept", GLUCOSE, "--unit", HEART], "a code's unit takes only Unit"),
        ("GLU", ["--concept", GLUCOSE, "--unit", MG_DL, "--unit", MMOL_L], "only one unit"),
        ("GLU", ["--concept", GLUCOSE, "--value", MG_DL], "cannot be a value"),
    ],
)
def test_a_concept_that_cannot_go_in_the_column_is_refused(project, ward, code, options, message):
    (ward / "units.csv").write_text("code\nmg/dl\n")
    suture.add_codes(project, ward / "units.csv", vocabulary="UCUM")
    assert message in " ".join(cli(ward, "review", code, "--approve", *options, status=1).split())
    assert project.code(code).mappings == ()


def test_an_imported_misfit_is_flagged_and_replaces_no_decision(project, ward):
    project.decide("NA", "approved", [to(SODIUM)])
    lines = [f"UCUM,mg/dl,{HEART}", f"Lab,GLU,{GLUCOSE}", f"Lab,GLU,{MG_DL}", f"Lab,NA,{MMOL_L}", f"Lab,FH,{HISTORY}"]
    (ward / "theirs.csv").write_text("\n".join(["source_vocabulary_id,source_code,target_concept_id", *lines]))
    said = " ".join(cli(ward, "import", ward / "theirs.csv", "--overwrite").split())
    assert "cannot go in the code's column: 3" in said and "unit_concept_id takes only Unit" in said
    codes = project.codes().codes
    assert {code.code: (code.status, approved(code)) for code in codes} == {
        "mg/dl": ("flagged", []),
        "GLU": ("flagged", []),
        "NA": ("approved", [SODIUM]),
        "FH": ("approved", [HISTORY]),
    }
    assert "cannot be what a clinical row records" in project.code("GLU").comments[0].text
    cli(ward, "import", ward / "theirs.csv", "--overwrite")
    assert project.codes().codes == codes


def test_a_misfit_imported_with_no_vocabulary_stops_the_run(project, ward):
    bindings = ward / "suture.local.yaml"
    bound = bindings.read_text()
    bindings.write_text("source: source\ntarget: target.duckdb\n")
    (ward / "theirs.csv").write_text(f"source_vocabulary_id,source_code,target_concept_id\nUCUM,mg/dl,{HEART}\n")
    cli(ward, "import", ward / "theirs.csv")
    bindings.write_text(bound)
    cli(ward, "generate")
    with pytest.raises(SutureError, match=r"'mg/dl' in UCUM cannot be used.*unit_concept_id takes only Unit"):
        suture.Pipeline(ward).run()
    cli(ward, "review", "mg/dl", "--approve", "--concept", MG_DL, "--only")
    assert suture.Pipeline(ward).run().status == "done"


def test_many_codes_must_still_fit_when_they_are_saved(project, ward):
    suggest(project, GLU=[(GLUCOSE, 0.95)])
    plan = plan_bulk(project, "approved", project.codes().codes)
    as_units = PIPELINE.replace("[LOINC, Lab]", "LOINC").replace("unit: unit", "unit: {column: unit, vocabulary: Lab}")
    write_files(ward, {"pipeline.yaml": as_units})
    assert (len(plan.codes), apply_bulk(project, plan), project.code("GLU").mappings) == (1, 0, ())


def test_many_codes_leave_out_those_that_someone_commented_on(project):
    suggest(project, GLU=[(GLUCOSE, 0.95)], NA=[(SODIUM, 0.95)])
    project.comment("GLU", "This one is in urine", by="bo")
    plan = plan_bulk(project, "approved", project.codes().codes)
    assert [each.code.code for each in plan.codes] == ["NA"]
    project.comment("NA", "So is this", by="bo")
    assert apply_bulk(project, plan) == 0


def test_ignoring_many_codes_shares_no_name_or_rare_note(project, ward):
    codes = "code,count\nXYZ,1\nDr Vrell,40\ntold her son at home,1\nsee paper notes,40\n"
    write_files(ward, {"more.csv": codes})
    suture.add_codes(project, ward / "more.csv", vocabulary="Lab")
    apply_bulk(project, plan_bulk(project, "ignored", project.codes().codes))
    shared = (ward / "mappings/mappings.jsonl").read_text()
    assert [word in shared for word in ("XYZ", "paper", "Vrell", "her son")] == [True, True, False, False]


def test_a_code_counts_as_mapped_only_if_a_run_would_load_it(project):
    project.decide("GLU", "approved", [GLUCOSE])
    project.review("GLU", "approved", by="bo")
    project.review("GLU", "rejected", by="cy")
    assert project.coverage().covered_rows == 60
    suture.generate_script(project, rule="unanimous")
    assert project.coverage().covered_rows == 0


def test_a_flagged_misfit_cannot_be_approved_by_a_review(project):
    project.decide("GLU", "flagged", [to(MG_DL)])
    with pytest.raises(SutureError, match="domain Unit"):
        project.review("GLU", "approved", by="bo")


def test_a_decision_takes_the_suggestion_that_was_seen(project):
    suggest(project, GLU=[(GLUCOSE, 0.9)])
    seen = project.code("GLU")
    suggest(project, GLU=[(IN_URINE, 0.95)])
    project.comment("GLU", "A comment is no conflict", by="bo")
    assert approved(project.decide(seen, "approved")) == [GLUCOSE]
    with pytest.raises(ConflictError):
        project.decide(seen, "approved", [SODIUM])


def test_only_drops_what_is_not_named(project):
    project.decide("GLU", "approved", [to(GLUCOSE), to(MG_DL, "Maps to unit")])
    assert approved(project.decide("GLU", "approved", [GLUCOSE])) == [GLUCOSE, MG_DL]
    assert approved(project.decide("GLU", "approved", [GLUCOSE], only=True)) == [GLUCOSE]


@pytest.mark.parametrize("seed", range(3))
def test_undo_goes_back_through_every_state(project, seed):
    pick, states = random.Random(seed).choice, []
    for n in range(12):
        states.append(project.codes().codes)
        code = pick(states[-1])
        changes = [
            lambda code=code, n=n: project.comment(code, f"note {n}"),
            lambda code=code, n=n: project.decide(code, "approved", [to(pick([GLUCOSE, SODIUM]))], comment=str(n)),
            lambda code=code, n=n: project.decide(code, pick(["ignored", "flagged"]), comment=str(n)),
            *[lambda code=code: project.remove([code])] * (len(states[-1]) > 1),
        ]
        pick(changes)()
    for state in reversed(states):
        project.undo()
        assert suture.MappingProject(project.folder).codes().codes == state
    with pytest.raises(SutureError, match="no change that can be undone"):
        project.undo()


def test_undo_takes_back_only_your_own_work(project, ward):
    project.decide("NA", "ignored")
    project.decide("GLU", "approved", [to(GLUCOSE)], comment="serum")
    project.review("GLU", "approved", by="bo")
    with pytest.raises(SutureError, match="another one"):
        project.undo(project.history("NA")[0].id)
    assert "cannot be undone" in cli(ward, "undo")
    assert "you had ignored NA" in cli(ward, "undo")
    assert (project.code("NA").status, len(project.code("GLU").mappings[0].reviews)) == ("unchecked", 1)
    changes = json.loads(cli(ward, "history", "GLU", "--json"))
    assert [(c["by"], c["detail"], c["is_undone"]) for c in changes] == [
        ("bo", "Glucose in Serum or Plasma (101): approved", False),
        ("ann", 'Glucose in Serum or Plasma (101): approved; "serum"', False),
    ]
    assert "ignored NA (undone)" in cli(ward, "history")


def test_codes_are_removed_after_a_look_and_never_with_anothers_work(project, ward):
    project.comment("NA", "mine", by="bo")
    assert "Give --yes" in cli(ward, "remove", "--source-vocabulary", "Lab")
    with pytest.raises(LockedError, match="work of bo on 1 code"):
        project.remove(["GLU", "NA"])
    cli(ward, "remove", status=2)
    cli(ward, "remove", "FH")
    assert project.codes().total == 2
    cli(ward, "remove", "--source-vocabulary", "Lab", "--yes", "--unlock")
    assert project.codes().total == 0
    cli(ward, "undo")
    assert (project.code("NA").comments[0].text, project.code("GLU").rows) == ("mine", 60)


def test_many_codes_get_exactly_what_was_listed(project, ward):
    write_files(ward, {"more.csv": "code,count\nU,5\n1-1,4\nK,3\nLATE,2\n"})
    suture.add_codes(project, ward / "more.csv", vocabulary="Lab")
    strong = {"GLU": GLUCOSE, "U": MG_DL, "1-1": SODIUM, "LATE": SODIUM}
    suggest(project, NA=[(SODIUM, 0.89)], **{code: [(n, 0.9)] for code, n in strong.items()})
    assert "Approve 2 codes with 62 rows? Nothing was changed." in cli(ward, "bulk", "--approve")
    plan = plan_bulk(project, "approved", project.codes().codes)
    assert sorted(plan.left_out.values()) == [1, 1, 1, 2]
    suggest(project, GLU=[(IN_URINE, 1)])
    project.decide("LATE", "flagged", by="bo")
    assert apply_bulk(project, plan) == 1
    assert (approved(project.code("GLU")), project.code("LATE").status) == ([GLUCOSE], "flagged")
    assert "Ignored 3 codes" in cli(ward, "bulk", "--ignore", "--max-rows", 5, "--yes")
    project.undo()
    assert project.coverage().codes.items() >= {"ignored": 0, "approved": 1}.items()
