"""The Quality page's Findings tab: what the comparison of source and target found, each leading to its rows."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from nicegui import ui

from suture.quality.reconcile.losses import losses_of
from suture.quality.reconcile.results import (
    ConceptLine,
    Finding,
    Loss,
    Reconciliation,
    Repeat,
    UnmappedRows,
    UnmatchedJoin,
)
from suture.web.actions.counted_rows import CountedRows, repeated_rows, rows_with_outcomes, unmapped_rows
from suture.web.actions.site import Site
from suture.web.address import address
from suture.web.counted_rows import Counted, open_counted_rows
from suture.web.grid import view_text
from suture.web.parts import box, empty, message, place_link, plain_button, sentence, text
from suture.web.rows import View


def draw_findings(site: Site, result: Reconciliation) -> None:
    findings = [*result.findings, *_filters(result)]
    for note in [*result.notes, *(result.lost_rows.notes if result.lost_rows else ())]:
        message(note, "note warn")
    for number, finding in enumerate(findings):
        if number == len(result.findings):
            text("Left out on purpose", tag="h3")
        tone = "bad" if finding.is_fault else "busy" if number < len(result.findings) else "plain"
        with box(f"note line finding {tone}"):
            text(sentence(finding.what), "grow")
            place_link(finding.file, finding.line)
            if _counted(site, finding):
                plain_button("Rows", partial(_open, site, finding, number)).props("dense")
            else:
                ui.link(*_link(finding))
    if not findings:
        empty(
            "No step lost or left out a row, and nothing else stands out." if result.ledger else "Nothing stands out."
        )
    if (chosen := address().position("finding", findings)) is not None:
        _open(site, findings[chosen], chosen)


def _filters(result: Reconciliation) -> list[Finding]:
    """Returns the places that left out rows and have no finding. They are no fault, but the reader should know."""
    reported = {loss for finding in result.findings for loss in finding.evidence if isinstance(loss, Loss)}
    losses = (loss for loss in losses_of(result.ledger) if loss.fate in ("filtered", "excluded"))
    return [_left_out(loss) for loss in losses if loss not in reported]


def _left_out(loss: Loss) -> Finding:
    words = (loss.rows, " of ", loss.read, f" rows of source.{loss.table} were {loss.fate}: {loss.clause}")
    return Finding("lost-rows", words, False, loss.step, loss.file, loss.line, evidence=[loss])


def _open(site: Site, finding: Finding, number: int) -> None:
    open_counted_rows(site, finding.what, _counted(site, finding), finding=number)


def _counted(site: Site, finding: Finding) -> Counted:
    match finding.evidence:
        case [Loss(), *_]:
            return _by_table(site, [loss for loss in finding.evidence if isinstance(loss, Loss)])
        case [Repeat() as repeat]:
            return {repeat.source or "": (repeat.repeated, partial(repeated_rows, site, repeat))}
        case [UnmappedRows(source=str(table)) as rows]:
            return {table: (rows.unmapped, partial(unmapped_rows, site, table, rows))}
    return {}


def _by_table(site: Site, losses: Sequence[Loss]) -> Counted:
    tables = defaultdict[str, list[Loss]](list)
    for loss in losses:
        tables[loss.table].append(loss)
    return {
        table: (sum(loss.rows for loss in each), partial(_rows_of_losses, site, table, each))
        for table, each in tables.items()
    }


def _rows_of_losses(site: Site, table: str, losses: Sequence[Loss]) -> CountedRows:
    """Says which rows they are, since the finding may count something else, such as patients."""
    reasons = "; ".join(dict.fromkeys(f"{loss.fate}: {loss.clause}" for loss in losses))
    note = f"These are the rows of source.{table} that were {reasons}"
    return rows_with_outcomes(site, table, losses)._replace(note=note)


def _link(finding: Finding) -> tuple[str, str]:
    """Returns the words and the address of the page that has the details of a finding with no source rows."""
    link = address().link
    match finding.evidence:
        case [UnmatchedJoin() as join]:
            return "The step's rows", link("/results", step=join.step, table=join.table)
        case [UnmappedRows() as rows]:
            return "The step's rows", link("/results", step=rows.step)
        case [ConceptLine() as line, *_]:
            codes = View(filters={"table": f"={line.table}", "gap": ">0" if line.gap > 0 else "<0"})
            return "Codes", link("/quality", tab="Concepts", codes=view_text(codes))
    if finding.part == "ledger":
        problems = View(filters={"step": f"={finding.step or ''}"})
        return "Problems", link("/quality", problems=view_text(problems))
    tab = "Statistics" if finding.part == "statistics" else "Concepts"
    return tab, link("/quality", tab=tab)
