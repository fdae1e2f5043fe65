"""The Quality page's Checks tab. Each check opens onto its rows, and each of those onto its trace."""

from functools import partial

from suture.lineage.questions import Upstream, check_origins
from suture.pipeline.options import RunOptions
from suture.steps.check.catalogue import SITE_CHECK_TYPE, CheckReport, CheckResult
from suture.web.actions.counted_rows import check_rows
from suture.web.actions.site import Site
from suture.web.actions.traces import id_column
from suture.web.address import address
from suture.web.grid import Cells, Grid
from suture.web.parts import Choices, Panel, dialog, message, text, tone
from suture.web.rows.memory import MemoryRows
from suture.web.traces import open_trace

_HEADER = ("result", "severity", "check", "found", "of", "id")
_SEVERITY_TONES = {"fatal": "bad", "convention": "warn"}
_NOT_OF_ROWS = {
    "sourceValueCompleteness": "The check counts distinct values. These are all the rows that have them.",
    "measureConditionEraCompleteness": "The check counts persons. These are all their conditions that have a concept.",
    "measureObservationPeriodOverlap": "The check counts persons. These are all their observation periods.",
}


def draw_checks(site: Site, report: CheckReport) -> None:
    def rows(status: str) -> MemoryRows:
        return MemoryRows.of(_HEADER, (_row(check) for check in checks.values() if status in ("all", _status(check))))

    def open_check(row: Cells) -> None:
        _open(site, checks[row["id"]])

    checks = {check.id: check for check in (*report.failures, *report.results)}
    counts = {status.replace("_", " "): count for status, count in report.counts.items()} | {"all": len(checks)}
    first = next((status for status in ("failed", "error") if counts[status]), "passed")
    statuses = Choices("status", counts, lambda status: grid.refresh(rows(status)), first)
    grid = Grid(
        rows(statuses.value),
        name="checks",
        title="checks",
        noun="check",
        height=None,
        key=["id"],
        hidden=["id"],
        counts=["found", "of"],
        cell_classes=_colours,
        on_open=open_check,
        links={"found": open_check},
    )
    if chosen := checks.get(address().get("check")):
        _open(site, chosen)


def _status(check: CheckResult) -> str:
    return check.status.replace("_", " ")


def _row(check: CheckResult) -> tuple[object, ...]:
    """A severity is shown only for a check that did not pass, since it says how bad the failure is."""
    result = "accepted" if check.is_accepted else _status(check)
    severity = check.severity if check.status in ("failed", "error") else None
    words = check.description + f": {check.reason}" * bool(check.reason)
    if check.table and check.table not in words:
        words += f" ({check.table})"
    return result, severity, words, check.violated, check.denominator, check.id


def _colours(row: Cells) -> dict[str, str]:
    return {"result": f"tag {tone(row['result'])}", "severity": f"tag {_SEVERITY_TONES.get(row['severity'], '')}"}


def _open(site: Site, check: CheckResult) -> None:
    def draw_origin(origins: dict[str, Upstream]) -> None:
        if behind := origins.get(check.id):
            sources = ", ".join(map(str, behind.sources)) or "no source column"
            text(f"Steps that can write it: {', '.join(behind.steps)}. From: {sources}.", "small")

    with dialog(check.summary, "wide", check=check.id)[1]:
        limit = check.threshold and f"it fails above {check.threshold:g}%"
        accepted = check.is_accepted and f"accepted: {check.accepted}"
        facts = (_status(check), limit, check.reason, accepted, check.id)
        message(" · ".join(fact for fact in facts if isinstance(fact, str)), "quiet small")
        if check.table and check.violated:
            work = partial(check_origins, [check], site.folder, RunOptions(target=site.sample))
            Panel("tight").show(work, draw_origin, "Finding the steps behind it")
        if check.violated and check.type not in ("cdmTable", "cdmField"):
            if check.type in _NOT_OF_ROWS:
                text(_NOT_OF_ROWS[check.type], "quiet small")
            Grid(
                check_rows(site, check.id),
                name="rows",
                title=check.id,
                height=10,
                marked=[check.field] if check.field else (),
                on_open=partial(_trace, site, check) if _whose_rows(check) else None,
            )


def _whose_rows(check: CheckResult) -> str | None:
    """Names the table that the check's rows are in. For persons who lack something, it is not the table checked."""
    others = {"measurePersonCompleteness": "person", "measureConditionEraCompleteness": "condition_occurrence"}
    return others.get(check.type, check.table)


def _trace(site: Site, check: CheckResult, row: Cells) -> None:
    table = _whose_rows(check) or ""
    # A site's query may select other columns than the table has.
    is_by_id = check.type == SITE_CHECK_TYPE and (key := id_column(table)) in row
    open_trace(site, table, {key: row[key]} if is_by_id and key else row)
