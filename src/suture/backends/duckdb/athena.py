"""Loads ATHENA's text files into a DuckDB file, and reads the concepts' names and relatives for the search index."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from glob import escape
from pathlib import Path

import duckdb

from suture.backends.duckdb.connection import PUBLISHING, SQL, Connection, memory_setting, translating
from suture.backends.duckdb.file_table import reading
from suture.core.cdm import Table
from suture.core.errors import InputError, Problem
from suture.core.limits import resources
from suture.core.schema import Column
from suture.core.threads import repeating

FORMAT = 1
_RECORD = "_suture.vocabulary_load"


class VocabularyWriter:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def create(self, table: Table, not_null: Callable[[Column], bool]) -> None:
        columns = (f"{c.name} {SQL.types[c.type]}{' NOT NULL' * not_null(c)}" for c in table.columns.values())
        self._connection.execute(f"CREATE OR REPLACE TABLE {table.name} ({', '.join(columns)})")

    def insert(
        self,
        table: str,
        file: Path,
        columns: Sequence[Column],
        date_format: str,
        has_points: bool,
        show: Callable[[float], None] | None,
    ) -> int | None:
        """Adds the file's rows and returns how many, or None if the engine refuses a line."""
        # The engine would round an id that a spreadsheet wrote as 4.5E+07. Checking costs a tenth of the time.
        checked = {column.name for column in columns if has_points and column.type == "integer"}
        whole = "CAST(CASE WHEN contains({0}, '.') THEN '.' ELSE {0} END AS BIGINT) AS {0}"
        types = ", ".join(f"{c.name}: '{SQL.types['text' if c.name in checked else c.type]}'" for c in columns)
        cells = ", ".join(whole.format(c.name) if c.name in checked else c.name for c in columns)
        # ATHENA quotes nothing, and the sniffer would take a name's quote for the start of a quoted field.
        rows = (
            f"read_csv({SQL.literal(escape(str(file.absolute())))}, auto_detect=false, header=true, delim='\t', "
            f"quote='', escape='', compression='none', hive_partitioning=false, dateformat='{date_format}', "
            f"columns={{{types}}})"
        )
        try:
            with repeating(lambda: show and show(max(self._connection.query_progress(), 0) / 100), 0.2):
                return self.number(f"INSERT INTO {table} BY NAME SELECT {cells} FROM {rows}")
        except (duckdb.ConversionException, duckdb.InvalidInputException, duckdb.ConstraintException):
            return None

    def number(self, statement: str) -> int:
        return int(self._connection.execute(statement).fetchall()[0][0])

    def value(self, query: str) -> str | None:
        return next((str(row[0]) for row in self._connection.execute(query).fetchall() if row[0] is not None), None)

    def drop(self, table: str) -> None:
        self._connection.execute(f"DROP TABLE {table}")

    def sign(self, rows: Mapping[str, int]) -> None:
        """Records what was loaded, so that a later load knows that it may replace the file."""
        values = ", ".join(f"({FORMAT}, '{table}', {count}::BIGINT)" for table, count in rows.items())
        self._connection.execute(
            f"CREATE SCHEMA _suture; CREATE TABLE {_RECORD} AS FROM (VALUES {values}) t(format, name, rows); CHECKPOINT"
        )


@contextmanager
def writing_vocabulary(file: Path) -> Iterator[VocabularyWriter]:
    with translating(), duckdb.connect(file, config=PUBLISHING | memory_setting()) as connection:
        connection.execute("SET enable_progress_bar=true; SET enable_progress_bar_print=false")
        connection.execute("SET progress_bar_time=0")
        yield VocabularyWriter(connection)


def changes_since_load(file: Path) -> list[str] | None:
    """Lists the tables added or resized since the file was loaded. Returns None if no load made the file."""
    with reading(file) as connection:
        tables = connection.execute("SELECT table_schema, table_name FROM information_schema.tables").fetchall()
        if tuple(_RECORD.split(".")) not in tables:
            return None
        loaded = dict(connection.execute(f"SELECT name, rows FROM {_RECORD}").fetchall())
        return [
            name
            for schema, name in tables
            if f"{schema}.{name}" != _RECORD
            and (
                schema != "main"
                or name not in loaded
                or connection.execute(f"SELECT count(*) FROM {SQL.quote(name)}").fetchall() != [(loaded[name],)]
            )
        ]


# With the index writer's memory, this keeps a build under 4 GB.
_MEMORY = 1_500_000_000
_BATCH_ROWS = 20_000

_OPTIONAL = {
    "concept_synonym": "(SELECT 0 AS concept_id, '' AS concept_synonym_name LIMIT 0)",
    "concept_relationship": (
        "(SELECT 0 AS concept_id_1, 0 AS concept_id_2, '' AS relationship_id, '' AS invalid_reason LIMIT 0)"
    ),
    "concept_ancestor": (
        "(SELECT 0 AS ancestor_concept_id, 0 AS descendant_concept_id, 0 AS min_levels_of_separation LIMIT 0)"
    ),
}
_CONCEPTS = """
CREATE TEMP VIEW concepts AS
SELECT CAST(concept_id AS BIGINT) AS id, coalesce(concept_name, '') AS name, coalesce(domain_id, '') AS domain,
    coalesce(vocabulary_id, '') AS vocabulary, coalesce(concept_class_id, '') AS class,
    nullif(standard_concept, '') AS standard, coalesce(CAST(concept_code AS VARCHAR), '') AS code,
    nullif(CAST(invalid_reason AS VARCHAR), '') AS invalid,
    coalesce(standard = 'S', false) AND invalid IS NULL AS usable
FROM concept
"""
# Joined texts cannot spill to disk, so with little memory the concepts are taken in several parts.
_BYTES_FOR_TARGETS = 200
_TARGETS = """
SELECT CAST(concept_id_1 AS BIGINT) AS id, string_agg(t.id, ' ') AS target_ids,
    string_agg(concat('to-domain:', lower(t.domain), '\tto-vocabulary:', lower(t.vocabulary),
        '\tto-class:', lower(t.class)), '\t') AS target_tags
FROM {concept_relationship} r JOIN concepts t ON t.id = CAST(concept_id_2 AS BIGINT) AND t.usable
WHERE relationship_id = 'Maps to' AND concept_id_1 <> concept_id_2
    AND coalesce(CAST(r.invalid_reason AS VARCHAR), '') = '' AND hash(concept_id_1) % {parts} = {part}
GROUP BY 1
"""
# Sorting makes the index the same on every machine, and so also the choice among equally good names.
_DOCUMENTS = """
WITH names AS (
    SELECT *, NULL AS synonym FROM concepts
    UNION ALL
    SELECT c.*, concept_synonym_name FROM {concept_synonym} s JOIN concepts c ON c.id = CAST(s.concept_id AS BIGINT)
    WHERE lower(concept_synonym_name) <> lower(name)
)
SELECT json_object(
    'text', coalesce(synonym, name),
    'tags', concat_ws('\t', 'domain:' || lower(domain), 'vocabulary:' || lower(vocabulary), 'class:' || lower(class),
        CASE WHEN synonym IS NULL
            THEN concat('id:', id, '\tcode:', regexp_replace(lower(code), {code_noise}, '', 'g')) END,
        CASE WHEN usable
            THEN concat('to-domain:', lower(domain), '\tto-vocabulary:', lower(vocabulary), '\tto-class:', lower(class))
            ELSE target_tags END,
        CASE WHEN usable OR target_tags IS NOT NULL THEN 'to-standard' END,
        CASE WHEN usable AND vocabulary <> 'RxNorm Extension' OR usable AND class = 'Ingredient' THEN 'core' END),
    'entry', to_base64(encode(CAST(json_array(id, name, domain, vocabulary, class, standard, code, invalid,
        CASE WHEN NOT usable THEN target_ids END, synonym) AS VARCHAR))))
FROM (SELECT * FROM names LEFT JOIN targets USING (id) ORDER BY id, synonym NULLS FIRST)
"""
# Only standard concepts are in concept_ancestor, so `Is a` adds the hierarchies of others, such as ICD's.
# They are found in separate statements, because one would hold the memory for its joins, its sort and the file at once.
_LINKS = """
CREATE TEMP TABLE links AS
SELECT CAST(ancestor_concept_id AS BIGINT) AS parent, CAST(descendant_concept_id AS BIGINT) AS child
FROM {concept_ancestor} a WHERE CAST(min_levels_of_separation AS BIGINT) = 1
UNION
SELECT CAST(concept_id_2 AS BIGINT), CAST(concept_id_1 AS BIGINT) FROM {concept_relationship} r
WHERE relationship_id = 'Is a' AND coalesce(CAST(r.invalid_reason AS VARCHAR), '') = '';
CREATE TEMP TABLE known AS
FROM links SEMI JOIN concepts p ON p.id = parent SEMI JOIN concepts c ON c.id = child WHERE parent <> child;
DROP TABLE links
"""
# Sorting by id lets a reader skip nearly all of the file.
_RELATIVES = """
SELECT child AS id, parent FROM known
UNION ALL BY NAME SELECT parent AS id, child FROM known
UNION ALL BY NAME SELECT CAST(concept_id AS BIGINT) AS id, concept_synonym_name AS synonym FROM {concept_synonym} s
ORDER BY id
"""


@contextmanager
def _indexing(file: Path, scratch: Path) -> Iterator[tuple[Connection, dict[str, str]]]:
    """Yields a connection that has the view `concepts`, and SQL for each table that a vocabulary may lack."""
    with reading(file) as connection:
        tables = {name.lower() for (name,) in connection.execute("SHOW TABLES").fetchall()}
        if "concept" not in tables:
            advice = "Give a file that `suture vocab load` made, or an ATHENA zip or folder."
            raise InputError(Problem("it has no concept table", str(file), advice=advice))
        memory = _indexing_memory()
        connection.execute(f"SET memory_limit='{memory}B'; SET temp_directory={SQL.literal(str(scratch / 'spill'))}")
        connection.execute(f"SET enable_progress_bar=false; {_CONCEPTS}")
        yield connection, {table: table if table in tables else empty for table, empty in _OPTIONAL.items()}


def name_documents(file: Path, scratch: Path, code_noise: str) -> Iterator[tuple[list[str], float]]:
    """Yields batches of JSON documents, each with the fraction of the work that is done."""
    with _indexing(file, scratch) as (connection, names):
        parts = 1 + _count(connection, "concept") * _BYTES_FOR_TARGETS // _indexing_memory()
        for part in range(parts):
            into = "INSERT INTO targets" if part else "CREATE TEMP TABLE targets AS"
            connection.execute(into + _TARGETS.format(parts=parts, part=part, **names))
        total, done = _count(connection, "concept") + _count(connection, names["concept_synonym"]), 0
        query = _DOCUMENTS.format(code_noise=SQL.literal(code_noise), **names)
        for batch in connection.sql(query).to_arrow_reader(_BATCH_ROWS):
            done += len(batch)
            yield batch[0].to_pylist(), done / total


def write_relatives(file: Path, scratch: Path, output: Path) -> None:
    """Writes a Parquet file with a row for each parent, child and synonym of each concept."""
    with _indexing(file, scratch) as (connection, names):
        connection.execute(_LINKS.format(**names))
        connection.execute(f"CREATE TEMP TABLE relatives AS {_RELATIVES.format(**names)}")
        connection.execute(f"COPY relatives TO {SQL.literal(str(output))} (FORMAT parquet)")


def read_relatives(file: Path, concept_id: int) -> tuple[list[int], list[int], list[str]]:
    """Returns a concept's parents, children and synonyms from the file that `write_relatives` made."""
    lists = (f"list(DISTINCT {name}) FILTER ({name} IS NOT NULL)" for name in ("parent", "child", "synonym"))
    rows = f"read_parquet({SQL.literal(escape(str(file)))}, hive_partitioning=false) WHERE id = {concept_id:d}"
    with translating(), duckdb.connect(config=memory_setting(is_beside_engine=True)) as connection:
        parents, children, synonyms = connection.execute(f"SELECT {', '.join(lists)} FROM {rows}").fetchall()[0]
    return sorted(parents or ()), sorted(children or ()), synonyms or []


def _indexing_memory() -> int:
    return min(_MEMORY, limit // 3) if (limit := resources().memory) else _MEMORY


def _count(connection: Connection, table: str) -> int:
    return int(connection.execute(f"SELECT count(*) FROM {table}").fetchall()[0][0])
