"""Where the rows went, source beside target, and the checks."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from nicegui import ui

from suture.audit.checks import OffendingRows, check_target, last_checks, offending_rows
from suture.audit.reconcile.concepts import write_concept_lines
from suture.audit.reconcile.job import last_reconciliation, lost_rows, reconcile
from suture.audit.reconcile.results import ConceptLine, Figure, Finding, Reconciliation
from suture.desk.looking import MOST_ROWS, cell_text, ledger_lists, ledger_rows, role_tables
from suture.desk.runs import StepLedger, published_ledgers
from suture.lineage.asking import lineage_origin
from suture.lineage.reach import Reach
from suture.quality.results import CheckReport, CheckResult
from suture.web.parts import (
    COLOURS,
    Panel,
    box,
    dialog,
    empty,
    grid,
    place_link,
    plain_button,
    preview,
    tabs,
    text,
    tone,
    when,
)

_COUNTS = ("read", "loaded", "unmapped", "rejected")
_MOST_LINES, _MOST_FINDINGS = 2000, 30
_SANKEY = {"type": "sankey", "left": 4, "right": 170, "top": 8, "bottom": 12, "nodeGap": 14, "nodeWidth": 10,
           "silent": True, "lineStyle": {"color": "gradient", "opacity": 0.2}}  # fmt: skip


def page(folder: Path, asked: Mapping[str, str]) -> None:
    def draw(tables: list[str]) -> None:
        if not tables:
            empty("There is nothing to judge until a run has published the target.", "Run the pipeline", "/pipeline")
            return
        compared = partial(_kept, folder, last_reconciliation, reconcile, "Compare source and target")
        parts: dict[str, Callable[[], object]] = {
            "Ledger": lambda: Panel().show(partial(published_ledgers, folder), partial(_ledger, folder)),
            "Statistics": partial(compared, partial(_statistics, folder)),
            "Concepts": partial(compared, _verdicts),
            "Checks": partial(_kept, folder, last_checks, check_target, "Run the checks", partial(_checks, folder)),
        }
        tabs(parts, asked.get("tab"))

    Panel().show(partial(role_tables, folder, "target"), draw)


def _kept(
    folder: Path,
    last: Callable[[Path], Reconciliation | CheckReport | None],
    anew: Callable[[Path], Reconciliation | CheckReport],
    action: str,
    draw: Callable[..., None],
) -> None:
    """Shows the cached result. Working one out reads all the data, so it waits to be asked for."""

    def show(found: Reconciliation | CheckReport | None) -> None:
        with box("line"):
            text(found.headline if found else "There is no result for the data as it is now.", "strong")
            text(when(found.started) if found else "", "quiet small grow")
            (plain_button if found else ui.button)(
                action, on_click=lambda: panel.show(partial(anew, folder), show, "Reading the data")
            )
        if found:
            draw(found)

    panel = Panel()
    panel.show(partial(last, folder), show)


def _ledger(folder: Path, ledgers: list[StepLedger]) -> None:
    accounts = [(each.step, table, own) for each in ledgers for table, own in each.sources.items()]
    if not accounts:
        empty("No complete run here has read rows from a file, so there is no ledger.", "Run the pipeline", "/pipeline")
        return
    with box("line"):
        for name in _COUNTS:
            with box("card grow"):
                text(f"{sum(own[name] for _, _, own in accounts):,}", "figure")
                text(f"rows {name}", "quiet")
    _flow(ledgers)
    with box("split"):
        grid(["step", "source", *_COUNTS], ((step, table, *(own[n] for n in _COUNTS)) for step, table, own in accounts))
        tallies = (
            (t["reason"], table, t["column"], t["rows"]) for _, table, own in accounts for t in own["rejections"]
        )
        grid(["rejected because", "source", "column", "rows"], tallies)
    if lists := ledger_lists(folder):
        with box("split"):
            choice = ui.select(lists, label="Open a list of rejected rows or unmapped values")
        rows = Panel()
        choice.on_value_change(lambda event: rows.show(partial(ledger_rows, folder, event.value), preview))


def _flow(ledgers: list[StepLedger]) -> None:
    links = Counter[tuple[tuple[str, str], tuple[str, str]]]()
    for step, sources, targets in ledgers:
        for table, own in sources.items():
            ends = {"loaded": ("quiet", step), "unmapped": ("warn", "unmapped"), "rejected": ("bad", "rejected")}
            links.update({(("source", table), end): own[count] for count, end in ends.items()})
        links.update({(("quiet", step), ("target", table)): rows for table, rows in targets.items()})
    nodes = {node: n for n, node in enumerate(dict.fromkeys(node for link in +links for node in link))}
    series = _SANKEY | {
        "data": [
            {"name": str(n), "label": {"formatter": name}, "itemStyle": {"color": COLOURS[kind]}}
            for (kind, name), n in nodes.items()
        ],
        "links": [{"source": str(nodes[a]), "target": str(nodes[b]), "value": n} for (a, b), n in (+links).items()],
    }
    ui.echart({"animation": False, "series": [series]}).style(f"height: {max(280, 14 * len(nodes))}px")


def _statistics(folder: Path, found: Reconciliation) -> None:
    def figures(title: str, each: list[Figure]) -> None:
        grid([title, "source", "target", "gap"], ((f.label, f.source, f.target, f.gap) for f in each), page=30)

    for finding in found.findings[:_MOST_FINDINGS]:
        _finding(folder, finding)
    if len(found.findings) > _MOST_FINDINGS:
        text(f"And {len(found.findings) - _MOST_FINDINGS:,} more: see `suture reconcile --json`.", "quiet")
    if not (statistics := found.statistics):
        return
    for note in (*found.notes, *statistics.notes):
        text(note, "quiet")
    with box("split"):
        figures("figure", statistics.figures)
        with box("stack"):
            for name, bands in statistics.bands.items():
                figures(name.replace("_", " "), bands)
    with box("split"):
        for role, rows in (("source", statistics.source_rows), ("target", statistics.target_rows)):
            with box(f"card of-{role}"):
                grid([f"{role} table", "rows"], rows.items())


def _finding(folder: Path, finding: Finding) -> None:
    def open_rows() -> None:
        with dialog(finding.what, "wide")[1]:
            Panel().show(partial(lost_rows, finding.stage or "", folder), _rows)

    with box("note line " + ("bad" if finding.is_fault else "busy")):
        text(finding.what[:1].upper() + finding.what[1:], "grow")
        place_link(finding.file, finding.line)
        if finding.stage:
            plain_button("Rows", open_rows).props("dense")


def _filters(counts: Mapping[str, int], chosen: str | None, draw: Callable[[str | None], None]) -> None:
    """Counts that are buttons. Choosing the chosen one again shows everything."""

    def choose(name: str | None) -> None:
        with panel.clear():
            with box("line"):
                for each, count in counts.items():
                    button = ui.element("button").classes("card count" + " here" * (each == name))
                    with button.on("click", partial(choose, None if each == name else each)):
                        text(f"{count:,}", "figure")
                        text(each.replace("_", " "), f"tag {tone(each)}", "span")
            draw(name)

    panel = Panel()
    choose(chosen)


def _verdicts(found: Reconciliation) -> None:
    def draw(verdict: str | None) -> None:
        lines = concepts.having(*filter(None, [verdict]))
        grid(
            ["verdict", "table", "code", "label", "concept", "source rows", "expected", "target rows", "gap"],
            (
                (
                    n.verdict,
                    n.table,
                    n.code,
                    n.label,
                    n.concept_name,
                    n.source_rows,
                    n.expected_rows,
                    n.target_rows,
                    n.gap,
                )
                for n in lines[:_MOST_LINES]
            ),
            wrap=True,
        )
        with box("line"):
            plain_button("Export CSV", partial(_export, lines), "download")
            if len(lines) > _MOST_LINES:
                text(f"The worst {_MOST_LINES:,} are shown; the file has all {len(lines):,}.", "quiet")

    if not found.concepts or not found.concepts.lines:
        empty("No codes were compared. They come from standardise steps, rules, and `reconcile:` in pipeline.yaml.")
        return
    concepts = found.concepts
    _filters({str(verdict): count for verdict, count in concepts.counts.items()}, None, draw)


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
    def origin(reach: Reach) -> None:
        sources = [str(c) for c, bearing in reach.columns.items() if c.role == "source" and bearing != "indirect"]
        text(f"Steps: {', '.join(reach.steps) or 'none writes it'}")
        text(f"Source columns: {', '.join(sources) or 'none gives its value'}", "source")

    with dialog(check.summary, "wide")[1]:
        text(" · ".join(filter(None, [check.id, check.reason])), "quiet small")
        if check.table and check.violated:
            subject = ".".join(filter(None, ["target", check.table, check.field]))
            Panel("tight").show(partial(lineage_origin, subject, folder), origin, "Tracing its origin")
        if check.violated:
            Panel().show(partial(offending_rows, check.id, folder, limit=MOST_ROWS), _rows)


def _rows(found: OffendingRows) -> None:
    grid(found.columns, (list(map(cell_text, row)) for row in found.rows), page=10)
    text(f"{len(found.rows):,} of {found.total:,} rows.", "quiet small")
