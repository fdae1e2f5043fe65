"""Makes a whole source from a case's few rows: finds the columns that the steps read, and fills in those it omits."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property
from itertools import count
from typing import NamedTuple
from unicodedata import normalize
from zlib import crc32

from sqlglot import exp

from suture.core.errors import Problem, did_you_mean, listed, near_name
from suture.core.schema import TableName, bare
from suture.core.sql.script import ScriptStatement
from suture.pipeline.definition import PipelineDefinition, PlannedStep
from suture.quality.cases.files import Case, Row
from suture.readers.formats import table_name
from suture.steps.base import CellKind
from suture.steps.source_settings import ColumnSettings, SourceSettings

Cells = dict[str, str | None]

_DAY, _BIRTHDAY, _TEXT = date(2020, 1, 1), date(1970, 1, 1), "any"
_FILLINGS: dict[CellKind, str | None] = {"date": str(_DAY), "birth date": str(_BIRTHDAY), "code": _TEXT, "any": None}
_ABOUT_FILES = ("encoding", "delimiter", "header_line", "sheet", "elements", "servers", "optional")


def file_name(table: str) -> str:
    """Names the file that a test reads a table from. A database's table may have any character in its name."""
    return re.sub(r"[^\w -]", lambda character: f"-{ord(character[0]):x}", table) + ".parquet"


class TableLayout(NamedTuple):
    columns: tuple[str, ...]
    types: tuple[tuple[str, str], ...]
    """The types that the case's file declares."""

    def settings(self, table: str, declared: SourceSettings) -> SourceSettings:
        """Returns how a test reads the table: as the pipeline does, but from a file of Suture's own making."""
        columns = dict(declared.columns)
        for name, written in self.types:
            columns[name] = columns.get(name, ColumnSettings()).model_copy(update={"type": written})
        plain = {name: SourceSettings.model_fields[name].default for name in _ABOUT_FILES}
        file = None if table_name(file_name(table)) == table else file_name(table)
        return declared.model_copy(update=plain | {"columns": columns, "file": file})


@dataclass(frozen=True, eq=False)
class CaseSource:
    """A case with every source table that the steps read, and every cell filled in."""

    case: Case
    layout: Mapping[str, TableLayout]
    rows: Mapping[str, Sequence[Cells]]


class SourceMaker:
    def __init__(self, pipeline: PipelineDefinition) -> None:
        self._pipeline, project = pipeline, pipeline.project
        self._readers: defaultdict[str, list[PlannedStep]] = defaultdict(list)
        self._choices: defaultdict[str, list[list[str]]] = defaultdict(list)
        """The columns that each table needs. Each is a list of names, any one of which will do."""
        self._kinds: dict[tuple[str, str], CellKind] = {}
        self._persons: set[tuple[str, str]] = set()
        for planned in pipeline.steps:
            step, footprint = planned
            for table in {name for role, name in footprint.reads | footprint.scans if role == "source"}:
                self._readers[table].append(planned)
            for table, column in step.source_columns(project):
                self._choices[table].append(column.split(" or "))
            for table, column, kind in step.cells_needed(project):
                if kind == "any":
                    self._choices[table].append([column])
                else:
                    self._kinds.setdefault((table, bare(column)), kind)
            self._persons |= {(table_name(name), bare(column)) for name, column in step.person_columns(project)}
        if excluded := pipeline.file.exclude_persons:
            named = {t.name: entry.column for t, entry in excluded.given.items() if entry and t.role == "source"}
            for name, column in (named | {excluded.source.name: excluded.column}).items():
                self._readers.setdefault(name, [])
                self._choices[name].append([column])
            self._persons.add((excluded.source.name, bare(excluded.column)))

    def is_person_column(self, table: str, column: str) -> bool:
        """A script does not say which column has the person, so one that is named like another table's is taken."""
        return (table, bare(column)) in self._persons or bare(column) in self._person_names

    @cached_property
    def _person_names(self) -> set[str]:
        return {name for _, name in self._persons} - {"id"}

    def lookup_tables(self, source: CaseSource) -> frozenset[str]:
        """Returns the tables that a file gives to all its cases, if they have no persons and no invented ids."""

        def is_lookup(table: str) -> bool:
            key = set(map(bare, self._pipeline.source_settings(table).key))
            has_keys = all(key <= set(map(bare, row.cells)) for row in source.case.given[table].rows)
            return has_keys and not any(self.is_person_column(table, name) for name in source.layout[table].columns)

        return frozenset(filter(is_lookup, source.case.from_file))

    def problems(self, case: Case) -> Iterator[Problem]:
        """Finds the tables and columns that no step reads, which are most likely misspelt."""
        stated = [(table, [row], row.line) for part in (case.defaults, case.types) for table, row in part.items()]
        for table, rows, line in (*stated, *((table, *given) for table, given in case.given.items())):
            if table not in self._readers:
                advice = (
                    did_you_mean(table, self._readers) or f"The steps read {listed(sorted(self._readers)) or 'none'}."
                )
                yield Problem(f"no step reads a source table '{table}'", case.file, line, advice=advice)
                continue
            known = self._columns(table, case, ())
            for row in rows:
                if len(set(map(bare, row.cells))) < len(row.cells):
                    yield Problem("this row names a column twice", case.file, row.line)
                for name in row.cells:
                    if bare(name) in known or self._may_read(table, name, known.values()):
                        continue
                    advice = did_you_mean(name, [*known.values(), "fate"]) or "If one does, list it under `types:`."
                    what = f"no step reads a column '{name}' of source.{table}"
                    yield Problem(what, case.file, row.lines[name], advice=advice)

    def _may_read(self, table: str, column: str, known: Iterable[str]) -> bool:
        """Whether a step that reads the table may use this name. Not every column that a step reads is known."""
        project, texts = self._pipeline.project, list[str]()
        for step, footprint in self._readers[table]:
            if step.maps_columns and not near_name(column, known):
                return True
            texts += _texts_in(step.model_dump(exclude_defaults=True, exclude={"name", "description"}))
            texts += [project.text(file) for file in footprint.files if file.lower().endswith(".py")]
            script, query = step.sql_script(project), step.source_query(project)
            for statement in script.statements if script else [query.statement] if query else []:
                if TableName("source", table) in statement.reads:
                    texts += self._unplaced_names(statement)
        return mentions("\n".join(texts), column)

    def _unplaced_names(self, statement: ScriptStatement) -> list[str]:
        """Returns the text in which a statement may name a column whose table cannot be told."""
        tree = statement.tree
        if tree is None or tree.find(exp.Columns, exp.Pivot) or any(item.is_star for item in tree.find_all(exp.Select)):
            # A later step may read the column from this statement's copy of the table.
            return [self._pipeline.authored_text]
        return [column.name for column in tree.find_all(exp.Column) if not column.table]

    def _columns(self, table: str, case: Case, rows: Sequence[Row]) -> dict[str, str]:
        """Returns the table's columns by their bare names, each as the pipeline spells it."""
        settings, typed = self._pipeline.source_settings(table), case.types.get(table)
        stated = [*(typed.cells if typed else ()), *(name for row in rows for name in row.cells)]
        is_stated = set(map(bare, stated)).__contains__
        needed = [next((n for n in names if is_stated(bare(n))), names[0]) for names in self._choices[table]]
        elements = ("id", *settings.elements) if settings.elements else ()
        columns: dict[str, str] = {}
        for name in (*settings.columns, *settings.key, *elements, *needed, *stated):
            columns.setdefault(bare(name), name)
        return columns

    def source_of(self, case: Case) -> CaseSource:
        # The ids depend only on the case's name, so that they are the same whichever cases run.
        fresh = count(100_000 + crc32(case.name.encode()) % 800_000)
        layout, rows = {}, {}
        person = self._first_person(case) or str(next(fresh))
        for table in sorted(self._readers.keys() - (self._pipeline.data.keys() - case.given.keys())):
            stated = [case.defaults[table]] if table in case.defaults else []
            stated += case.given[table].rows if table in case.given else []
            columns, typed = self._columns(table, case, stated), case.types.get(table)
            types = {columns[bare(name)]: str(written) for name, written in typed.cells.items()} if typed else {}
            layout[table] = TableLayout(tuple(columns.values()), tuple(types.items()))
            rows[table] = self._filled(case, table, layout[table], person, fresh)
        return CaseSource(case, layout, rows)

    def _first_person(self, case: Case) -> str | None:
        given = [(table, row) for table, (rows, _) in case.given.items() for row in rows]
        cells = ((table, *cell) for table, row in (*given, *case.defaults.items()) for cell in row.cells.items())
        return next((value for table, name, value in cells if value and self.is_person_column(table, name)), None)

    def _filled(self, case: Case, table: str, layout: TableLayout, person: str, fresh: Iterator[int]) -> list[Cells]:
        settings = layout.settings(table, self._pipeline.source_settings(table))
        declared, key = {bare(name): column for name, column in settings.columns.items()}, set(map(bare, settings.key))
        defaults = case.defaults[table].cells if table in case.defaults else {}
        given = case.given[table].rows if table in case.given else ()
        stated = [{bare(name): value for name, value in (*defaults.items(), *row.cells.items())} for row in given]
        for name in map(bare, layout.columns):
            column = declared.get(name, ColumnSettings())
            for number, cells in enumerate(stated):
                if name in cells:
                    continue
                is_taken = key == {name} and any(other.get(name) == person for other in stated)
                if self.is_person_column(table, name) and not is_taken:
                    cells[name] = person
                elif name in key:
                    is_date = column.column(name).type in ("date", "datetime")
                    cells[name] = str(_DAY + timedelta(number) if is_date else next(fresh))
                else:
                    cells[name] = _FILLINGS[self._kinds.get((table, name), "any")] or _required(name, column)
        return [{name: _as_read(cells[bare(name)], settings) for name in layout.columns} for cells in stated]


def _texts_in(settings: object) -> list[str]:
    """Returns the values in a step's settings, without the names of the settings."""
    inner = settings.values() if isinstance(settings, dict) else settings if isinstance(settings, list | tuple) else ()
    return [settings] if isinstance(settings, str) else [text for each in inner for text in _texts_in(each)]


def mentions(text: str, word: str) -> bool:
    return bool(re.search(rf"(?i)(?<!\w){re.escape(word)}(?!\w)", text))


def _required(name: str, column: ColumnSettings) -> str | None:
    if not column.required:
        return None
    day = str(_BIRTHDAY if re.search("birth|born|dob", name) else _DAY)
    by_type = {
        "date": day,
        "datetime": day,
        "boolean": column.true_values[0],
        "text": _TEXT[: column.column(name).length],
    }
    return by_type.get(column.column(name).type, "1")


def _as_read(cell: str | None, settings: SourceSettings) -> str | None:
    """A text file's reader trims each cell, composes its accents, and takes an empty one for NULL."""
    return (cell and normalize("NFC", cell if settings.keep_spaces else cell.strip())) or None
