"""The Quality page's Ledger tab: what became of each source row. Every count opens onto its rows."""

from collections.abc import Callable
from functools import partial

from nicegui import ui
from nicegui.events import GenericEventArguments

from suture.core.reasons import Reason
from suture.pipeline.ledger import Outcome, PipelineLedger
from suture.pipeline.ledger_summary import where_in_pipeline
from suture.steps.scenarios import step_name
from suture.web.actions.counted_rows import (
    list_rows,
    problem_rows,
    rows_with_fate,
    rows_with_outcomes,
    rows_without_concept,
)
from suture.web.actions.ledgers import ListedProblem, Node, RowFlow, fate_totals
from suture.web.actions.runs import FATE_TONES, FATE_WORDS
from suture.web.actions.site import Site
from suture.web.address import address
from suture.web.counted_rows import Count, open_counted_rows
from suture.web.grid import Cells, Grid
from suture.web.parts import COLOURS, box, dialog, empty, text
from suture.web.rows.memory import MemoryRows

_UNMAPPED = "without a standard concept"
_TONES = {"source": "source", "step": "quiet", "target": "target"}
_SANKEY = {"type": "sankey", "left": 4, "right": 200, "top": 8, "bottom": 12, "nodeGap": 16, "nodeWidth": 10,
           "draggable": False, "lineStyle": {"color": "gradient", "opacity": 0.2},
           "label": {":formatter": "(node) => node.data.words"}}  # fmt: skip


def draw_ledger(site: Site, flow: RowFlow) -> None:
    if flow.ledger and flow.ledger.sources:
        _Ledger(site, flow, flow.ledger).draw()
    else:
        empty("The target has no ledger of source rows.", "Run the pipeline", "/pipeline")


class _Ledger:
    def __init__(self, site: Site, flow: RowFlow, ledger: PipelineLedger) -> None:
        self._site, self._flow, self._tables, self._totals = site, flow, ledger.sources, fate_totals(ledger)
        outcomes = ((name, outcome) for name, table in self._tables.items() for outcome in table.outcomes)
        self._places = [each for each in outcomes if each[1].fate not in ("loaded", "lookup", "unused")]
        self._places.sort(key=lambda each: (FATE_TONES.get(each[1].fate) != "bad", -each[1].rows))
        self._problems = [problem for problem in flow.problems if not self._is_among_places(problem)]

    def _is_among_places(self, problem: ListedProblem) -> bool:
        clause = problem.reason + f", in column {problem.column}" * bool(problem.column)
        same = problem.table, problem.step, clause, problem.rows
        return problem.is_rejected and any((name, o.step, o.clause, o.rows) == same for name, o in self._places)

    def draw(self) -> None:
        with box("line wrap counts"):
            for fate, total in self._totals.items():
                with ui.element("button").classes("card count").on("click", partial(self._open_fate, fate)):
                    text(f"{total:,}", "figure")
                    text(
                        f"rows {FATE_WORDS.get(fate, fate)}",
                        f"tag {FATE_TONES.get(fate, 'fine' * (fate == 'loaded'))}",
                        "span",
                    )
        if self._flow.links:
            _chart(self._flow, self._open_node)
        self._by_table()
        if self._places:
            self._by_place()
        if self._problems:
            self._by_problem()
        if self._flow.lists:
            with box("split"):
                label = "Open one of the steps' lists"
                lists = ui.select(self._flow.lists, label=label, on_change=lambda event: self._open_list(event.value))
                lists.on_value_change(lambda: lists.set_value(None))
        self._reopen()

    def _by_table(self) -> None:
        def counts(name: str) -> dict[str, int]:
            table = self._tables[name]
            return {"read": table.read, **table.fates, _UNMAPPED: table.without_standard_concept}  # type: ignore[dict-item]

        def open_count(fate: str, row: Cells) -> None:
            self._open_fate(fate, row["source"])

        names = [*self._totals, *[_UNMAPPED] * any(table.without_standard_concept for table in self._tables.values())]
        tables = sorted(self._tables, key=lambda name: self._tables[name].is_unused)
        tones = {name: f"tag {tone}" for name, tone in (FATE_TONES | {_UNMAPPED: "warn"}).items()}
        with box("by-table"):
            text("By source table", tag="h3")
            Grid(
                MemoryRows.of(["source", *names], ((name, *map(counts(name).get, names)) for name in tables)),
                name="tables",
                title="ledger",
                noun="table",
                counts=names,
                cell_classes=lambda row: {name: tone for name, tone in tones.items() if row.get(name)},
                links={name: partial(open_count, name) for name in names},
            )

    def _by_place(self) -> None:
        rows = (
            (o.fate, table, where_in_pipeline(o.fate, o.step, o.file, o.line), o.clause, o.rows, number)
            for number, (table, o) in enumerate(self._places)
        )
        with box("by-place"):
            text("Where rows were left out", tag="h3")
            Grid(
                MemoryRows.of(["fate", "source", "where", "why", "rows", "number"], rows),
                name="places",
                title="left_out",
                noun="place",
                hidden=["number"],
                counts=["rows"],
                cell_classes=lambda row: {"fate": f"tag {FATE_TONES.get(row['fate'], '')}"},
                on_open=(opening := lambda row: self._open_place(row["number"])),
                links={"rows": opening},
            )

    def _by_problem(self) -> None:
        rows = (
            ("rejected" if p.is_rejected else "loaded", p.step, p.source, p.column, p.reason, p.rows, number)
            for number, p in enumerate(self._problems)
        )
        with box("by-problem"):
            text("Problems in rows that were loaded, or that only one step rejected", tag="h3")
            Grid(
                MemoryRows.of(["rows were", "step", "source", "column", "problem", "rows", "number"], rows),
                name="problems",
                title="problems",
                noun="problem",
                hidden=["number"],
                counts=["rows"],
                cell_classes=lambda row: {"rows were": "tag bad" if row["rows were"] == "rejected" else "tag warn"},
                on_open=(opening := lambda row: self._open_problem(row["number"])),
                links={"rows": opening},
            )

    # Opening the rows

    def _reopen(self) -> None:
        """Opens the rows that the address names, if any."""
        chosen = address()
        if fate := chosen.get("fate"):
            self._open_fate(fate, *(chosen.get(name) or None for name in ("source", "step", "why", "line")))
        elif (place := chosen.position("place", self._places)) is not None:
            self._open_place(place)
        elif (problem := chosen.position("problem", self._problems)) is not None:
            self._open_problem(problem)
        elif chosen.get("list") in self._flow.lists:
            self._open_list(chosen.get("list"))

    def _open_node(self, node: Node) -> None:
        if node.kind == "source":
            self._open_fate("read", node.name)
        elif node.kind == "fate":
            self._open_fate(node.name)
        elif node.kind == "step":
            ui.navigate.to(address().link("/results", step=node.name))
        else:
            ui.navigate.to(address().link("/schemas", side="target", target=node.name))

    def _open_fate(
        self,
        fate: str,
        source: str | None = None,
        step: str | None = None,
        why: str | None = None,
        line: str | None = None,
    ) -> None:
        """Opens the rows with a fate, or only those of one table, one step, or the place with this clause and line."""
        tables = [name for name in self._tables if source in (None, name)]
        rows = "rows" + f" of source.{source}" * bool(source)
        title = f"{rows} {fate}" if fate == _UNMAPPED else f"{rows} that were {FATE_WORDS.get(fate, fate)}"
        title += f" at step {step}" * bool(step) + f": {why}" * bool(why)
        counted = {name: self._with_fate(name, fate, step, (why, line or "") if why else None) for name in tables}
        open_counted_rows(self._site, title, counted, fate=fate, source=source, step=step, why=why, line=line)

    def _with_fate(self, name: str, fate: str, step: str | None, place: tuple[str, str] | None) -> Count:
        def is_wanted(outcome: Outcome) -> bool:
            # Rows that were rejected as their table was read count for its first step, as on the Pipeline page.
            is_here = step == (step_name(outcome.step) if outcome.step else self._flow.first_readers.get(name))
            is_at_place = place in (None, (outcome.clause, str(outcome.line or "")))
            return fate == outcome.fate and (is_here or not step) and is_at_place

        site, table = self._site, self._tables[name]
        if fate == _UNMAPPED:
            unmapped = (p for p in self._flow.problems if p.table == name and p.reason == Reason.NO_CONCEPT.words)
            # A unit or a result can lack a concept too, but the ledger counts only the code.
            codes = [p.column for p in unmapped if p.column and p.rows == table.without_standard_concept]
            return table.without_standard_concept, partial(rows_without_concept, site, name, codes)
        if fate in ("read", "loaded"):
            rows = table.read if fate == "read" else table.fates["loaded"]
            return rows, partial(rows_with_fate, site, name, fate)
        outcomes = list(filter(is_wanted, table.outcomes))
        return sum(outcome.rows for outcome in outcomes), partial(rows_with_outcomes, site, name, outcomes)

    def _open_place(self, number: int) -> None:
        table, outcome = self._places[number]
        where = where_in_pipeline(outcome.fate, outcome.step, outcome.file, outcome.line)
        title = f"rows of source.{table} that were {outcome.fate}: {outcome.clause}" + f" ({where})" * bool(where)
        rows = partial(rows_with_outcomes, self._site, table, [outcome])
        open_counted_rows(self._site, title, {table: (outcome.rows, rows)}, place=number)

    def _open_problem(self, number: int) -> None:
        problem = self._problems[number]
        title = f"rows of {problem.source}: {problem.reason}" + f", in column {problem.column}" * bool(problem.column)
        rows = partial(problem_rows, self._site, problem)
        open_counted_rows(self._site, title, {problem.source: (problem.rows, rows)}, problem=number)

    def _open_list(self, name: str | None) -> None:
        if name:
            with dialog(f"The list {name}", "wide", list=name)[1]:
                Grid(list_rows(self._site, name), name="rows", title=name.removesuffix(".tsv"))


def _chart(flow: RowFlow, on_node: Callable[[Node], None]) -> None:
    def clicked(event: GenericEventArguments) -> None:
        if event.args.get("dataType") == "node":
            on_node(list(nodes)[int(event.args["name"])])

    def label(node: Node) -> str:
        return f"{node.name}  {flow.rows[node]:,}" if flow.rows[node] else node.name

    def colour(node: Node) -> str:
        return COLOURS[_TONES.get(node.kind) or FATE_TONES.get(node.name, "quiet")]

    nodes = {node: str(n) for n, node in enumerate(dict.fromkeys(node for link in flow.links for node in link))}
    series = _SANKEY | {
        "data": [{"name": n, "words": label(node), "itemStyle": {"color": colour(node)}} for node, n in nodes.items()],
        "links": [{"source": nodes[a], "target": nodes[b], "value": n} for (a, b), n in flow.links.items()],
    }
    height = max(min(280, 30 * len(nodes)), 15 * len(nodes))
    chart = ui.echart({"animation": False, "series": [series]}).style(f"height: {height}px")
    chart.on("chart:click", clicked, ["dataType", "name"])
