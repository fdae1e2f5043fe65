"""What each distinct code, value and unit of the events means. Events are joined to this once, at the end."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from suture.cdm import Table
from suture.plan import Load, Operation, Plan, Report, Stage
from suture.schema import Column
from suture.sql import case, union_all
from suture.steps.base import Context
from suture.steps.standard.declaration import Declaration
from suture.steps.standard.domains import among, table_of
from suture.steps.standard.lookup import MAPS_TO, TO_OPERATOR, TO_TYPE, TO_UNIT, TO_VALUE, look_up

CODE, VALUE, UNIT = range(3)
UNMAPPED = (
    *(Column("source"), Column("column"), Column("value"), Column("rows", "integer")),
    *(Column("vocabulary"), Column("label"), Column("source_concept_id", "integer"), Column("reason")),
)
_TRIED = (Column("kind", "integer"), Column("preference", "integer"), Column("vocabulary_id"))
_BESIDE = {
    "value_as_concept_id": TO_VALUE,
    "unit_concept_id": TO_UNIT,
    "operator_concept_id": TO_OPERATOR,
    "type_concept_id": TO_TYPE,
}


class Coding(NamedTuple):
    """A column of the events that is looked up. Its parts are SQL."""

    column: str
    """As the declaration spells it."""
    code: str
    vocabularies: Sequence[str]
    """To try in order. With none, `vocabulary` names each row's."""
    vocabulary: str = "''"
    label: str | None = None
    may_be_plain: str = "FALSE"
    """Whether the cell makes sense without a concept, as a number does."""


class Meanings:
    """`plan` makes `records`, with a row for each record that a code gives, and `terms`, with one for each cell."""

    def __init__(self, context: Context, declared: Declaration, tables: Mapping[str, Table]) -> None:
        self._context, self._declared, self._tables = context, declared, tables
        self._cells, self._asked = context.names("cells"), context.names("asked")
        self.records, self.terms = context.names("records"), context.names("terms")
        self._lookup = look_up(context, self._asked)

    def plan(self, events: str, codings: Mapping[int, Coding]) -> Plan:
        sql, tried = self._context.sql, self._context.names("tried")
        counts = [
            f"""
            SELECT {kind} AS kind, code, system, min(label) AS label, min(is_plain) AS is_plain, count(*) AS events
            FROM (
                SELECT coalesce({c.code}, '') AS code, {c.vocabulary} AS system,
                    {sql.bytewise(c.label or sql.null("text"))} AS label,
                    {case((c.may_be_plain, 1), otherwise=0)} AS is_plain
                FROM {events} e WHERE {"TRUE" if kind == CODE else f"{c.code} IS NOT NULL"}
            ) e GROUP BY code, system"""
            for kind, c in codings.items()
        ]
        rows = [(kind, n, name) for kind, c in codings.items() for n, name in enumerate(c.vocabularies or [""])]
        asked = f"""
            SELECT c.n AS code_key, c.code, t.preference,
                coalesce(nullif(t.vocabulary_id, ''), c.system) AS vocabulary_id
            FROM {self._cells} c JOIN {tried} t ON t.kind = c.kind"""
        plan: list[Operation] = [
            Load(tried, _TRIED, rows),
            Stage(self._cells, sql.numbered(union_all(counts), ["kind", "code", "system"])),
            Stage(self._asked, asked),
            *self._lookup.plan,
            Stage(self.terms, self._terms()),
            Stage(self.records, self._records()),
        ]
        return plan

    def _terms(self) -> str:
        """`concept_id` is for a value or unit, which has room for one; `reason` says why a cell has none."""
        counted = f"""
            SELECT code_key, min(nullif(concept_id, 0)) AS concept_id, count(nullif(concept_id, 0)) AS concepts
            FROM {self._lookup.targets} WHERE relationship_id = {MAPS_TO} GROUP BY code_key"""
        reason = case(
            (f"t.concepts = 1 OR (t.concepts > 1 AND c.kind = {CODE}) OR c.is_plain = 1", "NULL"),
            ("t.concepts > 1", "'maps to several concepts'"),
            ("t.concepts = 0", "'its target is not a valid standard concept'"),
            ("s.code_key IS NOT NULL", "'has no mapping'"),
            ("c.code = ''", "'blank'"),
            otherwise="'not in the vocabulary'",
        )
        return f"""
            SELECT c.n AS code_key, c.kind, c.code, c.system, c.label, c.events, {reason} AS reason,
                coalesce(s.vocabulary_id, a.vocabulary_id) AS vocabulary_id, s.source_domain_id,
                coalesce(s.source_concept_id, 0) AS source_concept_id,
                {case(("t.concepts = 1", "t.concept_id"), ("c.is_plain = 0", 0))} AS concept_id
            FROM {self._cells} c JOIN {self._asked} a ON a.code_key = c.n AND a.preference = 0
            LEFT JOIN {self._lookup.sources} s ON s.code_key = c.n LEFT JOIN ({counted}) t ON t.code_key = c.n"""

    def _routed(self) -> str:
        """Each code's targets and their tables. `held_id` is a target that `as_values` made an observation's value."""
        sql, declared = self._context.sql, self._declared
        wrapped = [(f"domain_id = {sql.literal(domain)}", concept) for domain, concept in declared.as_values.items()]
        holder = case(*wrapped) if wrapped else sql.null("integer")
        targets = f"""
            SELECT c.*, coalesce(t.concept_id, 0) AS target_id, coalesce(t.domain_id, c.source_domain_id) AS domain_id
            FROM {self.terms} c LEFT JOIN {self._lookup.targets} t
                ON t.code_key = c.code_key AND t.relationship_id = {MAPS_TO} AND t.concept_id <> 0
            WHERE c.kind = {CODE}"""
        table = table_of("domain_id", declared.default_table, self._tables)
        return f"""
            SELECT code_key, code, system, events, source_concept_id, coalesce({holder}, target_id) AS concept_id,
                {case((f"{holder} IS NOT NULL", "target_id"))} AS held_id,
                {case((f"{holder} IS NOT NULL", "'observation'"), otherwise=table)} AS table_name
            FROM ({targets}) t"""

    def _records(self) -> str:
        """Nothing says which of several targets a value, unit or operator goes with, so it needs exactly one that
        has a column for it. That target then gives a record for each value."""
        counts, joins, values, unpaired = [], [], [], []
        for column, relationship in _BESIDE.items():
            has_room = among("table_name", [name for name, t in self._tables.items() if column in t.columns])
            has_room += " AND held_id IS NULL" if relationship == TO_VALUE else ""
            rooms = f"count({case((has_room, 1))}) OVER (PARTITION BY code_key)"
            if relationship == TO_TYPE:
                has_room, rooms = "TRUE", "1"
            counts.append(f"{rooms} AS rooms_for_{column}")
            beside = f"""
                SELECT code_key, concept_id, count(*) OVER (PARTITION BY code_key) AS choices
                FROM {self._lookup.targets} WHERE relationship_id = {relationship}"""
            fits = f"rooms_for_{column} = 1" + ("" if relationship == TO_VALUE else " AND {0}.choices = 1")
            pairs = f"{column}.code_key = r.code_key AND {fits.format(column)} AND {has_room}"
            joins.append(f"LEFT JOIN ({beside}) {column} ON {pairs}")
            counted = f"SELECT DISTINCT code_key, choices FROM ({beside}) b"
            joins.append(f"LEFT JOIN ({counted}) all_{column} ON all_{column}.code_key = r.code_key")
            unpaired.append(f"(all_{column}.choices IS NOT NULL AND NOT ({fits.format(f'all_{column}')}))")
            held = "r.held_id" if relationship == TO_VALUE else "NULL"
            values.append(f"coalesce({held}, {column}.concept_id) AS {column}")
        return f"""
            SELECT r.code_key, r.code, r.system, r.events, r.table_name, r.concept_id, r.source_concept_id,
                {", ".join(values)}, {" OR ".join(unpaired)} AS is_unpaired
            FROM (SELECT r.*, {", ".join(counts)} FROM ({self._routed()}) r) r {" ".join(joins)}"""

    def reports(self, source: str, codings: Mapping[int, Coding]) -> Plan:
        """The lists to take to the mapping tools, commonest first."""
        sql = self._context.sql
        column = case(*((f"kind = {kind}", sql.literal(coding.column)) for kind, coding in codings.items()))
        order = f"events DESC, kind, {sql.bytewise('code')} NULLS LAST, {sql.bytewise('system')} NULLS LAST"

        def listed(reason: str, where: str) -> str:
            values = (
                sql.literal(source),
                column,
                "code",
                "events",
                "vocabulary_id",
                "label",
                "source_concept_id",
                reason,
            )
            named = ", ".join(f"{value} AS {sql.quote(c.name)}" for value, c in zip(values, UNMAPPED, strict=True))
            return f"SELECT {named} FROM {self.terms} t WHERE {where} ORDER BY {order}"

        unpaired = f"code_key IN (SELECT code_key FROM {self.records} WHERE is_unpaired)"
        why = "'its value, unit, operator or type fits no one target'"
        return [
            Report("unmapped", listed("reason", "t.reason IS NOT NULL"), UNMAPPED),
            Report("unpaired", listed(why, unpaired), UNMAPPED),
        ]
