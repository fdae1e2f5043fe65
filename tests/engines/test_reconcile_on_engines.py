import suture

FILES = {
    "source/stays.csv": "id,ward,began,ended\n1,A,2024-01-01,2024-01-04\n2,B,2024-02-01,\n3,C,2024-03-01,2024-03-02\n",
    "source/wards.csv": "ward\nA\nB\nB\n",
}
SCRIPT = """
    CREATE TEMPORARY VIEW known AS SELECT * FROM source.stays WHERE id <> '0';
    CREATE TABLE target.stays AS
    WITH placed AS (SELECT s.* FROM known s JOIN source.wards w ON w.ward = s.ward)
    SELECT DISTINCT * FROM placed
    WHERE ended > $since"""
VISITS = {"visits": {"table": "stays", "patient": "id", "start": "began", "end": "ended"}}


def test_every_engine_finds_the_same_losses(engine):
    engine.script(SCRIPT, FILES, parameters={"since": "2024"}, reconcile={"source": VISITS, "target": VISITS}).run()
    run = engine.options()
    options = suture.ReconcileOptions(source=run.source, target=run.target, spark=run.spark)
    result = suture.reconcile(engine.folder, options)
    (flow,) = result.lost_rows.flows
    assert [(stage.line, stage.dropped, stage.added, stage.nulls) for stage in flow.stages if stage.id] == [
        (4, 1, 1, 0),
        (6, 2, 0, 2),
    ]
    assert [(own.source, own.target) for own in map(result.statistics.figure, ("visits", "visit_days"))] == [
        (3, 1),
        (4, 3),
    ]
    assert [row[0] for row in suture.lost_rows("one.sql:4", engine.folder, options).rows] == ["2", "3"]
    assert len(engine.tables()["stays"]) == 1
