"""Builds the SQL that loads approved mappings. It can be shared: it names only roles, and has no row counts."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from textwrap import dedent
from typing import Literal, NamedTuple, cast, get_args

from suture.core import limits
from suture.core.sql import Dialect
from suture.mappings.model import Code, Key, Rule
from suture.readers.text import read_text
from suture.steps.site_mappings import LISTED_MAPPINGS, MAPPINGS_SCRIPT, ApprovedValue

Form = Literal["both", "concepts", "source-to-concept-map"]

CHUNK_ROWS = 1_000
NAME_WIDTH = 255
_COLUMNS = "source_vocabulary, source_code, label, source_domain, local_id, relationship, target_id"
_RULES_COLUMNS = "source_column, source_code, relationship, target_id, target_domain"
_VALIDITY = "DATE '1970-01-01', DATE '2099-12-31'"
_CLASH = "A local concept id in mappings/concept_ids.jsonl belongs to another concept here: "
_SETTINGS = re.compile(r"^-- Options: --as (\S+) --rule (\S+)( --all-codes)?$", re.MULTILINE)


class ScriptSettings(NamedTuple):
    form: Form = "both"
    rule: Rule = "any"
    all_codes: bool = False


def read_script(folder: Path) -> str | None:
    """Reads the script, if any. Line ends are normalised, so that a change to them by git is not taken for an edit."""
    file = folder / MAPPINGS_SCRIPT
    return read_text(file, limits.SCRIPT_BYTES).replace("\r\n", "\n") if file.exists() else None


def settings_of(script: str | None) -> ScriptSettings:
    """Returns the options that a script was generated with, or the defaults if there is no script."""
    match = _SETTINGS.search(script or "")
    if match and match[1] in get_args(Form) and match[2] in get_args(Rule):
        return ScriptSettings(cast(Form, match[1]), cast(Rule, match[2]), bool(match[3]))
    return ScriptSettings()


def rule_of_runs(folder: Path) -> Rule:
    """Returns what a run counts as approved."""
    return settings_of(read_script(folder)).rule


def script_body(sql: Dialect, codes: Sequence[Code], ids: Mapping[Key, int], form: Form, rule: Rule) -> str:
    rows = [row for code in codes for row in _rows(sql, code, ids[code.key], rule)]
    if not rows:
        return "-- No mapping is approved yet.\nCREATE TEMPORARY VIEW suture_listed AS SELECT 1 AS n WHERE FALSE;\n"
    statements = [*_listed(sql, rows), _resolved(sql)]
    if form != "source-to-concept-map":
        statements += [_guard(sql), *_concepts(), *_relationships(sql)]
    if form != "concepts":
        statements.append(_source_to_concept_map(with_local_ids=form == "both"))
    return ";\n\n".join(statements) + ";\n"


def lists_for_rules(codes: Sequence[Code], columns: Collection[str], rule: Rule) -> str:
    """Returns the statements from which rules steps read the mappings of these columns, given as `table.column`."""
    rows = [
        ApprovedValue(code.vocabulary.lower(), code.code, *mapping.target, mapping.domain_id).row
        for code in codes
        if code.vocabulary.lower() in columns
        for mapping in code.approved(rule)
    ]
    return "".join(
        f"\n-- Rules steps add these to their rules.\nCREATE TEMPORARY VIEW suture_for_rules_{n} AS {values};\n"
        for n, values in enumerate(_in_chunks(rows, _RULES_COLUMNS), 1)
    )


def _in_chunks(rows: Sequence[str], columns: str) -> list[str]:
    chunks = (",\n    ".join(rows[start : start + CHUNK_ROWS]) for start in range(0, len(rows), CHUNK_ROWS))
    return [f"SELECT * FROM (VALUES\n    {chunk}\n) AS m ({columns})" for chunk in chunks]


def _text(sql: Dialect, text: str) -> str:
    """Returns a text literal. A carriage return becomes chr(13), because reading a script normalises line ends."""
    return " || chr(13) || ".join(map(sql.literal, text.split("\r")))


def _rows(sql: Dialect, code: Code, local_id: int, rule: Rule) -> Iterator[str]:
    label = " ".join((code.label or code.code).split())[:NAME_WIDTH]
    start = ", ".join(_text(sql, text) for text in (*code.key, label, code.domain or ""))
    targets = sorted(mapping.target for mapping in code.approved(rule))
    if not any(relationship == "Maps to" for relationship, _ in targets):
        targets.insert(0, ("Maps to", 0))
    for relationship, concept_id in targets:
        yield f"({start}, {local_id}, '{relationship}', {concept_id})"


def _tidy(statement: str) -> str:
    return dedent(statement).strip()


def _listed(sql: Dialect, rows: Sequence[str]) -> list[str]:
    """Returns statements that list the rows. A long list goes into tables, as a view is planned again at each use."""
    chunks = _in_chunks(rows, _COLUMNS)
    kind = sql.temporary if len(chunks) > 1 else "VIEW"
    parts = [f"CREATE TEMPORARY {kind} {LISTED_MAPPINGS}_{n} AS {chunk}" for n, chunk in enumerate(chunks, 1)]
    whole = "\nUNION ALL ".join(f"SELECT * FROM {LISTED_MAPPINGS}_{n}" for n in range(1, len(chunks) + 1))
    return [*parts, f"CREATE TEMPORARY VIEW suture_listed AS\n{whole}"]


def _is_valid(sql: Dialect, alias: str) -> str:
    return f"coalesce({sql.cast(f'{alias}.invalid_reason', 'text')}, '') = ''"


def _resolved(sql: Dialect) -> str:
    known, target = sql.cast("c.concept_id", "integer"), sql.cast("t.concept_id", "integer")
    return _tidy(f"""
        -- A code that the vocabulary knows keeps its concept. A target that is not valid and standard there becomes 0.
        CREATE TEMPORARY {sql.temporary} suture_mappings AS
        SELECT m.source_vocabulary, m.source_code, m.label, m.local_id, k.known_id, m.relationship,
            coalesce({target}, 0) AS target_id, coalesce(t.vocabulary_id, 'None') AS target_vocabulary,
            coalesce(
                min(CASE WHEN m.relationship = 'Maps to' THEN t.domain_id END) OVER (PARTITION BY m.local_id),
                nullif(m.source_domain, '')
            ) AS source_domain
        FROM suture_listed m
        LEFT JOIN vocab.concept t ON {target} = m.target_id AND t.standard_concept = 'S' AND {_is_valid(sql, "t")}
        LEFT JOIN (
            SELECT l.local_id, coalesce(min(CASE WHEN {_is_valid(sql, "c")} THEN {known} END), min({known})) AS known_id
            FROM vocab.concept c JOIN suture_listed l
                ON l.source_code = c.concept_code AND lower(l.source_vocabulary) = lower(c.vocabulary_id)
            GROUP BY l.local_id
        ) k ON k.local_id = m.local_id""")


def _guard(sql: Dialect) -> str:
    message = f"{sql.literal(_CLASH)} || {sql.cast('m.local_id', 'text')}"
    columns = f"{sql.cast('concept_id', 'integer')} AS concept_id, vocabulary_id, concept_code"
    # Create a table or run a bare SELECT. A view would never be read, so the check would never fail.
    keeping = "CREATE TEMPORARY TABLE suture_clashes AS" if sql.temporary == "TABLE" else ""
    return _tidy(f"""
        {keeping}
        SELECT {sql.failure.format(message)} AS clash
        FROM suture_mappings m JOIN (
            SELECT {columns} FROM vocab.concept
            UNION ALL SELECT {columns} FROM target.concept
        ) c ON c.concept_id = m.local_id
        WHERE m.known_id IS NULL
            AND (c.concept_code <> m.source_code OR lower(c.vocabulary_id) <> lower(m.source_vocabulary))""")


def _concepts() -> list[str]:
    vocabularies = """
        INSERT INTO target.vocabulary (
            vocabulary_id, vocabulary_name, vocabulary_reference, vocabulary_concept_id
        )
        SELECT m.source_vocabulary, m.source_vocabulary, 'Local codes', 0
        FROM (SELECT DISTINCT source_vocabulary FROM suture_mappings) m
        WHERE NOT EXISTS (SELECT 1 FROM vocab.concept c WHERE c.vocabulary_id = m.source_vocabulary)
            AND NOT EXISTS (SELECT 1 FROM target.vocabulary v WHERE v.vocabulary_id = m.source_vocabulary)"""
    concepts = f"""
        -- A concept's domain decides its rows' table, so a code with no target and no domain gets no concept.
        INSERT INTO target.concept (
            concept_id, concept_name, domain_id, vocabulary_id, concept_class_id, concept_code,
            valid_start_date, valid_end_date
        )
        SELECT DISTINCT m.local_id, m.label, m.source_domain, m.source_vocabulary, 'Undefined', m.source_code,
            {_VALIDITY}
        FROM suture_mappings m
        WHERE m.known_id IS NULL AND m.source_domain IS NOT NULL
            AND NOT EXISTS (SELECT 1 FROM target.concept c WHERE c.concept_id = m.local_id)"""
    return [_tidy(vocabularies), _tidy(concepts)]


def _relationships(sql: Dialect) -> list[str]:
    columns = "concept_id_1, concept_id_2, relationship_id, valid_start_date, valid_end_date"
    is_new = """NOT EXISTS (
            SELECT 1 FROM target.concept_relationship t
            WHERE t.concept_id_1 = r.id_1 AND t.concept_id_2 = r.id_2 AND t.relationship_id = r.relationship
        )"""
    added = f"""
        INSERT INTO target.concept_relationship ({columns})
        SELECT r.id_1, r.id_2, r.relationship, {_VALIDITY}
        FROM (
            SELECT coalesce(known_id, local_id) AS id_1, target_id AS id_2, relationship FROM suture_mappings
            WHERE target_id <> 0 AND (known_id IS NOT NULL OR source_domain IS NOT NULL)
            UNION ALL
            SELECT target_id, coalesce(known_id, local_id), 'Mapped from' FROM suture_mappings
            WHERE target_id <> 0 AND relationship = 'Maps to'
        ) r
        WHERE {is_new}"""
    start, end = (sql.cast(f"v.concept_id_{n}", "integer") for n in (1, 2))
    replaced = f"""
        -- The vocabulary's mappings of a remapped code are withdrawn, or a later copy of them would double its rows.
        INSERT INTO target.concept_relationship ({columns}, invalid_reason)
        SELECT r.id_1, r.id_2, r.relationship, DATE '1970-01-01', DATE '1970-01-01', 'D'
        FROM (
            SELECT DISTINCT {start} AS id_1, {end} AS id_2, v.relationship_id AS relationship
            FROM vocab.concept_relationship v JOIN suture_mappings m ON m.known_id = {start}
            WHERE m.target_id <> 0 AND v.relationship_id LIKE 'Maps to%' AND {_is_valid(sql, "v")}
                AND m.relationship IN ('Maps to', v.relationship_id)
        ) r
        WHERE {is_new}"""
    return [_tidy(added), _tidy(replaced)]


def _source_to_concept_map(*, with_local_ids: bool) -> str:
    local = "CASE WHEN m.source_domain IS NOT NULL THEN m.local_id END, " if with_local_ids else ""
    return _tidy(f"""
        INSERT INTO target.source_to_concept_map (
            source_code, source_concept_id, source_vocabulary_id, source_code_description,
            target_concept_id, target_vocabulary_id, valid_start_date, valid_end_date
        )
        SELECT m.source_code, coalesce(m.known_id, {local}0), m.source_vocabulary, m.label,
            m.target_id, m.target_vocabulary, {_VALIDITY}
        FROM (
            SELECT s.*, row_number() OVER (PARTITION BY local_id ORDER BY target_id DESC) AS place
            FROM suture_mappings s WHERE relationship = 'Maps to'
        ) m
        WHERE (m.target_id <> 0 OR m.place = 1) AND NOT EXISTS (
            SELECT 1 FROM target.source_to_concept_map t
            WHERE t.source_vocabulary_id = m.source_vocabulary AND t.source_code = m.source_code
                AND t.target_concept_id = m.target_id
        )""")
