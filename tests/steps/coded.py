"""A small invented vocabulary, and pipelines that standardise events with it."""

import csv

from pipeline.helpers import make_pipeline
from pipeline.valid_cdm import named_persons

from suture.core.cdm import load_cdm

VALID = ("19700101", "20991231")
# id: vocabulary, code, domain, standard, invalid
CONCEPTS = {
    1: ("Std", "cond", "Condition", "S", ""),
    2: ("Std", "drug", "Drug", "S", ""),
    3: ("Std", "proc", "Procedure", "S", ""),
    4: ("Std", "meas", "Measurement", "S", ""),
    5: ("Std", "obs", "Observation", "S", ""),
    6: ("Std", "dev", "Device", "S", ""),
    7: ("Std", "spec", "Specimen", "S", ""),
    8: ("Std", "race", "Race", "S", ""),
    9: ("Std", "cond2", "Condition", "S", ""),
    10: ("Std", "pos", "Meas Value", "S", ""),
    11: ("Std", "260385009", "Meas Value", "S", ""),
    12: ("Std", "gone", "Condition", "S", "D"),
    13: ("Std", "class", "Drug", "C", ""),
    14: ("Std", "less", "Meas Value Operator", "S", ""),
    20: ("UCUM", "mg", "Unit", "S", ""),
    21: ("UCUM", "Mg", "Unit", "S", ""),
    101: ("Src", "two", "Condition", "", ""),
    102: ("Src", "retired", "Condition", "", "D"),
    103: ("Src", "history", "Observation", "", ""),
    104: ("Src", "lonely", "Procedure", "", ""),
    105: ("Src", "either", "Meas/Procedure", "", ""),
    106: ("Src", "stale", "Condition", "", ""),
    107: ("Src", "unclear", "Observation", "", ""),
    108: ("Src", "both values", "Observation", "", ""),
    109: ("Src", "low", "Measurement", "", ""),
    110: ("Src", "replaced", "Condition", "", "U"),
    111: ("Src", "withdrawn", "Condition", "", ""),
    112: ("Src", "cond", "Drug", "", ""),
    113: ("Src", "007", "Condition", "", ""),
    114: ("Src", "mixed", "Condition", "", ""),
    115: ("Src", "reused", "Condition", "", "D"),
    116: ("Src", "reused", "Condition", "", ""),
    117: ("Src", "overlap", "Condition", "", "D"),
    118: ("Src", "overlap", "Condition", "", ""),
}
VALID_DAYS = {
    102: ("19950101", "19991231"),
    115: ("19950101", "20091231"),
    116: ("20100101", "20991231"),
    117: ("19700101", "20151231"),
    118: ("20100101", "20991231"),
}
RELATIONSHIPS = [
    *((n, n, "Maps to", "") for n in range(1, 7)),
    *((101, target, "Maps to", "") for target in (1, 9, 3)),
    (102, 1, "Maps to", ""),
    (103, 5, "Maps to", ""),
    (103, 1, "Maps to value", ""),
    (106, 12, "Maps to", ""),
    (106, 13, "Maps to", ""),
    *((107, target, "Maps to", "") for target in (4, 5)),
    (107, 10, "Maps to value", ""),
    (108, 5, "Maps to", ""),
    *((108, value, "Maps to value", "") for value in (1, 9)),
    (109, 4, "Maps to", ""),
    (109, 20, "Maps to unit", ""),
    (109, 14, "Maps to operator", ""),
    (110, 9, "Concept replaced by", ""),
    (111, 1, "Maps to", "D"),
    (112, 2, "Maps to", ""),
    (113, 1, "Maps to", ""),
    *((114, target, "Maps to", "") for target in (1, 5)),
    (114, 10, "Maps to value", ""),
    (101, 5, "Is a", ""),
    *((source, target, "Maps to", "") for source, target in ((115, 1), (116, 3), (117, 1), (118, 9))),
]
PEOPLE = named_persons("a", "b")
USUAL = {
    "from": "source.events",
    "code": "code",
    "vocabulary": ["Src", "Std"],
    "person": "who",
    "start": "day",
    "default_table": "condition_occurrence",
}


def athena(**tables):
    """The files of a download that has these tables' rows."""
    return {
        f"vocab/{name.upper()}.csv": "".join(
            "\t".join(map(str, row)) + "\n" for row in (load_cdm("5.4").tables[name].columns, *rows)
        ).encode()
        for name, rows in tables.items()
    } | {"suture.local.yaml": {"source": "source", "target": "target.duckdb", "vocab": "vocab"}}


def vocabulary(concepts=CONCEPTS, relationships=RELATIONSHIPS):
    return athena(
        concept=[
            (n, code, d, v, "Class", s, code, *VALID_DAYS.get(n, VALID), bad)
            for n, (v, code, d, s, bad) in concepts.items()
        ],
        concept_relationship=[(*link, *VALID, bad) for *link, bad in relationships],
    )


def coded(folder, events, *, before="", files=None, cdm="5.4", sources=None, **declared):
    """A pipeline with persons a and b, the script `before`, and a step 'events' that standardises the CSV text."""
    declaration = {name: value for name, value in (USUAL | declared).items() if value is not None}
    steps = [{"name": "before", "sql": "before.sql"}, {"name": "events", "standardise": declaration}]
    own = {"source/events.csv": events, "before.sql": PEOPLE + before}
    return make_pipeline(folder, vocabulary() | own | (files or {}), cdm=cdm, steps=steps, sources=sources or {})


def of_codes(*codes):
    return "who,day,code\n" + "".join(f"a,2020-01-02,{code}\n" for code in codes)


def listed(folder, name, *columns, step="events"):
    with (folder / "ledger" / step / f"{name}.tsv").open(encoding="utf-8", newline="") as file:
        return [tuple(row[column] for column in columns) for row in csv.DictReader(file, delimiter="\t")]


def dated_map(code, *rows):
    values = ", ".join(
        f"('{code}', 0, 'Src', {target}, 'Std', DATE '{start}', DATE '{end}')" for target, start, end in rows
    )
    return f"""INSERT INTO target.source_to_concept_map (
        source_code, source_concept_id, source_vocabulary_id, target_concept_id, target_vocabulary_id,
        valid_start_date, valid_end_date
    ) VALUES {values};"""
