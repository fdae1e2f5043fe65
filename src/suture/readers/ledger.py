"""The ledger: rows read = loaded + unmapped + rejected, for each source.

`Accounting` computes it, and the lists of rejects and losses, from what a step reports about each source line.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from suture.core.errors import Problem, RejectedRowsError
from suture.core.origins import Place
from suture.core.plan import Drop, Fetch, LeftOut, Load, Names, Plan, Report, Results, Stage
from suture.core.reasons import ALREADY_LOADED, NOT_DATA, UNCLEAR_NUMBERS, Reason
from suture.core.schema import Column
from suture.core.sql import Dialect, case, union_all, word_and_bit
from suture.core.stored import json_keys
from suture.readers.cells import COLUMN_SPAN, Cells, problem, split_problem
from suture.readers.row_origins import RowOrigins

_BAD_FORMAT = {
    *(Reason.TOO_FEW_FIELDS, Reason.TOO_MANY_FIELDS, Reason.STRAY_QUOTE, *NOT_DATA),
    *(Reason.NOT_A_JSON_OBJECT, Reason.KEY_TWICE, Reason.OTHER_TYPE),
    *(Reason.NOT_A_DATE, Reason.PARTIAL_DATE, Reason.TWO_DIGIT_YEAR, Reason.NOT_AN_AGE),
    *(Reason.NOT_A_NUMBER, *UNCLEAR_NUMBERS, Reason.NOT_AN_INTEGER, Reason.TOO_LONG),
}


@json_keys("reason", "column", "rows", "first_line", "_if_in_a_table.*", reason="reason.words")
class Tally(NamedTuple):
    """A count of one source's rows that have the same problem in the same column."""

    reason: Reason
    column: str | None
    rows: int
    first_line: int
    table: str | None = None
    """For the rows of a query or of a target table, the source table that `first_line` is in, if there is one."""

    @property
    def _if_in_a_table(self) -> dict[str, str]:
        return {"table": self.table} if self.table else {}


@json_keys("read", "loaded", "unmapped", "rejected", "with_losses", "rejections", "losses", "_if_any_missing.*")
@dataclass(frozen=True)
class SourceAccount:
    origin: str
    read: int
    loaded: int
    rejected: int
    with_losses: int
    """Loaded rows that lost a cell or one of their records."""
    rejections: tuple[Tally, ...] = ()
    losses: tuple[Tally, ...] = ()
    missing_values: Mapping[str, int] = field(default_factory=dict)
    """By column, how many cells such as `NA` made no record under a rule that accepts any value."""

    @property
    def unmapped(self) -> int:
        return self.read - self.loaded - self.rejected

    @property
    def _if_any_missing(self) -> dict[str, Mapping[str, int]]:
        return {"missing_values": self.missing_values} if self.missing_values else {}


@dataclass(frozen=True)
class Ledger:
    sources: Mapping[str, SourceAccount] = field(default_factory=dict)
    targets: Mapping[str, int] = field(default_factory=dict)

    def enforce(self, max_rejected: float | None = None, *, formatted: bool = False) -> None:
        """Fails if all of a source's rows, or over `max_rejected` percent, were rejected.

        With `formatted`, it also fails on any malformed row or cell.
        """
        if problems := [*self._over_limit(max_rejected), *(self._unformatted() if formatted else ())]:
            raise RejectedRowsError(*problems)

    def _over_limit(self, max_rejected: float | None) -> Iterator[Problem]:
        for account in self.sources.values():
            faults = [tally for tally in account.rejections if tally.reason not in (*ALREADY_LOADED, *NOT_DATA)]
            rejected = sum(tally.rows for tally in faults)
            not_data = sum(tally.rows for tally in account.rejections if tally.reason in NOT_DATA)
            if rejected and rejected + not_data == account.read:
                what = f"every row was rejected ({rejected:,} of {rejected:,})"
            elif rejected and max_rejected is not None and rejected * 100 > max_rejected * account.read:
                limit = f"{max_rejected:g}%"
                what = f"{rejected:,} of {account.read:,} rows were rejected, which is over the limit of {limit}"
            else:
                continue
            top = faults[0]
            column = f" in column {top.column}" if top.column else ""
            line = f"line {top.first_line}" + (f" of source.{top.table}" if top.table else "")
            advice = f"The commonest reason is '{top.reason.words}'{column}, first on {line}."
            if rejected + not_data == account.read:
                advice += " If these rows cannot be fixed, leave their table or step out of the run."
            yield Problem(what, account.origin, advice=advice)

    def _unformatted(self) -> Iterator[Problem]:
        for account in self.sources.values():
            for tally in (*account.rejections, *account.losses):
                if tally.reason in _BAD_FORMAT:
                    more = f", here and in {tally.rows - 1:,} more" if tally.rows > 1 else ""
                    place = tally.column and f"column {tally.column}"
                    advice = "Fix the data, or use format level 1 to skip such cells and go on."
                    yield Problem(f"{tally.reason.words}{more}", account.origin, tally.first_line, place, advice)


REJECTS = (Column("source"), Column("line", "integer"), Column("column"), Column("reason"))
LOSSES = (*REJECTS, Column("target"))


class Accounting:
    """Collects a step's queries for loaded lines and for problems, and plans the SQL that counts them.

    A line is loaded if it gave any output, and its problems are then losses. Otherwise its first problem rejects it.
    """

    def __init__(self, sql: Dialect, names: Names, sources: Sequence[Cells], origins: RowOrigins | None = None) -> None:
        """`origins` is for a step that reads one table or query. Its lists then give the rows' source lines."""
        self._sql, self._sources, self._origins = sql, sources, origins or RowOrigins()
        self._loaded: dict[int, list[tuple[str, bool]]] = defaultdict(list)
        self._problems: list[str] = []
        self._knows_verdicts, self._sum_of_lines = True, sql.cast("coalesce(sum(lines), 0)", "integer")
        self._all_problems, self._verdicts, self.labels = names("problems"), names("verdicts"), names("labels")
        self._counts, self._tallies, self._with_losses = names("loaded"), names("tallies"), names("with_losses")
        for cells in sources:
            if cells.faults:
                self.problems(
                    cells.table, str(cells.number), "line", problem("CAST(fault AS INTEGER)"), "", loaded=False
                )

    def loaded(self, cells: Cells, lines: str, *, distinct: bool = False) -> None:
        """Adds a query for the `line` of each row that gave output. `distinct` says that it repeats no line."""
        self._loaded[cells.number].append((lines, distinct))

    def problems(
        self, relation: str, source: str, line: str, code: str, target: str, *, loaded: bool | None = None
    ) -> None:
        """Adds the rows of `relation` whose problem `code` is not null. `target` names the output that was lost.

        `loaded` says that all of these rows gave output, or that none did, which saves looking them up.
        """
        self._knows_verdicts &= loaded is not None
        integers = ", ".join(
            f"{self._sql.cast(value, 'integer')} AS {name}"
            for name, value in (("src", source), ("line", line), ("problem", code))
        )
        values = f"{integers}, {self._sql.literal(target)} AS target, {'TRUE' if loaded else 'FALSE'} AS loaded"
        self._problems.append(f"SELECT {values} FROM {relation} q WHERE {code} IS NOT NULL")

    @property
    def may_have_problems(self) -> bool:
        return bool(self._problems)

    def label_table(self) -> Load:
        """Loads the `labels` table: the name of each source and of each column in use. Position 0 means no column."""
        columns = (Column("src", "integer"), Column("pos", "integer"), Column("source_name"), Column("label"))
        rows = [
            (cells.number, position + 1, cells.name, label)
            for cells in self._sources
            for position, label in {-1: None, **cells.labels}.items()
        ]
        return Load(self.labels, columns, rows)

    def plan(self) -> Plan:
        counts, kept = [], []
        for source, parts in self._loaded.items():
            lines = union_all([query for query, _ in parts])
            each = f"(SELECT 1 AS lines FROM ({lines}) l)" if len(parts) == 1 and parts[0][1] else self._lines(lines)
            counts.append(f"SELECT {source} AS src, {self._sum_of_lines} AS loaded FROM {each} l")
            with_problems = f"SELECT line FROM {self._all_problems} WHERE src = {source}"
            kept.append(f"SELECT DISTINCT {source} AS src, line FROM ({lines}) l WHERE line IN ({with_problems})")
        nothing = "SELECT 0 AS src, 0 AS line WHERE FALSE"
        count_loaded = Fetch(self._counts, union_all(counts or [nothing]))
        if not self._problems:
            # Planning the queries below takes longer than loading a small table.
            return [count_loaded, self._empty_list("rejects", REJECTS), self._empty_list("losses", LOSSES)]
        # A repeated person is not a loss if the row still gave a record.
        verdicts = f"""
            SELECT p.src, p.line, p.problem, p.target, k.line IS NOT NULL AS loaded FROM {self._all_problems} p
            LEFT JOIN ({union_all(kept or [nothing])}) k ON k.src = p.src AND k.line = p.line
            WHERE k.line IS NULL OR p.problem - p.problem % {COLUMN_SPAN} <> {problem(Reason.REPEATED_PERSON)}"""
        problems = union_all(self._problems)
        staging = [Stage(self._all_problems, problems), Stage(self._verdicts, verdicts), Drop(self._all_problems)]
        rejects = f"SELECT * FROM ({self._rejects}) r WHERE problem <> {problem(Reason.OLDER_VERSION)}"
        lost = f"src, line, problem, target FROM {self._verdicts} WHERE loaded"
        rejects, losses, distinct_losses = (
            self._origins.in_source(self._sql, rows) for rows in (rejects, f"SELECT {lost}", f"SELECT DISTINCT {lost}")
        )
        tallies = union_all([self._tally(rejects, is_loss=False), self._tally(losses, is_loss=True)])
        with_losses = f"SELECT src, {self._sum_of_lines} FROM {self._lines(f'SELECT {lost}', 'src')} l GROUP BY src"
        return [
            count_loaded,
            *([Stage(self._verdicts, problems)] if self._knows_verdicts else staging),
            Fetch(self._tallies, tallies),
            Fetch(self._with_losses, with_losses),
            Report("rejects", self._listing(rejects), REJECTS),
            Report("losses", self._listing(distinct_losses, ", v.target"), LOSSES),
        ]

    def _lines(self, rows: str, *keys: str, also: str = "") -> str:
        """Returns a relation whose `lines` add up to the number of different lines that the rows have, for each key.

        Lines are dense, so counting them in words of 32 bits takes a quarter of the time that DISTINCT would.
        """
        word, bit = word_and_bit("line")
        lines = self._sql.bit_count(f"bit_or({bit})")
        values, groups = ", ".join([*keys, f"{lines} AS lines{also}"]), ", ".join([*keys, word])
        return f"(SELECT {values} FROM ({rows}) r GROUP BY {groups})"

    def _tally(self, verdicts: str, *, is_loss: bool) -> str:
        lines = self._lines(verdicts, "src", "problem", "source_table", also=", min(source_line) AS first_line")
        values = f"{is_loss}, src, problem, {self._sum_of_lines}, min(first_line), source_table"
        return f"SELECT {values} FROM {lines} l GROUP BY src, problem, source_table"

    def _no_rows(self, columns: Sequence[Column]) -> str:
        sql = self._sql
        return f"SELECT {', '.join(f'{sql.null(c.type)} AS {sql.quote(c.name)}' for c in columns)} WHERE FALSE"

    def _empty_list(self, name: str, columns: Sequence[Column]) -> Report:
        return Report(name, self._no_rows(columns), columns, is_empty=True)

    @property
    def _rejects(self) -> str:
        if not self._problems:
            return self._no_rows([Column(name, "integer") for name in ("src", "line", "problem")])
        return f"SELECT src, line, min(problem) AS problem FROM {self._verdicts} WHERE NOT loaded GROUP BY src, line"

    def left_out(self, results: Results, cells: Cells, origins: RowOrigins, unused: Place | None = None) -> LeftOut:
        """Gives the fate of each of a source's rows that gave no output. `unused` is for those that had no problem."""
        places = {}
        for is_loss, source, code, *_ in results.get(self._tallies, ()):
            if source == cells.number and not is_loss:
                reason, column = split_problem(code)
                words = reason.words + ("" if column is None else f", in column {cells.labels[column]}")
                places[code] = Place(None, clause=words, fate="rejected")
        if cells.faults:
            places[int(problem(Reason.OLDER_VERSION))] = Place(None, clause=Reason.OLDER_VERSION.words, fate="filtered")
        rows = f"SELECT line, problem AS code FROM ({self._rejects}) r WHERE src = {cells.number}"
        if unused and self.accounts(results)[cells.name].unmapped:
            places[0] = unused
            known = union_all([f"SELECT line FROM ({rows}) k", *(query for query, _ in self._loaded[cells.number])])
            is_new = f"NOT EXISTS (SELECT 1 FROM ({known}) k WHERE k.line = r.line)"
            rows += f" UNION ALL SELECT line, 0 AS code FROM {cells.table} r WHERE {is_new}"
        left_out = origins.left_out(rows, dict(sorted(places.items())))
        return left_out._replace(read=cells.rows, file=cells.source.origin)

    def _listing(self, verdicts: str, more: str = "") -> str:
        sql = self._sql
        by_table = f"{sql.bytewise('v.source_table')} NULLS LAST, " if self._origins.relation else ""
        reason = case(*((f"v.problem < {(reason + 1) * COLUMN_SPAN}", sql.literal(reason.words)) for reason in Reason))
        return f"""
            SELECT coalesce(v.source_table, l.source_name) AS source, v.source_line AS line,
                l.label AS {sql.quote("column")}, {reason} AS reason{more}
            FROM ({verdicts}) v JOIN {self.labels} l ON l.src = v.src AND l.pos = v.problem % {COLUMN_SPAN}
            ORDER BY v.src, {by_table}v.source_line, v.problem{more}"""

    def accounts(self, results: Results) -> dict[str, SourceAccount]:
        loaded, with_losses = dict(results.get(self._counts, ())), dict(results.get(self._with_losses, ()))
        tallies: dict[tuple[int, bool], list[Tally]] = defaultdict(list)
        labels = {cells.number: cells.labels for cells in self._sources}
        commonest_first = sorted(results.get(self._tallies, ()), key=lambda row: (-row[3], row[2], row[5] or ""))
        for is_loss, source, code, rows, first_line, table in commonest_first:
            reason, column = split_problem(code)
            label = None if column is None else labels[source][column]
            tallies[source, is_loss].append(Tally(reason, label, rows, first_line, table))
        return {
            cells.name: SourceAccount(
                cells.source.origin,
                read=cells.rows,
                loaded=loaded.get(cells.number, 0),
                rejected=sum(tally.rows for tally in tallies[cells.number, False]),
                with_losses=with_losses.get(cells.number, 0),
                rejections=tuple(tallies[cells.number, False]),
                losses=tuple(tallies[cells.number, True]),
            )
            for cells in self._sources
        }
