import pytest
from pipeline.helpers import write_files
from reconcile import test_comparing as coded

import suture
from suture.pipeline.ledger_rows import all_rows
from suture.pipeline.viewing import ReadBindings
from suture.quality.reconcile.running import (
    ReconcileOptions,
    missing_lines,
    rows_of_figure,
    source_rows_of,
    target_rows_of,
)

pytestmark = pytest.mark.slow

FILES = {
    "source/stays.csv": "id,ward,began,ended\n1,A,2024-01-01,2024-01-04\n2,B,2024-02-01,\n3,C,2024-03-01,2024-03-02\n",
    "source/wards.csv": "ward\nA\nB\nB\n",
}
SCRIPT = """
    CREATE TEMPORARY VIEW known AS SELECT * FROM source.stays WHERE id <> '0';
    CREATE TABLE target.stays AS
    WITH placed AS (SELECT s.* FROM known s JOIN source.wards w ON w.ward = s.ward)
    SELECT * FROM placed
    WHERE began > $since"""
VISITS = {"visits": {"table": "stays", "patient": "id", "start": "began", "end": "ended"}}


def test_every_engine_finds_the_same_losses(engine):
    files = FILES | {"source/stays.csv": FILES["source/stays.csv"] + "4,A,2024-04-01,\n5,A,2024-05-01,\n"}
    engine.script(SCRIPT, files, parameters={"since": "2024-02"}, reconcile={"source": VISITS, "target": VISITS}).run()
    run = engine.options()
    options = ReconcileOptions(source=run.source, target=run.target, spark=run.spark)
    result = suture.reconcile(engine.folder, options)
    found, visits = result.lost_rows, result.statistics.figure("visits")
    assert [(loss.clause, loss.id, loss.fate, loss.rows) for loss in found.losses] == [
        ("JOIN source.wards", "one.sql:4", "lost", 1),
        ("WHERE", "one.sql:6", "filtered", 1),
    ]
    assert [(repeat.id, repeat.repeated, repeat.written) for repeat in found.repeats] == [("one.sql:3", 1, 4)]
    assert (visits.source, visits.target) == (5, 4)
    for place, stay in (("one.sql:4", "3"), ("one.sql:3", "2")):
        assert [row[1] for row in suture.lost_rows(place, engine.folder, options).rows] == [stay]


def test_both_sides_of_a_one_to_many_join_have_fates(engine):
    """Every stay that is kept has two wards' rows, so the wards are not a mere lookup."""
    ledger = engine.script(SCRIPT, FILES, parameters={"since": "2024-02"}).run().ledger
    fates = {table: [counts[fate] for fate in ("loaded", "filtered", "lost")] for table, counts in ledger.items()}
    assert fates == {"stays": [1, 1, 1], "wards": [2, 1, 0]}


@pytest.mark.parametrize("name", ["postgres_site", "duckdb_into_postgres_site"])
def test_later_changes_are_shown_on_a_server(request, name):
    script = """
        CREATE TABLE target.stays AS SELECT id, ward FROM source.stays WHERE id = '1';
        MERGE INTO target.stays t USING source.stays s ON s.id = t.id
            WHEN NOT MATCHED THEN INSERT VALUES (s.id, s.ward);
        DELETE FROM target.stays t USING source.wards w WHERE w.ward = t.ward AND w.ward = 'B'"""
    site = request.getfixturevalue(name).script(script, FILES)
    site.run()
    options = ReconcileOptions(**site.options().bindings, only=["lost-rows"])
    result = suture.reconcile(site.folder, options)
    (loss,) = result.lost_rows.losses
    assert (loss.fate, loss.rows, result.findings) == ("filtered", 1, [])
    assert [row[1] for row in suture.lost_rows(loss.id, site.folder, options).rows] == ["2"]


HARM = """
    INSERT INTO target.condition_occurrence (condition_occurrence_id, person_id, condition_concept_id,
        condition_start_date, condition_type_concept_id, condition_source_value)
    VALUES (99, 1, 320128, DATE '2024-01-01', 0, 'I10');
    INSERT INTO target.visit_occurrence (visit_occurrence_id, person_id, visit_concept_id, visit_start_date,
        visit_end_date, visit_type_concept_id)
    VALUES (1, 1, 0, DATE '2024-01-01', DATE '2024-01-04', 0), (2, 2, 0, DATE '2024-03-01', DATE '2024-03-01', 0)"""


def test_every_engine_gives_the_same_verdicts_and_statistics(engine, duckdb_site, tmp_path):
    vocab = write_files(tmp_path, {name: text for name, text in coded.FILES.items() if "vocab/" in name}) / "vocab"
    files = FILES | {name: text for name, text in coded.FILES.items() if "source/" in name}
    files |= {"people.sql": coded.PEOPLE, "harm.sql": HARM, "events.sql": "SELECT * FROM source.events"}
    # With a query among the steps, it is the pipeline's own engine that compares.
    events = {key: value for key, value in coded.STEPS[1]["standardise"].items() if key != "from"}
    steps = [coded.STEPS[0], {"name": "events", "standardise": events | {"query": "events.sql"}}]
    mapping = {"source": VISITS | {"patients": {"table": "people", "id": "id", "gender": "sex"}}}
    pipeline, results = {"cdm": "5.4", "steps": [*steps, {"name": "harm", "sql": "harm.sql"}], "reconcile": mapping}, []
    for site in (duckdb_site, engine):
        site.write(pipeline, files).run(vocab=vocab)
        run = site.options(vocab=vocab)
        options = ReconcileOptions(**run.bindings, spark=run.spark, only=["statistics", "concepts"])
        results.append(suture.reconcile(site.folder, options))
    wanted, found = results
    assert (found.concepts, found.statistics, found.findings) == (wanted.concepts, wanted.statistics, wanted.findings)
    assert found.concepts.counts == {"Missing": 0, "Fewer": 0, "More": 1, "Unmapped": 1, "OK": 5}
    (more,) = found.concepts.having("More")
    with source_rows_of(more, engine.folder, options) as (on, (cells, _, condition)):
        assert len(on.fetch(f"SELECT line FROM {cells.relation} r WHERE {condition}")) == more.source_rows == 2
    with target_rows_of(more, engine.folder, options) as (on, query):
        assert sorted(row[3] for row in on.fetch(query)) == ["2024-01-01", "2024-01-06", "2024-01-07"]
    figures = [found.statistics.figure(key) for key in ("female", "visits", "visit_days_median", "age_mean")]
    assert [(each.source, each.target) for each in figures] == [(1, 1), (3, 2), (2, 1.5), (None, 44)]
    for figure, role, rows in ((figures[0], "source", 1), (figures[2], "source", 2), (figures[3], "target", 2)):
        with rows_of_figure(figure, role, engine.folder, options) as (on, (query, _)):
            assert len(on.fetch(query)) == rows, figure


def test_every_engine_finds_the_source_rows_of_a_codes_gap(engine, tmp_path):
    vocab = write_files(tmp_path, {name: text for name, text in coded.FILES.items() if "vocab/" in name}) / "vocab"
    events = "who,day,code\na,2024-01-01,I10\nnobody,2024-01-02,I10\nnobody,2024-01-03,J45.9\n"
    files = {"source/people.csv": "id,sex\na,F\n", "source/events.csv": events, "people.sql": coded.PEOPLE}
    engine.write({"cdm": "5.4", "steps": coded.STEPS}, files).run(vocab=vocab)
    run = engine.options(vocab=vocab)
    options = ReconcileOptions(**run.bindings, spark=run.spark, only=["concepts"])
    (line,) = suture.reconcile(engine.folder, options).concepts.having("Fewer")
    with (
        ReadBindings.at(engine.folder, run.bindings, spark=run.spark) as bound,
        all_rows(bound, "events", missing_lines(bound, line)) as missing,
    ):
        assert [row[:2] for row in missing.engine.fetch(missing.query)] == [(3, "rejected")]
