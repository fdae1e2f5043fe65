"""A site is an engine with a target. The same pipeline runs at each, and what comes of it is compared."""

import json
from typing import NamedTuple

import pytest

import suture
from suture.api.running import resume_pipeline, run_pipeline
from suture.backends.registry import open_target
from suture.core.schema import ReadOptions
from suture.pipeline.control import pipeline_status


class Outcome(NamedTuple):
    tables: dict[str, list[dict]]
    """Each table's rows in their own types, sorted."""
    ledgers: list
    lists: dict[str, str]
    refusal: list[str] | None = None


class Site:
    def __init__(self, folder, engine, target, **options):
        """`options` are given to every run."""
        self.folder, self.engine, self._options = folder, engine, {"target": str(target), **options}

    def write(self, pipeline, files=None):
        """`pipeline` has the keys of pipeline.yaml. Files under `source/` are the source, unless another is given."""
        document = {"format": 1, "name": "ward", "engine": self.engine, **pipeline}
        (self.folder / "source").mkdir(parents=True, exist_ok=True)
        for name, content in {"pipeline.yaml": document, **(files or {})}.items():
            text = content if isinstance(content, str | bytes) else json.dumps(content, ensure_ascii=False)
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return self

    def script(self, text, files=None, **pipeline):
        return self.write(
            {"steps": [{"name": "one", "sql": "one.sql"}], **pipeline}, {"one.sql": text, **(files or {})}
        )

    def options(self, **given):
        return suture.RunOptions(**{"source": self.folder / "source", **self._options, **given})

    def run(self, watch=None, **options):
        """It redoes every step by default, so that a test of a rerun tests one."""
        return run_pipeline(self.folder, self.options(**{"full": True} | options), watch)

    def resume(self, **options):
        return resume_pipeline(self.folder, self.options(**options))

    def validate(self, **options):
        return suture.validate_pipeline(self.folder, self.options(**options))

    def tables(self, only=None):
        """Tables that `only` leaves out are listed without their rows."""
        store, tables = open_target(self._options["target"]), {}
        for name in store.tables():
            if only is not None and name not in only:
                tables[name] = []
                continue
            table = store.open(name, ReadOptions())
            rows = [row for batch in table.typed_batches(table.schema.names) for row in batch.to_pylist()]
            tables[name] = sorted(({column.lower(): v for column, v in row.items()} for row in rows), key=_by_value)
        return tables

    def outcome(self, pipeline, files=None, **options):
        try:
            record = self.write(pipeline, files).run(**options)
        except suture.SutureError as error:
            return Outcome({}, [], {}, [problem.what for problem in error.problems])
        # Opening all of the CDM's empty tables would take most of a test's time.
        written = {name for step in record.steps for name in step.tables} if "cdm" in pipeline else None
        ledgers = [record.ledger, record.sources, *((step.ledger, step.tables, step.figures) for step in record.steps)]
        lists = {"/".join(path.parts[-2:]): path.read_text("utf-8") for path in self.folder.glob("ledger/*/*.tsv")}
        return Outcome(self.tables(written), ledgers, lists)


def _by_value(row):
    return [(value is None, value) for value in row.values()]


def check_that_resume_goes_by_content(site, deliver):
    """`deliver(name, text)` puts a file in the source. The caller hides any change to a file's size and times."""
    steps = [{"name": name, "sql": f"{name}.sql"} for name in "abc"]
    files = {f"{name}.sql": f"CREATE TABLE target.{name} AS SELECT * FROM source.{name}" for name in "ab"}
    deliver("a.csv", "n\n1\n")
    deliver("b.csv", "n\n2\n")
    with pytest.raises(suture.SutureError, match="missing"):
        site.write({"steps": steps}, files | {"c.sql": "CREATE TABLE target.c AS SELECT missing"}).run()
    failed = pipeline_status(site.folder)[0]
    deliver("b.csv", "n\n9\n")
    record = site.write({"steps": steps}, {"c.sql": "CREATE TABLE target.c AS SELECT 3 AS n"}).resume()
    assert "The inputs of the step 'b' have changed" in record.notes[0]
    assert record.step("a").started == failed.step("a").started
    assert site.tables() == {"a": [{"n": "1"}], "b": [{"n": "9"}], "c": [{"n": 3}]}
