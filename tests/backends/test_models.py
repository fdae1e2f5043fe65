"""Python models give the same tables on every engine."""

from backends.conftest import WITH_CONNECT

MODEL = """
import pyarrow as pa

def model(data: pa.Table, factor: float):
    return [{**row, "dose": row["id"] * factor, "note": " a " if row["seen"] else ""} for row in data.to_pylist()]
"""
PIPELINE = {
    "parameters": {"factor": 1.0},
    "scenarios": {"half": {"factor": 0.5}, "tenth": {"factor": 0.1}},
    "sources": {"visits": {"columns": {"id": "integer", "seen": "date"}}},
    "steps": [
        {"name": "dose", "python": "m.py", "inputs": {"data": "source.visits"}, "outputs": {"d": "target.doses"}}
    ],
}


@WITH_CONNECT
def test_a_rerun_of_one_scenario_leaves_the_other(on_both):
    on_both(PIPELINE, {"m.py": MODEL, "source/visits.csv": "id,seen\n3,2020-02-29\n"}, scenarios=["half", "tenth"])
    found = on_both(PIPELINE, {"source/visits.csv": "id,seen\n4,\n"}, scenarios=["half"])
    assert [(row["scenarioname"], row["dose"], row["note"]) for row in found.tables["doses"]] == [
        ("half", 2.0, ""),
        ("tenth", 3 * 0.1, " a "),
    ]
    found = on_both(PIPELINE, {}, scenarios=["half"], drop_results=["tenth"])
    assert [row["scenarioname"] for table in ("doses", "scenario_values") for row in found.tables[table]] == [
        "half"
    ] * 2
