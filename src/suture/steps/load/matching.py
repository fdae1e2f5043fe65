"""Matches the source's columns to a load's target columns, and notices those that changed since the last run."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from suture.core.errors import PipelineError, Problem, did_you_mean, listed, near_name
from suture.core.schema import Column, Source, bare, fold
from suture.readers.declared_types import (
    Declared,
    header_of,
    is_padding,
    place_columns,
    refuse_repeated_names,
    stored_types,
)
from suture.steps.base import Context
from suture.steps.load.settings import Expression, FieldSettings, LoadSettings
from suture.steps.load_styles import can_hold, type_name
from suture.steps.source_settings import ColumnSettings, parse_type

MAPPING = "mapping"
"""The key of the `TableMapping` in a plan's results."""


@dataclass(frozen=True)
class FieldMapping:
    """How one column of the target is filled."""

    target: str
    target_type: str
    how: Literal["name", "explicit", "recode", "expression", "unmatched", "unfilled"]
    """`unfilled` means left empty on purpose. `unmatched` means that no source column was found."""
    sources: tuple[str, ...] = ()
    """The source's columns that its value comes from."""
    source_type: str | None = None
    expression: str | None = None
    proposal: str | None = None
    """An unused source column with a similar name. It is only suggested, never applied."""
    warning: str | None = None
    description: str | None = None


@dataclass(frozen=True)
class TableMapping:
    source: str
    target: str
    style: str
    key: tuple[str, ...]
    fields: tuple[FieldMapping, ...]
    unused: tuple[str, ...]
    """The source's columns that are neither read nor listed under `ignore:`."""
    filter: str | None = None
    filter_sources: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()

    def table(self) -> list[tuple[str, ...]]:
        """The mapping as a header and rows, for display."""
        rows = [(self.source, "type", self.target, "type", "matched by", "note")]
        for field in self.fields:
            note = field.warning or (f"perhaps from {field.proposal}" if field.proposal else "")
            source = ", ".join(field.sources) or "-"
            rows.append((source, field.source_type or "", field.target, field.target_type, field.how, note))
        return [*rows, *((name, "", "-", "", "unmatched", "") for name in self.unused)]


_Value = TypeVar("_Value")


class MatchedColumn(NamedTuple):
    """A target column that is filled, either from the source column at `position` or by an `expression`."""

    column: Column
    definition: ColumnSettings
    settings: FieldSettings
    position: int | None
    expression: Expression | None
    inputs: Mapping[str, int]
    """The position of each source column that it reads, by the name that it uses for the column."""

    @property
    def is_derived(self) -> bool:
        return self.expression is not None or self.settings.recode is not None


class ByName(dict[str, _Value]):
    """A dict keyed by column name, with a lookup that tolerates other spellings. Do not change it once made."""

    def __init__(self, items: Iterable[tuple[str, _Value]]) -> None:
        super().__init__(items)
        self._exact, self._alike = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
        for name in self:
            self._exact[fold(name)].append(name)
            self._alike[bare(name)].append(name)

    def find(self, name: str, *, exactly: bool = False) -> _Value | None:
        """Finds a name ignoring case or, failing that, spaces and punctuation too. An ambiguous name is refused."""
        matches = self._exact.get(fold(name)) or (None if exactly else self._alike.get(bare(name)))
        if matches and len(matches) > 1:
            advice = "Write the column's exact name, under `map:` if necessary."
            raise PipelineError(Problem(f"'{name}' may be any of the columns {listed(matches)}", advice=advice))
        return self[matches[0]] if matches else None


def _spellings(names: Iterable[str]) -> ByName[str]:
    return ByName((name, name) for name in names)


class Matching:
    def __init__(self, load: LoadSettings, source: Source, context: Context, *, made_it: bool) -> None:
        """`made_it` says that this step created the table, so the pipeline defines its columns, not the database."""
        self._load, self._project = load, context.project
        refuse_repeated_names(source)
        self.declared = place_columns(source, context.roles.declared(*load.source))
        self.stored_types = stored_types(source)
        self.sources = {
            n: self.declared.get(n) or Declared(self.stored_types.get(n, Column(name))._replace(name=name))
            for n, name in enumerate(header_of(source))
            if n in self.declared or not is_padding(source, n)
        }
        self.positions = ByName((declared.column.name, n) for n, declared in self.sources.items())
        self.ignored = {n for name in load.ignore if (n := self.positions.find(name)) is not None}
        self._offered = ByName((name, n) for name, n in self.positions.items() if n not in self.ignored)
        self.filter = Expression(load.filter, context.project) if load.filter else None
        self.filter_inputs = self._inputs(self.filter) if self.filter else {}
        self._stored = ByName((column.name, column) for column in _stored_columns(load.table, context))
        self._is_defined_by_target = bool(self._stored) and not made_it
        self.fields: list[MatchedColumn] = []
        self.unfilled: list[Column] = []
        self.names = self._target_names()
        targets = _spellings(self.names)
        self._definitions = {targets.find(name): definition for name, definition in load.columns.items()}
        self._settings = {self._target(name, targets): settings for name, settings in load.map.items()}
        for name in self.names:
            self._match(name, targets)
        if not self.fields:
            what = f"no column of {load.source} matches one of target.{load.table}"
            advice = f"Pair them, as in `map: {{TARGET: SOURCE}}`. The source has {listed([*self.positions])}."
            raise PipelineError(Problem(what, advice=advice))

    def _target_names(self) -> list[str]:
        load, stored = self._load, _spellings(self._stored)
        names = [*stored] if self._is_defined_by_target else []
        if load.columns or self._is_defined_by_target:
            names += [stored.find(name) or name for name in load.columns]
            return list({fold(name): name for name in names}.values())
        # Use the source's columns in their order, with the new name for any that `map:` renames.
        renamed = {name: self._position(s.origin) for name, s in load.map.items() if s and s.origin}
        mapped = {name: self.positions.find(name) for name in load.map}
        for n, (column, *_) in self.sources.items():
            targets = [name for name in load.map if renamed.get(name, mapped[name]) == n]
            is_taken = any(fold(name) == fold(column.name) for name in load.map)
            names += targets or ([] if n in self.ignored or is_taken else [column.name])
        names = list({fold(name): name for name in (*names, *load.map)}.values())
        exact = {fold(name) for name in names}
        spare = _spellings(name for name in stored if fold(name) not in exact)
        return [spare.find(name) or name for name in names]

    def _target(self, name: str, targets: ByName[str]) -> str:
        if (target := targets.find(name)) is None:
            advice = did_you_mean(name, targets) or "Add it under `columns:`."
            raise PipelineError(Problem(f"target.{self._load.table} has no column '{name}' to map", advice=advice))
        return target

    def _position(self, name: str) -> int:
        if (position := self.positions.find(name)) is None:
            advice = did_you_mean(name, self.positions) or f"Its columns are {listed([*self.positions])}."
            raise PipelineError(Problem(f"{self._load.source} has no column '{name}'", advice=advice))
        return position

    def _inputs(self, expression: Expression) -> dict[str, int]:
        names = [n for n in expression.columns if not expression.has_inner_names or self.positions.find(n) is not None]
        return {name: self._position(name) for name in names}

    def _match(self, name: str, targets: ByName[str]) -> None:
        settings = self._settings.get(name, FieldSettings())
        definition = self._definitions.get(name) or ColumnSettings()
        expression = Expression(settings.sql, self._project) if settings and settings.sql else None
        position = None
        if settings and name in self._settings and not expression:
            position = self._position(settings.origin or name)
        elif settings and not expression:
            position = self._offered.find(name)
            # `dose` and `dose %` are close enough to match, unless each has its own target column.
            if position is not None and targets.find(self.sources[position].column.name) != name:
                position = None
        is_copy = position is not None and settings and settings.recode is None
        origin = self.sources[position].column if is_copy and position is not None else None
        column = self._column(name, definition, settings.type if settings else None, origin)
        if settings and expression:
            self.fields.append(MatchedColumn(column, definition, settings, None, expression, self._inputs(expression)))
        elif settings and position is not None:
            inputs = {self.sources[position].column.name: position}
            self.fields.append(MatchedColumn(column, definition, settings, position, None, inputs))
        else:
            self.unfilled.append(column)

    def _column(self, name: str, definition: ColumnSettings, written: str | None, origin: Column | None) -> Column:
        stored = self._stored.find(name, exactly=True)
        if "type" in definition.model_fields_set or definition.length:
            column = definition.column(name)
        elif written:
            column = parse_type(written)
        else:
            column = (stored if self._is_defined_by_target else None) or origin or stored or Column(name)
        if stored and stored.type == column.type:
            column = column._replace(bits=stored.bits)
            if column.type == "text" and stored.length:
                column = column._replace(length=min(stored.length, column.length or stored.length))
        elif not stored:
            column = column._replace(bits=64)
        required = definition.required or column.required or bool(stored and stored.required)
        return column._replace(name=name, required=required)

    def _named(self, positions: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.sources[n].column.name for n in dict.fromkeys(positions))

    def mapping(self) -> TableMapping:
        load = self._load
        used = {n for field in self.fields for n in field.inputs.values()} | set(self.filter_inputs.values())
        unused = self._named(n for n in self.sources if n not in used | self.ignored)
        described = {field.column.name: self._described(field) for field in self.fields}
        for column in self.unfilled:
            on_purpose = column.name in self._settings
            described[column.name] = FieldMapping(
                column.name,
                type_name(column),
                "unfilled" if on_purpose else "unmatched",
                proposal=None if on_purpose else near_name(column.name, unused),
                warning="required, but nothing fills it" if column.required and not on_purpose else None,
                description=self._definitions.get(column.name, ColumnSettings()).description,
            )
        fields = tuple(described[name] for name in self.names)
        target, filtered_by = f"target.{load.table}", self._named(self.filter_inputs.values())
        ignored = self._named(sorted(self.ignored))
        return TableMapping(
            str(load.source), target, load.style, load.key, fields, unused, load.filter, filtered_by, ignored
        )

    def _described(self, field: MatchedColumn) -> FieldMapping:
        column, settings = field.column, field.settings
        source = None if field.position is None else self.sources[field.position].column
        return FieldMapping(
            column.name,
            type_name(column),
            "expression"
            if settings.sql
            else "recode"
            if field.is_derived
            else "explicit"
            if settings.origin
            else "name",
            self._named(field.inputs.values()),
            source and type_name(source),
            settings.sql,
            warning=_narrowing(source, column) if source and not field.is_derived else None,
            description=field.definition.description,
        )


def _stored_columns(table: str, context: Context) -> Iterator[Column]:
    """The target table's columns, plus the CDM's lengths and required flags, which are not stored in the database."""
    cdm = context.project.cdm.tables.get(table) if context.project.cdm else None
    for column in context.roles.columns("target", table) or ():
        if cdm and (standard := cdm.columns.get(column.name.lower())):
            length = column.length or (standard.length if column.type == standard.type == "text" else None)
            column = column._replace(length=length, required=column.required or standard.required)
        yield column


def _narrowing(source: Column, target: Column) -> str | None:
    if target.type == "text":
        is_wider = target.length and source.type == "text" and (source.length or target.length + 1) > target.length
        return f"wider than {type_name(target)}: longer values are rejected" if is_wider else None
    fits = can_hold(target, source) and target.bits >= source.bits
    if fits or (source.type, target.type) == ("boolean", "integer"):
        return None
    return f"narrows {type_name(source)} to {type_name(target)}: values that do not fit are rejected"


def warnings(mapping: TableMapping, *, with_narrowing: bool) -> Iterator[str]:
    if mapping.unused:
        yield f"These columns of {mapping.source} are not loaded: {listed(mapping.unused)}."
    for field in mapping.fields:
        if field.proposal:
            yield f"Nothing fills '{field.target}'. If '{field.proposal}' should, say so under `map:`."
        if field.warning and (with_narrowing or not field.sources):
            yield f"Column '{field.target}': {field.warning}."


ACCEPT = "To load it anyway, set `changed_columns: accept`."


class SourceChange(NamedTuple):
    table: str
    column: str | None
    """The column's name, or None if the whole table has gone."""
    was: str | None
    now: str | None
    """`was` and `now` are the column's types. Each is None if the column did not exist at that time."""
    reaches: Mapping[str, str] | None = None
    """The target columns that it affects, and how it affects each. None if that is unknown."""

    @property
    def words(self) -> str:
        name = ".".join(filter(None, [self.table, self.column]))
        if self.was and self.now:
            return f"{name} has changed from {self.was} to {self.now}"
        return f"{name} {'has gone' if self.was else 'is new'}"


def delivered_types(source: Source) -> dict[str, str]:
    """Each column's type in the source itself, before any declared type is applied."""
    types, named = stored_types(source), enumerate(header_of(source))
    return {name: type_name(types.get(n, Column(""))) for n, name in named if not is_padding(source, n)}


def differences(
    before: Mapping[str, str], now: Mapping[str, str], plain: Callable[[str], str] = fold
) -> Iterator[tuple[str, str | None, str | None]]:
    """Yields each column that is new, gone or of another type, with its type before and now."""
    old, new = ({plain(name): kind for name, kind in types.items()} for types in (before, now))
    yield from ((name, old.get(plain(name)), kind) for name, kind in now.items() if old.get(plain(name)) != kind)
    yield from ((name, kind, None) for name, kind in before.items() if plain(name) not in new)


def layout(load: LoadSettings, matching: Matching) -> dict[str, Any]:
    """The source's column types and the columns that they fill. This is stored, to compare the next run with."""
    types = {name: type_name(matching.stored_types.get(n, Column(""))) for name, n in matching.positions.items()}
    fills = {f.column.name: matching.sources[f.position].column.name for f in matching.fields if f.position is not None}
    return {"from": str(load.source), "types": types, "fills": fills}


def unhandled_changes(load: LoadSettings, matching: Matching, last: Mapping[str, Any] | None) -> Iterator[Problem]:
    """Yields the changes to the source's columns since the last run that the pipeline does not already handle."""
    is_rebuilt_whole = load.source.role == "target" and load.style == "replace"
    if not last or last["from"] != str(load.source) or is_rebuilt_whole:
        return
    changed = {name: was for name, was, now in differences(last["types"], layout(load, matching)["types"], bare) if now}
    named = {n for f in matching.fields if f.settings.model_fields_set for n in f.inputs.values()}
    defined = {bare(name) for name in load.columns}
    used = {n for field in matching.fields for n in field.inputs.values()}
    for n, (column, *_) in matching.sources.items():
        was = changed.get(column.name)
        if column.name not in changed or n in matching.declared or n in matching.ignored:
            continue
        if was is None and n not in named and bare(column.name) not in defined:
            advice = f"Declare it under `sources:` or `columns:`, or list it under `ignore:`. {ACCEPT}"
            yield Problem(f"{load.source} has a new column '{column.name}'", advice=advice)
        elif was and n in used:
            what = f"the column '{column.name}' of {load.source} was {was}, and is now {type_name(column)}"
            yield Problem(what, advice=f"Declare its type under `sources:`. {ACCEPT}")
    present = {bare(name) for name in (*matching.positions, *load.ignore)}
    filled = {bare(field.column.name) for field in matching.fields}
    for target, name in last["fills"].items():
        if bare(name) not in present and bare(target) not in filled:
            advice = f"Fix the source, fill '{target}' under `map:`, or list it under `ignore:`. {ACCEPT}"
            yield Problem(f"{load.source} no longer has the column '{name}'", advice=advice)
