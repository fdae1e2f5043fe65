"""Gives the values that a step's rules look up, each with its row's patient."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from suture.readers.cells import Cells
from suture.readers.staging import stage_sources
from suture.steps.base import Context
from suture.steps.codes import CodedRows, Reader, coded_rows_query
from suture.steps.rules.approved import LookedUpColumn
from suture.steps.rules.binding import BoundRules


@contextmanager
def staged_values(
    reader: Reader, context: Context, bound: BoundRules, columns: Sequence[LookedUpColumn]
) -> Iterator[Sequence[CodedRows]]:
    sources = [Cells(context.sql, number, *source) for number, source in enumerate(bound.sources.items())]
    persons = {rule.source: rule.fields["person_id"].cell for rule in bound.rules}
    used = []
    for column in columns:
        if place := bound.position_of(column.source, column.column):
            cells, position = sources[place[0]], place[1] - 1
            person = persons[cells.name].position
            cells.use(position, "text", column.column)
            cells.use(person, "text")
            used.append((column, cells, position, person))

    def rows(column: LookedUpColumn, cells: Cells, position: int, person: int) -> CodedRows:
        code, patient = cells.text(position).value, cells.text(person).value
        query = coded_rows_query(context.sql, f"{cells.relation} r", code=code, patient=patient)
        return CodedRows(column.source, column.column, column.vocabulary, query)

    with reader.prepared(stage_sources([cells for cells in sources if cells.uses], context.names, list)):
        yield [rows(*each) for each in used]
