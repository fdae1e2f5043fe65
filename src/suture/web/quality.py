"""The Quality page: the ledger, the comparison of source and target, and the checks."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from nicegui import ui

from suture.lineage.questions import Upstream, check_origins
from suture.pipeline.ledger_summary import where_in_pipeline
from suture.quality.checks import OffendingRows, check_target, last_checks, offending_rows
from suture.quality.reconcile.concepts import write_concept_lines
from suture.quality.reconcile.losses import losses_of
from suture.quality.reconcile.results import ConceptLine, Figure, Finding, Reconciliation
from suture.quality.reconcile.running import last_reconciliation, lost_rows, reconcile
from suture.steps.check.catalogue import CheckReport, CheckResult
from suture.web.actions.previews import MOST_ROWS, cell_text, ledger_lists, ledger_rows, role_tables
from suture.web.actions.runs import FATE_TONES, Node, RowFlow, fate_totals, published_flow
from suture.web.parts import (
    COLOURS,
    Panel,
    box,
    dialog,
    empty,
    grid,
    message,
    place_link,
    plain_button,
    preview,
    sentence,
    tabs,
    text,
    tone,
    when,
)

_MOST_LINES, _MOST_FINDINGS = 2000, 30


def page(folder: Path, query: Mapping[str, str]) -> None:
    def draw(tables: list[str]) -> None:
        if not tables:
            empty("There is nothing to check until a run has published the target.", "Run the pipeline", "/pipeline")
            return
        compared = partial(_cached, folder, last_reconciliation, reconcile, "Compare source and target")
        parts: dict[str, Callable[[], object]] = {
            "Ledger": lambda: Panel().show(partial(published_flow, folder), partial(_ledger, folder)),
            "Findings": partial(compared, partial(_findings, folder)),
            "Statistics": partial(compared, _statistics),
            "Concepts": partial(compared, _verdicts),
            "Checks": partial(_cached, folder, last_checks, check_target, "Run the checks", partial(_checks, folder)),
        }
        tabs(parts)

    Panel().show(partial(role_tables, folder, "target"), draw)


def _cached(
    folder: Path,
    last: Callable[[Path], Reconciliation | CheckReport | None],
    compute: Callable[[Path], Reconciliation | CheckReport],
    action: str,
    draw: Callable[..., None],
) -> None:
    """Shows the cached result, with a button to compute a new one. That is not automatic, as it reads all the data."""

    def show(result: Reconciliation | CheckReport | None) -> None:
        with box("line"):
            text(result.headline if result else "There is no result for the data as it is now.", "strong")
            text(when(result.started) if result else "", "quiet small grow")
            button = plain_button if result else ui.button
            button(action, on_click=lambda: panel.show(partial(compute, folder), show, "Reading the data"))
        if result:
            draw(result)

    panel = Panel()
    panel.show(partial(last, folder), show)


def _findings(folder: Path, result: Reconciliation) -> None:
    for finding in result.findings[:_MOST_FINDINGS]:
        _finding(folder, finding)
    if len(result.findings) > _MOST_FINDINGS:
        text(f"And {len(result.findings) - _MOST_FINDINGS:,} more: see `suture reconcile --json`.", "quiet")
    if not result.findings:
        empty("No join or filter lost a row, and nothing else stands out.")
    message("\n".join(result.notes), "quiet small")


def _statistics(result: Reconciliation) -> None:
    def figures(title: str, each: list[Figure]) -> None:
        grid([title, "source", "target", "gap"], ((f.label, f.source, f.target, f.gap) for f in each), page=30)

    if not (statistics := result.statistics):
        return
    message("\n".join([*result.notes, *statistics.notes]), "quiet small")
    with box("split"):
        figures("figure", statistics.figures)
        with box("stack"):
            for name, bands in statistics.bands.items():
                figures(name.replace("_", " "), bands)
    with box("split"):
        for role, rows in (("source", statistics.source_rows), ("target", statistics.target_rows)):
            with box(f"card of-{role}"):
                grid([f"{role} table", "rows"], (each for each in rows.items() if each[1] or role == "source"))


def _finding(folder: Path, finding: Finding) -> None:
    with box("note line " + ("bad" if finding.is_fault else "busy")):
        text(sentence(finding.what), "grow")
        place_link(finding.file, finding.line)
        if finding.stage:
            plain_button("Rows", partial(_open_rows, folder, finding.stage, finding.what)).props("dense")


def _open_rows(folder: Path, place: str, title: str) -> None:
    with dialog(sentence(title), "wide")[1]:
        Panel().show(partial(lost_rows, place, folder), _rows)


def _filters(counts: Mapping[str, int], chosen: str | None, draw: Callable[[str | None], None]) -> None:
    """Shows counts as filter buttons. Clicking the active one again clears the filter."""

    def choose(name: str | None) -> None:
        with panel.clear():
            with box("line"):
                for each, count in counts.items():
                    button = ui.element("button").classes("card count" + " here" * (each == name))
                    with button.on("click", partial(choose, None if each == name else each)):
                        text(f"{count:,}", "figure")
                        text(each.replace("_", " "), f"tag {tone(each) if count else ''}", "span")
            draw(name)

    panel = Panel()
    choose(chosen)


def _verdicts(result: Reconciliation) -> None:
    def draw(verdict: str | None) -> None:
        lines = concepts.having(*filter(None, [verdict]))
        header = ["verdict", "table", "code", "label", "concept", "source rows", "target rows", "gap"]
        grid(header, map(_concept_row, lines[:_MOST_LINES]), wrap=True)
        with box("line"):
            plain_button("Export CSV", partial(_export, lines), "download")
            if len(lines) > _MOST_LINES:
                text(f"The worst {_MOST_LINES:,} are shown; the file has all {len(lines):,}.", "quiet")

    if not result.concepts or not result.concepts.lines:
        empty("No codes were compared. They come from standardise steps, rules, and `reconcile:` in pipeline.yaml.")
        return
    concepts = result.concepts
    _filters({str(verdict): count for verdict, count in concepts.counts.items()}, None, draw)


def _concept_row(line: ConceptLine) -> tuple[object, ...]:
    """Returns a row of the grid. The target count is for the code, or for its concept if the target has no codes."""
    arrived = line.target_rows if line.arrived_rows is None else line.arrived_rows
    return line.verdict, line.table, line.code, line.label, line.concept_name, line.source_rows, arrived, line.gap


def _export(lines: list[ConceptLine]) -> None:
    with TemporaryDirectory(prefix="suture-") as scratch:
        write_concept_lines(lines, file := Path(scratch, "verdicts.csv"))
        ui.download.content(file.read_bytes(), file.name, "text/csv")


def _checks(folder: Path, report: CheckReport) -> None:
    def draw(status: str | None) -> None:
        ordered = dict.fromkeys([*report.failures, *report.results])
        checks = [check for check in ordered if status in (None, check.status)]
        rows = ((c.severity, c.table, c.field, c.description, c.violated, c.denominator) for c in checks)
        header = ["severity", "table", "field", "check", "rows", "of"]
        grid(header, rows, wrap=True, on_click=lambda at: _open_check(folder, checks[at]))
        text("Click a check to see its rows, and the steps and source columns behind them.", "quiet small")

    counts = {str(status): count for status, count in report.counts.items()}
    _filters(counts, next((status for status in ("failed", "error") if counts[status]), "passed"), draw)


def _open_check(folder: Path, check: CheckResult) -> None:
    def origin(origins: dict[str, Upstream]) -> None:
        if behind := origins.get(check.id):
            text(f"Steps: {', '.join(behind.steps)}")
            text(f"Source columns: {', '.join(map(str, behind.sources)) or 'none gives its value'}", "source")

    with dialog(check.summary, "wide")[1]:
        accepted = f"Accepted: {check.accepted}" if check.is_accepted else None
        message(" · ".join(filter(None, [check.id, check.reason, accepted])), "quiet small")
        if check.table and check.violated:
            Panel("tight").show(partial(check_origins, [check], folder), origin, "Tracing its origin")
        if check.violated:
            Panel().show(partial(offending_rows, check.id, folder, limit=MOST_ROWS), _rows)


def _rows(result: OffendingRows) -> None:
    header, rows = result.with_sources()
    grid(header, (list(map(cell_text, row)) for row in rows), page=10)
    for warning in result.warnings:
        message(warning, "quiet small")
    text(f"{len(result.rows):,} of {result.total:,} rows.", "quiet small")


_TONES = {"source": "source", "step": "quiet", "target": "target"}
_SANKEY = {"type": "sankey", "left": 4, "right": 200, "top": 8, "bottom": 12, "nodeGap": 16, "nodeWidth": 10,
           "silent": True, "lineStyle": {"color": "gradient", "opacity": 0.2}}  # fmt: skip


def _ledger(folder: Path, flow: RowFlow) -> None:
    """Draws a chart of rows from sources to targets, the places where rows were left out, and the steps' lists."""
    if not (flow.ledger and flow.links):
        empty("The target has no ledger of source rows yet.", "Run the pipeline", "/pipeline")
        return
    totals, tables = fate_totals(flow.ledger), flow.ledger.sources
    with box("line"):
        for name, total in totals.items():
            with box("card grow"):
                text(f"{total:,}", "figure")
                text(f"rows {name}", "quiet")
    _chart(flow)
    counts = (
        (name, table.read, *(rows for fate, rows in table.fates.items() if fate in totals))
        for name, table in tables.items()
    )
    grid(["source", *totals], counts, wrap=True)
    _places(folder, flow)
    with box("split"):
        _tallies(folder, flow, "rejected because", "rejections", "rejects.tsv")
        _tallies(folder, flow, "loaded with a problem", "losses", "losses.tsv")
    if lists := ledger_lists(folder):
        with box("split"):
            label = "Click a reason to see its lines, or open a whole list"
            ui.select(lists, label=label, on_change=lambda event: _open_ledger(folder, event.value))


def _places(folder: Path, flow: RowFlow) -> None:
    def open_rows(at: int) -> None:
        if (loss := losses[at]).id:
            _open_rows(
                folder, loss.id, f"rows of source.{loss.table} that are {loss.fate} at {loss.file} line {loss.line}"
            )

    # The rejected rows have their own table, which opens the steps' lists.
    if losses := [loss for loss in losses_of(flow.ledger) if loss.fate != "rejected"]:
        rows = ((n.fate, n.table, where_in_pipeline(n.fate, n.step, n.file, n.line), n.clause, n.rows) for n in losses)
        grid(["fate", "source", "where", "why", "rows"], rows, wrap=True, on_click=open_rows)


def _tallies(folder: Path, flow: RowFlow, title: str, key: str, file: str) -> None:
    def open_list(at: int) -> None:
        account, tally = tallies[at]
        _open_ledger(
            folder, f"{account.folder}/{file}", source=account.source, reason=tally["reason"], column=tally["column"]
        )

    if tallies := [(account, tally) for account in flow.lists for tally in account.counts[key]]:
        rows = ((tally["reason"], account.source, tally["column"], tally["rows"]) for account, tally in tallies)
        grid([title, "source", "column", "rows"], rows, wrap=True, on_click=open_list)


def _open_ledger(folder: Path, name: str, **cells: str | None) -> None:
    with dialog(f"ledger/{name}", "wide")[1]:
        Panel().show(partial(ledger_rows, folder, name, **cells), partial(preview, page=12))


def _chart(flow: RowFlow) -> None:
    def label(node: Node) -> str:
        return f"{node.name}  {flow.rows[node]:,}" if flow.rows[node] else node.name

    def colour(node: Node) -> str:
        return COLOURS[_TONES.get(node.kind) or FATE_TONES.get(node.name, "quiet")]

    nodes = {node: str(n) for n, node in enumerate(dict.fromkeys(node for link in flow.links for node in link))}
    series = _SANKEY | {
        "data": [
            {"name": n, "label": {"formatter": label(node)}, "itemStyle": {"color": colour(node)}}
            for node, n in nodes.items()
        ],
        "links": [{"source": nodes[a], "target": nodes[b], "value": n} for (a, b), n in flow.links.items()],
    }
    height = max(min(280, 30 * len(nodes)), 15 * len(nodes))
    ui.echart({"animation": False, "series": [series]}).style(f"height: {height}px")
