"""Lists the source rows behind a finding. Their lines come from the target, and their cells from the source."""

import shlex
from collections.abc import Callable
from typing import NamedTuple

from suture.backends.engine import Engine
from suture.core.errors import PipelineError, Problem
from suture.core.origins import LINES, ORIGIN, published_tables
from suture.core.schema import TableName
from suture.core.sql import union_all
from suture.pipeline.ledger import PipelineLedger
from suture.pipeline.ledger_rows import Lines, lines_behind, rows_at_lines
from suture.pipeline.origins.groups import descend
from suture.pipeline.origins.tables import members_in
from suture.pipeline.published import state_with_ledger
from suture.pipeline.session import Session
from suture.pipeline.viewing import ReadBindings, viewing
from suture.quality.checks import OffendingRows
from suture.quality.reconcile.joins import repeated_origins, tables_read
from suture.quality.reconcile.results import Loss, Repeat, UnmappedRows
from suture.quality.reconcile.statements import user_statements
from suture.quality.reconcile.written import DELIVERY, WrittenRows, origins_table


class Page(NamedTuple):
    lines: list[int]
    total: int


def lines_of_loss(bindings: ReadBindings, ledger: PipelineLedger, loss: Loss, limit: int, offset: int) -> Page:
    assert bindings.pipeline
    table, key = ledger.sources[loss.table], (loss.fate, loss.step, loss.file, loss.line, loss.clause)
    outcome = next(each for each in table.outcomes if (each.fate, each.step, each.file, each.line, each.clause) == key)
    if None in outcome.places:
        advice = f"Run: {shlex.join(['suture', 'ledger', '--rows', loss.table, '--fate', loss.fate])}"
        raise PipelineError(Problem(f"the rows at '{loss.id}' are known only by their fate", advice=advice))
    fates = TableName("target", published_tables(bindings.pipeline.file.name).fates)
    with viewing(bindings, [fates]) as view:
        if not view.engine.columns(*fates):
            advice = "Make it again with `suture pipeline run`."
            raise PipelineError(Problem(f"the target's table {fates.name} is gone", advice=advice))
        origins = (
            f"SELECT origin FROM {view.engine.table(*fates)} WHERE place IN ({', '.join(map(str, outcome.places))})"
        )
        return _page(view.engine, origins, table.delivery, limit, offset)


def lines_of_repeat(view: Session, written: WrittenRows, repeat: Repeat, limit: int, offset: int) -> tuple[str, Page]:
    """Returns the source table that has the most of the repeated rows, and a page of their lines."""

    def stage(query: str) -> str:
        view.engine.stage(table := view.names("repeated"), query)
        return table

    tagged = stage(f"SELECT 0 AS tag, origin AS {ORIGIN} FROM ({repeated_origins(written, repeat)}) o")
    levels = descend(view.engine, stage, f"({members_in(written.origins)})", f"SELECT * FROM {tagged}")
    origins = union_all([f"SELECT {ORIGIN} AS origin FROM {level} WHERE {ORIGIN} > 0" for level in (tagged, *levels)])
    counts = view.engine.fetch(f"SELECT {DELIVERY}, count(*) FROM ({origins}) o GROUP BY 1")
    tables = {int(delivery): written.source_table(delivery) or "" for delivery, _ in counts}
    delivery, _ = max(counts, key=lambda count: (tables[count[0]] == repeat.source, count[1], count[0]))
    if delivery != written.tracking.current_delivery(tables[delivery]):
        what = f"the repeated rows are from an earlier delivery of source.{tables[delivery]}"
        raise PipelineError(Problem(what, advice="Find one's line with `suture trace`."))
    return tables[delivery], _page(view.engine, origins, delivery, limit, offset)


def repeated_lines(bindings: ReadBindings, repeat: Repeat) -> Lines:
    """Returns all the source lines that a join repeated."""
    return _lines_of_written(bindings, lambda written: repeated_origins(written, repeat))


def unmapped_lines(bindings: ReadBindings, rows: UnmappedRows) -> Lines:
    """Returns all the source lines from which a step wrote rows with concept 0."""
    return _lines_of_written(bindings, lambda written: written.unmapped_origins(rows))


def _lines_of_written(bindings: ReadBindings, origins: Callable[[WrittenRows], str]) -> Lines:
    pipeline, tracking = bindings.pipeline, state_with_ledger(bindings).origins
    assert pipeline
    statements = user_statements(pipeline, tracking)

    def select(view: Session, delivery: int) -> str:
        written = WrittenRows(view.engine, pipeline, tracking, statements)
        return lines_behind(view, written.origins, origins(written), delivery)

    return Lines(select, [origins_table(pipeline), *tables_read(pipeline, statements)])


def _page(engine: Engine, origins: str, delivery: int, limit: int, offset: int) -> Page:
    """Returns a page of the lines of one delivery that are among these origins, and how many there are in all."""
    first = delivery * LINES
    in_delivery = f"origin BETWEEN {first} AND {first + LINES - 1}"
    lines = f"SELECT DISTINCT origin - {first} AS line FROM ({origins}) o WHERE {in_delivery}"
    ((total,),) = engine.fetch(f"SELECT count(*) FROM ({lines}) l")
    page = engine.fetch(f"SELECT line FROM ({lines}) l ORDER BY line LIMIT {offset + limit:d}")[offset:]
    return Page([int(line) for (line,) in page], int(total))


def with_cells(bindings: ReadBindings, table: str, page: Page) -> OffendingRows:
    rows, notes = rows_at_lines(bindings, table, page.lines)
    columns = ["source_line", *(rows[0].cells or () if rows else ())]
    cells = [(row.source_line, *(row.cells or {}).values()) for row in rows]
    return OffendingRows(table, columns, cells, page.total, warnings=notes)
