"""Gives the codes that a `standardise` step reads, each with its row's patient, unit and result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from suture.steps.base import Context
from suture.steps.codes import CodedRows, Reader, coded_rows_query
from suture.steps.standardise.compiler import row_vocabulary
from suture.steps.standardise.declaration import StandardiseSettings, VocabularyColumn
from suture.steps.standardise.events import EventInput


@contextmanager
def staged_events(
    reader: Reader, context: Context, declared: StandardiseSettings, step: str
) -> Iterator[Sequence[CodedRows]]:
    if (origin := EventInput.open(context, declared, step)) is None:
        yield ()
        return
    sql, cells, named = context.sql, origin.cells, declared.vocabulary
    code, person = origin.need(declared.code, "text"), origin.need(declared.person.column, "text")
    unit = origin.use(declared.unit.column if declared.unit else None, "text")
    value = origin.use(declared.value.column if declared.value else None, "text", "number")
    system = row_vocabulary(
        sql, named, origin.need(named.column, "text") if isinstance(named, VocabularyColumn) else None
    )

    def rows(position: int, tried: Sequence[str], **values: str | None) -> CodedRows:
        events = f"(SELECT * FROM {cells.relation} r WHERE fault IS NULL) e"
        query = coded_rows_query(sql, events, code=f"c{position}", patient=f"c{person}", **values)
        return CodedRows(cells.name, cells.labels[position], tried[-1] if tried else None, query)

    with reader.prepared(origin.stage_sources(list)):
        results = {} if value is None else {"result": f"c{value}", "number": cells.decimal(value).value}
        tried = () if isinstance(named, VocabularyColumn) else named
        columns = [rows(code, tried, system=system, unit=None if unit is None else f"c{unit}", **results)]
        yield columns + [rows(position, ()) for position in (unit, value) if position is not None]
