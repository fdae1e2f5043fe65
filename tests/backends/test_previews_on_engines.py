"""What the workbench reads of a target, on every engine."""

from functools import partial

import pytest
from web.grids import first_page

import suture
from suture.web.actions import queries
from suture.web.actions.results import step_tables
from suture.web.actions.site import Site
from suture.web.actions.tables import target_rows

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
        assert step_tables(Site(engine.folder), "one")[0].rows == rows
        assert preview("SELECT bed FROM target.beds").table["bed"].to_pylist() == ["a"] * rows
    assert first_page(target_rows(Site(engine.folder), "beds")).rows == [("a",), ("a",)]
    shown = preview("SELECT INTERVAL '2' DAY AS stay, 1.5 AS n LIMIT 1").table
    assert ("2" in shown["stay"][0].as_py(), float(shown["n"][0].as_py())) == (True, 1.5)
    with pytest.raises(suture.SutureError, match="stopped after 1 s"):
        preview(ENDLESS, seconds=1)
