"""What the workbench reads of a target, on every engine."""

from functools import partial

import pytest

import suture
from suture.web.actions import previews as looking
from suture.web.actions import queries

ENDLESS = "SELECT sum(a.n % 7 + b.n + c.n) FROM source.many a, source.many b, source.many c WHERE a.n + b.n > c.n"


def test_previews_and_results_follow_the_target_and_stop_in_time(engine):
    preview = partial(queries.preview_query, engine.folder, seconds=600)
    many = "n\n" + "".join(f"{n}\n" for n in range(20_000))
    run, script = engine.options(), "CREATE TABLE target.beds AS SELECT bed FROM source.beds"
    files = {
        "source/many.csv": many,
        "suture.local.yaml": {"source": "source", "target": run.target, "spark": run.spark},
    }
    for rows in (1, 2):
        files["source/beds.csv"] = "bed\n" + "a\n" * rows
        engine.script(script, files, sources={"many": {"columns": {"n": "integer"}}})
        assert len(preview(script).table) == rows
        engine.run()
        assert looking.cached_step_results(engine.folder, "one")[0].rows == rows
        assert preview("SELECT bed FROM target.beds").table["bed"].to_pylist() == ["a"] * rows
    assert looking.sample_rows(engine.folder, "target", "beds").rows == [["a"], ["a"]]
    shown = preview("SELECT INTERVAL '2' DAY AS stay, 1.5 AS n LIMIT 1").table
    assert ("2" in shown["stay"][0].as_py(), float(shown["n"][0].as_py())) == (True, 1.5)
    with pytest.raises(suture.SutureError, match="stopped after 1 s"):
        preview(ENDLESS, seconds=1)
