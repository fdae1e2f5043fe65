"""A new release of the vocabulary never changes what an approved mapping gives without someone deciding so."""

import json

import pytest
from mappings.ward import (
    CONCEPTS,
    FILES,
    GLUCOSE,
    HEART,
    HISTORY,
    IN_URINE,
    MG_DL,
    MMOL_L,
    PIPELINE,
    POSITIVE,
    SODIUM,
    approved,
    cli,
    to,
    write_vocabulary,
)
from pipeline.helpers import query, resume, rows, run, write_files
from pipeline.valid_cdm import ALWAYS

import suture
from suture.core.errors import ChecksFailedError

MEASURED = "measurement_source_value, measurement_concept_id, value_as_concept_id, unit_concept_id"
REPLACED_BY = "Concept replaced by"
HEADER = "patient,taken,test,name,result,unit\n"
BY_HAND = f"""INSERT INTO target.source_to_concept_map (
    source_code, source_concept_id, source_vocabulary_id, target_concept_id, target_vocabulary_id,
    valid_start_date, valid_end_date
)
SELECT code, 0, 'Lab', concept_id, 'LOINC', {ALWAYS} FROM (VALUES
    ('GLU', {GLUCOSE}),  -- was always {GLUCOSE}
    ('UNUSED', {GLUCOSE})
) AS m (code, concept_id);
""".replace("\n", "\r\n")


@pytest.fixture
def upgrade(ward, tmp_path):
    """Binds the ward to a release in which these concepts have a fault."""

    def upgrade(*outdated, links=(), fault="invalid"):
        changes = {"invalid": {"invalid_reason": "U"}, "not standard": {"standard_concept": None}, "gone": {}}[fault]
        concepts = {n: c._replace(**changes) if n in outdated else c for n, c in CONCEPTS.items()}
        concepts = {n: c for n, c in concepts.items() if changes or n not in outdated}
        vocab = write_vocabulary(tmp_path / "next", concepts, links)
        write_files(ward, {"suture.local.yaml": {"source": "source", "target": "target.duckdb", "vocab": str(vocab)}})

    return upgrade


def refusal(ward, work=run, **options):
    with pytest.raises(ChecksFailedError) as failure:
        work(ward, **options)
    return str(failure.value)


def concepts(ward):
    return dict(query(ward, "SELECT measurement_source_value, measurement_concept_id FROM measurement"))


def map_glucose(project, *targets, form="both"):
    project.decide("GLU", "approved", targets or [to(GLUCOSE)])
    suture.generate_script(project, form=form)
    run(project.folder)


def map_by_hand(ward, script=BY_HAND):
    pipeline = PIPELINE.replace("- name: labs", "- {name: mine, sql: mine.sql}\n- name: labs")
    run(write_files(ward, {"pipeline.yaml": pipeline, "mine.sql": script.encode()}))


@pytest.mark.parametrize(
    ("form", "fault"), [("both", "invalid"), ("concepts", "not standard"), ("source-to-concept-map", "invalid")]
)
def test_a_run_stops_until_the_successor_is_accepted(project, ward, upgrade, form, fault):
    map_glucose(project, form=form)
    upgrade(GLUCOSE, links=[(GLUCOSE, IN_URINE, REPLACED_BY if fault == "invalid" else "Maps to")], fault=fault)
    assert "1 mapping, for 3 rows" in cli(ward, "outdated", status=3)
    write_files(ward, {"source/labs.csv": FILES["source/labs.csv"] + "p,2020-02-01,GLU,Glucose,90,\n"})
    message = refusal(ward)
    assert "1 code cannot be applied to 4 rows" in message and "suture concepts accept-successors" in message
    assert "GLU" not in message and concepts(ward)["GLU"] == GLUCOSE
    assert "1 mapping, for 4 rows" in cli(ward, "outdated", status=3)
    assert refusal(ward, resume) == message
    cli(ward, "accept-successors", "--by", "bob", "--comment", "August's release")
    old, new = project.code("GLU").mappings
    assert (old.status, old.author, new.concept_id, new.status, new.author) == (
        "invalid",
        "ann",
        IN_URINE,
        "approved",
        "bob",
    )
    why = f"Concept {GLUCOSE} is {fault}, so it was replaced by its successor {IN_URINE}. August's release"
    assert [(c.by, c.text) for m in (old, new) for c in m.comments] == [("bob", why)] * 2
    assert "Every target is valid" in cli(ward, "outdated")
    resume(ward)
    assert (concepts(ward)["GLU"], project.code("GLU").rows) == (IN_URINE, 4)


def test_each_part_of_a_mapping_is_followed_and_the_others_stay(project, ward, upgrade):
    project.decide("NA", "approved", [to(SODIUM), to(MG_DL, "Maps to unit")])
    project.review("NA", "approved", by="bob")
    project.decide("FH", "approved", [to(HISTORY), to(HEART, "Maps to value")])
    map_glucose(project)
    upgrade(MG_DL, HEART, links=[(MG_DL, MMOL_L, REPLACED_BY), (HEART, POSITIVE, REPLACED_BY)])
    assert "2 codes cannot be applied to 3 rows" in refusal(ward)
    cli(ward, "accept-successors")
    run(ward)
    assert ("NA", SODIUM, None, MMOL_L) in rows(ward, "measurement", MEASURED)
    assert rows(ward, "observation", "observation_concept_id, value_as_concept_id") == [(HISTORY, POSITIVE)]


def test_a_row_with_an_outdated_code_and_unit_counts_once(project, ward, upgrade):
    run(ward)
    suture.add_unmapped(project)
    project.decide("mg/dl", "approved", [to(MG_DL)])
    project.decide("positive", "approved", [to(POSITIVE)])
    map_glucose(project)
    upgrade(GLUCOSE, MG_DL, POSITIVE, fault="gone")
    assert "3 codes cannot be applied to 3 rows" in refusal(ward)
    assert "for up to 6 rows" in cli(ward, "outdated", status=3)


@pytest.mark.parametrize(
    ("links", "fault", "reason"),
    [
        ([], "gone", "it has no successor"),
        ([(GLUCOSE, SODIUM, "Maps to"), (GLUCOSE, IN_URINE, "Maps to")], "invalid", "it has several successors"),
        ([(GLUCOSE, HISTORY, "Maps to"), (GLUCOSE, HEART, "Maps to value")], "not standard", "needs a value"),
    ],
)
def test_a_person_decides_where_the_vocabulary_does_not(project, ward, upgrade, links, fault, reason):
    map_glucose(project, to(GLUCOSE), to(MG_DL, "Maps to unit"))
    upgrade(GLUCOSE, links=links, fault=fault)
    printed = cli(ward, "accept-successors", status=3)
    assert reason in printed and "--choose OLD=NEW" in printed
    assert "1 code" in refusal(ward)
    assert "not a valid standard" in cli(ward, "accept-successors", "--choose", f"{GLUCOSE}={GLUCOSE}", status=1)
    assert "not the outdated target" in cli(ward, "accept-successors", "--choose", f"{SODIUM}={IN_URINE}", status=1)
    cli(ward, "accept-successors", "--choose", f"{GLUCOSE}={IN_URINE}")
    assert approved(project.code("GLU")) == [IN_URINE, MG_DL]
    resume(ward)
    assert concepts(ward)["GLU"] == IN_URINE


def test_one_of_two_targets_can_be_given_up(project, ward, upgrade):
    map_glucose(project, to(GLUCOSE), to(IN_URINE))
    upgrade(GLUCOSE)
    assert "1 code cannot be applied to 3 rows" in refusal(ward)
    cli(ward, "accept-successors", "--choose", f"{GLUCOSE}=0")
    cli(ward, "outdated")
    run(ward)
    assert (approved(project.code("GLU")), concepts(ward)["GLU"]) == ([IN_URINE], IN_URINE)


def test_a_successor_that_is_approved_already_keeps_its_author_and_reviews(project, ward, upgrade):
    project.decide("GLU", "approved", [to(GLUCOSE), to(IN_URINE)])
    _, successor = project.review("GLU", "approved", by="bob").mappings
    upgrade(GLUCOSE, links=[(GLUCOSE, IN_URINE, REPLACED_BY)])
    cli(ward, "accept-successors", "--by", "cy")
    assert project.code("GLU").approved() == [successor]


@pytest.mark.parametrize("status", ["rejected", "flagged"])
def test_a_successor_that_someone_doubted_is_not_accepted(project, ward, upgrade, status):
    project.decide("GLU", "approved", [to(GLUCOSE)])
    project.decide("GLU", status, [to(IN_URINE)], by="bob")
    upgrade(GLUCOSE, links=[(GLUCOSE, IN_URINE, REPLACED_BY)])
    assert f"its successor was {status}" in cli(ward, "accept-successors", status=3)


def test_a_remapped_code_does_not_fall_back_on_the_vocabularys_mapping(project, ward, upgrade):
    suture.add_codes(project, write_files(ward, {"known.csv": "code\n1-1\n"}) / "known.csv", vocabulary="LOINC")
    project.decide("1-1", "approved", [to(SODIUM)])
    map_glucose(project)
    upgrade(SODIUM)
    assert "1 code cannot be applied to 1 row " in refusal(ward)


def test_a_mapping_that_no_row_uses_stops_nothing(project, ward, upgrade):
    # The step finds 1-1 in LOINC, before it tries Lab.
    suture.add_codes(project, write_files(ward, {"more.csv": "code\n1-1\n"}) / "more.csv", vocabulary="Lab")
    project.decide(("Lab", "1-1"), "approved", [to(GLUCOSE)])
    map_glucose(project)
    upgrade(GLUCOSE)
    kept = "p,2020-01-04,NA,Sodium,140,\np,2020-01-07,1-1,Known,7,\n" * 3
    run(write_files(ward, {"source/labs.csv": f"{HEADER}{kept}stranger,2020-01-01,GLU,Glucose,90,\n"}))
    assert "2 mappings, for 0 rows" in cli(ward, "outdated", status=3)
    write_files(ward, {"source/labs.csv": FILES["source/labs.csv"]})
    assert "1 code cannot be applied to 3 rows" in refusal(ward, steps=["labs"])


def test_a_run_of_one_step_loads_the_mappings_again_for_a_new_vocabulary(project, ward, upgrade, vocab):
    map_glucose(project)
    upgrade(GLUCOSE)
    run(write_files(ward, {"source/labs.csv": HEADER + "p,2020-01-04,NA,Sodium,140,\n" * 7}))
    run(write_files(ward, {"source/labs.csv": FILES["source/labs.csv"]}), steps=["labs"], vocab=vocab)
    assert concepts(ward)["GLU"] == GLUCOSE


def test_a_mapping_in_a_script_is_changed_there(ward, upgrade):
    map_by_hand(ward)
    upgrade(GLUCOSE, links=[(GLUCOSE, IN_URINE, REPLACED_BY)])
    listed = json.loads(cli(ward, "outdated", "--json", status=3).split("\nError")[0])
    assert [(o["code"], o["rows"], o["written_in"]) for o in listed] == [
        ("GLU", 3, "mine.sql, line 6"),
        ("UNUSED", 0, "mine.sql, line 7"),
    ]
    assert "1 code cannot be applied to 3 rows" in refusal(ward)
    cli(ward, "accept-successors", "--comment", "*/ SELECT 'x' /*/\n--")
    script = (ward / "mine.sql").read_bytes().decode()
    assert f"('GLU', {IN_URINE} /* ann, 20" in script and f"Concept {GLUCOSE} is invalid, so it was replaced" in script
    assert f" */),  -- was always {GLUCOSE}\r\n" in script and script.count("\r\n") == BY_HAND.count("\r\n")
    assert "No approved mapping is outdated" in cli(ward, "accept-successors")
    resume(ward)
    assert concepts(ward)["GLU"] == IN_URINE


INSERT = BY_HAND.partition("SELECT")[0]


@pytest.mark.parametrize(
    "rows",
    [
        "VALUES ('GLU', 0, 'Lab', {0}, 'LOINC', {2}),\n('NA', 0, 'Lab', {1}, 'LOINC', {2})",
        "SELECT 'NA', 0, 'Lab', {1}, 'LOINC', {2} UNION ALL\nSELECT 'GLU', 0, 'Lab', {0}, 'LOINC', {2}",
        "SELECT code, 0, 'Lab', m.id, 'LOINC', {2} FROM (VALUES ('GLU', {0}), ('NA', {1})) AS m (code, id)",
        "WITH m (code, id, v) AS (VALUES ('GLU', {0}, 'LOINC'), ('NA', {1}, 'LOINC'))\n"
        "SELECT code, 0, 'Lab', id, v, {2} FROM m",
    ],
)
def test_a_successor_in_another_vocabulary_brings_its_vocabulary_to_its_row_alone(ward, upgrade, rows):
    map_by_hand(ward, INSERT + rows.format(GLUCOSE, SODIUM, ALWAYS))
    upgrade(GLUCOSE, links=[(GLUCOSE, HEART, "Maps to")])
    cli(ward, "accept-successors")
    run(ward, accept_delivery=True)
    found = query(ward, "SELECT source_code, target_concept_id, target_vocabulary_id FROM source_to_concept_map")
    assert sorted(found) == [("GLU", HEART, "SNOMED"), ("NA", SODIUM, "LOINC")]


def test_a_mapping_that_a_script_computes_is_left_to_its_author(ward, upgrade):
    script = BY_HAND.replace(f"', {GLUCOSE})", f"', {GLUCOSE - 1} + 1)")
    map_by_hand(ward, script)
    upgrade(GLUCOSE, links=[(GLUCOSE, IN_URINE, REPLACED_BY)])
    assert "1 code cannot be applied to 3 rows" in refusal(ward)
    assert "change it where you load it" in cli(ward, "accept-successors", status=3)
    assert (ward / "mine.sql").read_bytes() == script.encode()


def test_a_script_that_applies_the_mappings_is_stopped_too(project, ward, upgrade):
    script = """
        INSERT INTO target.measurement (measurement_id, person_id, measurement_concept_id, measurement_date,
            measurement_type_concept_id, measurement_source_value)
        SELECT row_number() OVER (ORDER BY taken), 1, coalesce(m.target_concept_id, 0), CAST(taken AS DATE), 0, test
        FROM source.labs LEFT JOIN target.source_to_concept_map m ON m.source_code = test"""
    pipeline = PIPELINE.partition("- name: labs")[0] + "- {name: labs, sql: labs.sql}\n"
    write_files(ward, {"pipeline.yaml": pipeline, "labs.sql": script})
    map_glucose(project)
    upgrade(GLUCOSE, links=[(GLUCOSE, IN_URINE, REPLACED_BY)])
    for work in (run, resume):
        assert "1 code cannot be applied to 3 rows of target.measurement" in refusal(ward, work)
    cli(ward, "accept-successors")
    resume(ward)
    assert concepts(ward)["GLU"] == IN_URINE


MAP = "target.source_to_concept_map m"
INNER_JOINS = {
    "plain": f"source.labs JOIN {MAP} ON m.source_code = test AND m.source_vocabulary_id = 'Lab'",
    "all but": f"source.labs JOIN {MAP} ON m.source_code = test AND m.source_vocabulary_id NOT IN ('Other')",
    "renamed": f"(SELECT taken, upper(test) AS source_code FROM source.labs) l JOIN {MAP} USING (source_code)",
    "computed": f"source.labs, {MAP} WHERE m.source_code = substr(test || '-x', 1, 3)",
    "staged": f"target.staged JOIN {MAP} ON m.source_code = local_code",
    "by concepts": """source.labs JOIN target.concept c ON c.concept_code = test
        JOIN (SELECT concept_id_1, concept_id_2 AS target_concept_id FROM target.concept_relationship
            WHERE relationship_id = 'Maps to') m ON m.concept_id_1 = c.concept_id""",
}


def join_in_a_script(ward, tables):
    script = f"""
        INSERT INTO target.measurement
            (person_id, measurement_concept_id, measurement_date, measurement_type_concept_id)
        SELECT 1, m.target_concept_id, CAST(taken AS DATE), 0 FROM {tables}"""
    steps = "".join(f"- {{name: {name}, sql: {name}.sql}}\n" for name in ("stage", "labs", "tidy"))
    files = {"pipeline.yaml": PIPELINE.partition("- name: labs")[0] + steps, "labs.sql": script}
    files["stage.sql"] = "CREATE TABLE target.staged AS SELECT taken, test AS local_code FROM source.labs"
    write_files(ward, files | {"tidy.sql": "DROP TABLE target.staged"})


@pytest.mark.parametrize("join", INNER_JOINS)
def test_a_scripts_inner_join_does_not_drop_the_rows_of_an_outdated_mapping(project, ward, upgrade, join):
    join_in_a_script(ward, INNER_JOINS[join])
    map_glucose(project)
    upgrade(GLUCOSE, links=[(GLUCOSE, IN_URINE, REPLACED_BY)])
    for work in (run, resume):
        assert "1 code cannot be applied to 3 rows of source.labs" in refusal(ward, work)
    cli(ward, "accept-successors")
    resume(ward)
    assert query(ward, "SELECT measurement_concept_id FROM measurement") == [(IN_URINE,)] * 3


@pytest.mark.parametrize(("vocabulary", "test"), [("Lab", "NA"), ("Other", "GLU")])
def test_a_script_is_not_stopped_by_the_code_in_another_column_or_vocabulary(project, ward, upgrade, vocabulary, test):
    join_in_a_script(ward, INNER_JOINS["plain"].replace("Lab", vocabulary))
    map_glucose(project)
    upgrade(GLUCOSE)
    assert run(write_files(ward, {"source/labs.csv": f"{HEADER}p,2021-01-01,{test},GLU,90,\n"})).status == "done"


def test_row_counts_are_the_last_runs_or_are_said_to_be_unknown(ward, upgrade):
    write_files(ward, {"old.csv": f"source_code,target_concept_id\nGLU,{GLUCOSE}\nXYZ,{SODIUM}\n"})
    cli(ward, "import", ward / "old.csv", "--source-vocabulary", "Lab")
    assert cli(ward, "list").count("not known") == 2 and "not known" in cli(ward, "status")
    cli(ward, "generate")
    upgrade(SODIUM)
    assert "whose rows are not known" in cli(ward, "outdated", status=3)
    run(ward)
    assert {code.code: code.rows for code in suture.MappingProject(ward).codes().codes} == {"GLU": 3, "XYZ": 0}
    assert "100% of their 3 rows." in cli(ward, "status")


def test_a_dated_mapping_stops_only_the_rows_of_its_period(ward, upgrade):
    script = (
        BY_HAND.partition("SELECT")[0]
        + f"""VALUES
        ('GLU', 0, 'Lab', {GLUCOSE}, 'LOINC', DATE '2000-01-01', DATE '2020-01-02'),
        ('GLU', 0, 'Lab', {IN_URINE}, 'LOINC', DATE '2020-01-03', DATE '2099-12-31')"""
    )
    map_by_hand(ward, script)
    upgrade(GLUCOSE)
    assert "1 code cannot be applied to 2 rows" in refusal(ward)
    run(write_files(ward, {"source/labs.csv": HEADER + "p,2021-01-01,GLU,Glucose,90,\n" * 7}))
    assert concepts(ward) == {"GLU": IN_URINE}


def test_a_successor_that_cannot_go_in_the_column_is_not_accepted(project, upgrade):
    project.decide("GLU", "approved", [to(GLUCOSE), to(MG_DL, "Maps to unit")])
    upgrade(GLUCOSE, MG_DL, links=[(GLUCOSE, MMOL_L, REPLACED_BY)])
    before, done = project.code("GLU"), suture.accept_successors(project, {MG_DL: [HEART]})
    assert [each.reason.partition(", ")[2] for each in done.undecided] == [
        "so it cannot be what a clinical row records",
        "but a code's unit takes only Unit",
    ]
    assert (done.replaced, project.code("GLU")) == ([], before)
