"""A ward in which one person opts out after the first run. Each engine's tests use it."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ids.hospital import PEOPLE, VISITS

from suture import SutureError

GONE, SECRET = "QX77123", "zebra-finch"
OPT_OUTS = {"from": "source.opt_outs", "column": "mrn"}
NOTES = """
    CREATE TABLE target.jotted AS SELECT words FROM source.notes;
    CREATE TABLE target.totals AS SELECT count(*) AS calls FROM target.calls"""


def ward():
    def kept(table, **settings):
        return {"name": table, "load": {"from": f"source.{table}", "into": f"target.{table}", **settings}}

    steps = [
        {"name": "people", "sql": "people.sql"},
        kept("calls", style="upsert", key=["call"]),
        kept("letters", style="append"),
        {"name": "notes", "sql": "notes.sql"},
    ]
    pq.write_table(pa.table({"stay": ["S1", "S2"], "words": [SECRET, "well"]}), notes := pa.BufferOutputStream())
    files = {
        "people.sql": f"{PEOPLE};{VISITS}",
        "notes.sql": NOTES,
        "source/people.csv": f"mrn,born\n{GONE},1970\nH2,1971\n",
        "source/stays.csv": f"stay,mrn,day\nS1,{GONE},2020-01-01\nS2,H2,2020-01-01\n",
        "source/notes.parquet": notes.getvalue().to_pybytes(),
        "source/calls.csv": f"call,mrn,about\n1,{GONE},{SECRET}\n2,H2,pain\n",
        "source/letters.csv": f"mrn,about\n{GONE},{SECRET}\nH2,bill\n",
    }
    return {"cdm": "5.4", "steps": steps, "exclude_persons": OPT_OUTS}, files


def assert_opt_out_reaches_every_table(site):
    pipeline, files = ward()
    site.write(pipeline, files | {"source/opt_outs.csv": "mrn\n"}).run()
    # No step writes the letters any more, and the calls that were kept are not delivered again.
    del pipeline["steps"][2]
    second = {"source/opt_outs.csv": f"mrn\n{GONE}\nH9\n", "source/calls.csv": f"call,mrn,about\n3,{GONE},x\n4,H2,y\n"}
    record = site.write(pipeline, second).run()

    tables = site.tables(["person", "visit_occurrence", "calls", "letters", "jotted", "totals"])
    assert [(row["person_id"], row["person_source_value"]) for row in tables["person"]] == [(2, "H2")]
    assert [row["visit_occurrence_id"] for row in tables["visit_occurrence"]] == [2]
    assert [row["about"] for name in ("calls", "letters") for row in tables[name]] == ["pain", "y", "bill"]
    assert (tables["jotted"], tables["totals"]) == ([{"words": "well"}], [{"calls": 2}])
    for name in ("people", "stays", "notes", "calls"):
        assert [record.ledger[name][key] for key in ("read", "loaded", "excluded")] == [2, 1, 1], name
    assert record.ledger["opt_outs"]["lookup"] == 2
    assert "nothing of the 2 persons in source.opt_outs remains" in record.notes[-1]
    assert "1 of the list's ids matched nobody" in record.notes[-1]


def assert_they_do_not_come_back_unnoticed(site):
    with pytest.raises(SutureError, match="1 person whom an earlier run excluded would come back"):
        site.write(ward()[0], {"source/opt_outs.csv": "mrn\nH2\n"}).run()
