"""What the workbench reads of a target, on every engine."""

import pytest

import suture
from suture.web.actions import previews as looking
from suture.web.actions import queries

ENDLESS = "SELECT sum(a.n % 7 + b.n + c.n) FROM source.many a, source.many b, source.many c WHERE a.n + b.n > c.n"


def test_previews_and_results_follow_the_target_and_stop_in_time(engine):
    many = "n\n" + "".join(f"{n}\n" for n in range(20_000))
    run, script = engine.options(), "CREATE TABLE target.beds AS SELECT bed FROM source.beds"
    files = {
        "source/many.csv": many,
        "suture.local.yaml": {"source": "source", "target": run.target, "spark": run.spark},
    }
    for rows in (1, 2):
        files["source/beds.csv"] = "bed\n" + "a\n" * rows
        engine.script(script, files, sources={"many": {"columns": {"n": "integer"}}})
        assert len(queries.preview_query(engine.folder, script).rows) == rows
        engine.run()
        assert looking.cached_step_results(engine.folder, "one")[0].rows == rows
        assert queries.preview_query(engine.folder, "SELECT bed FROM target.beds") == (["bed"], [["a"]] * rows, False)
    assert looking.sample_rows(engine.folder, "target", "beds").rows == [["a"], ["a"]]
    with pytest.raises(suture.SutureError, match="stopped after 1 s"):
        queries.preview_query(engine.folder, ENDLESS, seconds=1)
