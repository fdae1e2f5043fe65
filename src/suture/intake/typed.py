"""A source's rows in their declared types. A value that does not fit is a problem, never a silent null."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from suture.errors import InputError, Problem, did_you_mean
from suture.intake.cells import Cells, Reading, Use, problem
from suture.reasons import Reason
from suture.schema import Column, Source, Type, fold
from suture.sql import case, coalesce

if TYPE_CHECKING:
    import pyarrow as pa

TRUE_WORDS = ("yes", "y", "true", "t", "1")
FALSE_WORDS = ("no", "n", "false", "f", "0")
_USES: dict[Type, Use] = {
    "integer": "integer",
    "float": "number",
    "decimal": "number",
    "date": "date",
    "datetime": "date",
}


class Declared(NamedTuple):
    column: Column
    true_values: Collection[str] = TRUE_WORDS
    false_values: Collection[str] = FALSE_WORDS
    unknown_values: Collection[str] = ()


def header_of(source: Source) -> list[str]:
    """The source's columns, with a name of its own for each that has none or repeats another's."""
    names: dict[str, str] = {}
    for position, name in enumerate(source.columns, 1):
        unique = name or f"column_{position}"
        while fold(unique) in names:
            unique += f"_{position}"
        names[fold(unique)] = unique
    return list(names.values())


def place_columns(source: Source, declared: Sequence[Declared]) -> dict[int, Declared]:
    """Where each declared column is in the source. Refuses, naming all that are missing."""
    header = header_of(source)
    positions = {fold(name): position for position, name in enumerate(header)}
    spare = [name for name in header if fold(name) not in {fold(d.column.name) for d in declared}]
    missing = [
        Problem(
            f"it has no column '{name}', which {source.options.declared_in or 'the pipeline'} declares",
            source.origin,
            advice=did_you_mean(name, spare) or "Mend the declaration, or the delivery.",
        )
        for name in (d.column.name for d in declared)
        if fold(name) not in positions
    ]
    if missing:
        raise InputError(*missing)
    return {positions[fold(d.column.name)]: d for d in declared}


class WithUnknowns:
    """A source in which the spellings of a missing value are blank. Letter case does not matter."""

    def __init__(self, source: Source, spellings: Mapping[int, Collection[str]]) -> None:
        self._source = source
        self._spellings = {position: [word.lower() for word in words] for position, words in spellings.items() if words}
        self.origin, self.columns, self.sample = source.origin, source.columns, source.sample
        self.options, self.size = source.options, source.size

    @property
    def position(self) -> int:
        return self._source.position

    def read(self, columns: Sequence[int]) -> Iterator[pa.RecordBatch]:
        import pyarrow as pa
        import pyarrow.compute as pc

        for batch in self._source.read(columns):
            for position in self._spellings.keys() & set(columns):
                name = f"c{position}"
                is_unknown = pc.is_in(pc.utf8_lower(batch[name]), pa.array(self._spellings[position], pa.string()))
                batch = batch.set_column(
                    batch.schema.get_field_index(name), name, pc.if_else(is_unknown, None, batch[name])
                )
            yield batch


class TypedRows:
    """Make one before the source is taken in; read `readings` and `problem` after."""

    def __init__(self, cells: Cells, columns: Mapping[int, Declared]) -> None:
        self.cells, self.columns = cells, columns
        for position, (column, *_) in columns.items():
            cells.use(position, _USES.get(column.type, "length" if column.length else "text"), column.name)

    def reading(self, position: int) -> Reading:
        """The cell in its declared type, and what is wrong with it."""
        cells, column = self.cells, self.columns[position].column
        value, fault = self._converted(position, column)
        if column.required and cells.filled.get(position, cells.rows) < cells.rows:
            fault = coalesce([case((f"NOT {cells.present(position)}", problem(Reason.BLANK, position))), fault])
        return Reading(value, fault)

    @property
    def problem(self) -> str | None:
        """The first thing that is wrong with a whole row. None if nothing is wrong with any."""
        return coalesce((self.reading(position).problem for position in self.columns), "") or None

    def _converted(self, position: int, column: Column) -> Reading:
        cells, sql = self.cells, self.cells.sql
        match column.type:
            case "integer":
                return cells.integer(position)
            case "float":
                number = cells.decimal(position)
                return Reading(sql.cast(number.value, "float"), number.problem)
            case "decimal":
                return self._decimal(position, column)
            case "datetime":
                return cells.moment(position)
            case "date":
                moment = cells.moment(position)
                day = sql.cast(moment.value, "date")
                has_time = case(
                    (f"{moment.value} <> {sql.cast(day, 'datetime')}", problem(Reason.HAS_A_TIME, position))
                )
                return Reading(day, coalesce([moment.problem, has_time]))
            case "boolean":
                return self._boolean(position)
        text = cells.text(position).value
        if column.length and cells.limited(position, column.length, cut=False).problem:
            return Reading(text, case((f"length({text}) > {column.length}", problem(Reason.DOES_NOT_FIT, position))))
        return Reading(text)

    def _decimal(self, position: int, column: Column) -> Reading:
        sql, number = self.cells.sql, self.cells.decimal(position)
        whole = (column.length or 0) - column.scale
        fits = sql.matches(number.value, f"[+-]?0*[0-9]{{0,{whole}}}([.][0-9]{{0,{column.scale}}}0*)?")
        value = case((fits, f"CAST({number.value} AS {sql.column_type(column)})"))
        return Reading(
            value, coalesce([number.problem, case((f"NOT {fits}", problem(Reason.TOO_MANY_DIGITS, position)))])
        )

    def _boolean(self, position: int) -> Reading:
        sql, text, declared = self.cells.sql, self.cells.text(position).value, self.columns[position]

        def among(words: Collection[str]) -> str:
            return f"lower({text}) IN ({', '.join(sql.literal(word.lower()) for word in words)})" if words else "FALSE"

        value = case((among(declared.true_values), "TRUE"), (among(declared.false_values), "FALSE"))
        return Reading(
            value, case((f"{text} IS NOT NULL AND {value} IS NULL", problem(Reason.NOT_YES_OR_NO, position)))
        )
