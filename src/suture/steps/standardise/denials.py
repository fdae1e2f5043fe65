"""Refuses rows whose value denies their event, where the event's table would keep the event and lose the answer.

The code of a fever with the value `No` would become a record of a fever, since conditions have no column for a value.
"""

from collections.abc import Sequence
from functools import partial

from suture.core.cdm import Table
from suture.core.display import counted
from suture.core.errors import PipelineError, Problem
from suture.core.plan import Check, Plan, Row
from suture.core.sql import Dialect, case, union_all

# Each has words, and then the same answers as codes of SNOMED and LOINC.
_NO = (
    *("no", "n", "false", "never", "nein", "non", "nee", "nej", "nei", "não", "not done", "not given", "not performed"),
    *("refused", "declined", "373067005", "385660001", "la32-8"),
)
_ABSENT = (
    *("absent", "negative", "neg", "negativ", "négatif", "negativo", "not present", "denied", "denies", "ruled out"),
    *("2667000", "410516002", "260385009", "la9634-2", "la6577-6"),
)
_NO_CONCEPTS, _ABSENT_CONCEPTS = (4188540, 45878245), (4132135, 9189, 45878583)
_DENIALS = {
    "condition_occurrence": ((*_NO, *_ABSENT), (*_NO_CONCEPTS, *_ABSENT_CONCEPTS)),
    # A procedure whose result is negative has still been done.
    **dict.fromkeys(("drug_exposure", "procedure_occurrence", "device_exposure", "specimen"), (_NO, _NO_CONCEPTS)),
}


def refuse_denials(sql: Dialect, tables: Sequence[tuple[Table, str]], value: str, column: str) -> Plan:
    """`tables` has a FROM clause for the events that go to each table. `value` is SQL for their cell in `column`."""
    found, cell = [], f"lower(trim({value}))"
    for table, events in tables:
        if table.name in _DENIALS:
            words, concepts = _DENIALS[table.name]
            is_denied = f"{cell} IN ({', '.join(map(sql.literal, words))})"
            is_denied += f" OR v.concept_id IN ({', '.join(map(str, concepts))})"
            tests = (is_denied, f"{cell} IN ('0', '0.0')", f"{cell} IN ('1', '1.0')")
            denied, zeros, ones = (f"count({case((test, 1))})" for test in tests)
            # Many systems write 0 for no value, so it means no only for a code whose values are 0 and 1.
            is_a_flag = f"{ones} > 0 AND {denied} + {zeros} + {ones} = count({cell})"
            records = f"{denied} + {case((is_a_flag, zeros), otherwise=0)}"
            selected = f"'{table.name}' AS table_name, m.concept_id, {records} AS records"
            found.append(f"SELECT {selected} FROM {events} GROUP BY m.code_key, m.concept_id")
    counts = f"SELECT table_name, sum(records), max(concept_id) FROM ({union_all(found)}) d"
    counts += " WHERE records > 0 GROUP BY 1"
    return [Check(counts, partial(_refusal, column))] if found else []


def _refusal(column: str, found: list[Row]) -> PipelineError:
    advice = (
        "Leave those rows out with a `query`, or map their code to a concept of an observation or a measurement. "
        "If the event did happen, have the `query` give no value for them."
    )
    return PipelineError(
        *(
            Problem(
                f"target.{table} would get {counted(int(records), 'record')}, such as one with concept {concept}, "
                f"whose value in the column '{column}' says that the event did not happen",
                advice=advice,
            )
            for table, records, concept in sorted(found)
        )
    )
