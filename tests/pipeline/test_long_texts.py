"""Long texts spill to disk early, without any limit from the user, and that never fails a run."""

import pytest
from pipeline.helpers import make_pipeline, query

from suture import Pipeline
from suture.backends.duckdb.engine import DuckDB

_LIMIT = "SELECT parse_formatted_bytes(current_setting('memory_limit'))"


def limits_while_writing(folder, monkeypatch, notes, **load):
    """Loads the notes, then a short table. Returns DuckDB's memory limit as each is written."""
    write, limits = DuckDB.write, {}

    def watched(engine, rows, *role):
        limits[rows.table] = engine.fetch(_LIMIT)[0][0]
        return write(engine, rows, *role)

    monkeypatch.setattr(DuckDB, "write", watched)
    files = {"source/notes.csv": "id,note\n" + "".join(f"{n},{note}\n" for n, note in enumerate(notes))}
    steps = [
        {"name": "notes", "load": {"from": "source.notes", "into": "target.notes", **load}},
        {"name": "beds", "load": {"from": "source.beds", "into": "target.beds"}},
    ]
    Pipeline(make_pipeline(folder, files | {"source/beds.csv": "id\n1\n"}, steps=steps)).run()
    assert query(folder, "SELECT sum(length(note)) FROM notes") == [(sum(map(len, notes)),)]
    return limits["notes"], limits["beds"]


def test_only_the_step_that_loads_them_spills_early(tmp_path, monkeypatch):
    for_notes, usual = limits_while_writing(tmp_path, monkeypatch, ["x" * 2000] * 10)
    assert for_notes < 500e6 < usual


def test_an_upsert_has_the_usual_memory(tmp_path, monkeypatch):
    for letter in "xy":
        limits = limits_while_writing(tmp_path, monkeypatch, [letter * 2000] * 10, style="upsert", key=["id"])
    assert limits[0] == pytest.approx(limits[1], rel=0.01)


def test_far_longer_notes_later_on_get_more_memory(tmp_path, monkeypatch):
    assert limits_while_writing(tmp_path, monkeypatch, ["x" * 2000] * 300 + ["x" * 500_000] * 10)[0] > 1e9
