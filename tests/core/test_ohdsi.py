"""The markup of OHDSI SQL, the lines of its translation, and what is refused. Values are tested in tests/backends."""

import random
import re
from contextlib import suppress

import pytest

from suture.backends.postgres.dialect import PostgresDialect
from suture.core.errors import ScriptError
from suture.core.sql import Dialect
from suture.core.sql.ohdsi import translate

each_dialect = pytest.mark.parametrize("dialect", [Dialect(), PostgresDialect()], ids=lambda dialect: dialect.name)
SCRIPT = """{DEFAULT @cdm = target}
{DEFAULT @recent =
  TRUE}
IF OBJECT_ID('tempdb..#kept', 'U') IS NOT NULL
  DROP TABLE #kept;
/* A comment /* within
a comment */ about @nothing */
WITH first AS (SELECT TOP 5 at_08
  FROM @cdm.at_09 ORDER BY
  at_10 DESC)
SELECT DATEDIFF(month,
  at_12,
  (SELECT MAX(at_13) FROM
  at_14)), DATEADD(day, -- why
  at_15,
  at_16), 'two
lines' + at_17,
  CHARINDEX(at_18,
  at_19), SUM(at_19) /
  SUM(at_20), CONVERT(VARCHAR(3),
  at_21) AS at_21
INTO
  #kept
FROM at_24
--{!@recent}?{
WHERE dropped
--} : {
WHERE at_28 {@recent} ? {AND at_28
  AND at_29} : {
  dropped} AND at_30
--}
GROUP BY at_32;
DELETE FROM at_33"""


def plain(text, **values):
    return " ".join(translate(text, values, Dialect()).split()).removesuffix(";")


@pytest.mark.parametrize(
    ("text", "values", "wanted"),
    [
        ("SELECT @a FROM @x", {"a": 123, "x": "t"}, "SELECT 123 FROM t"),
        ("SELECT a IN (@a)", {"a": [1, 2, 3]}, "SELECT a IN (1,2,3)"),
        ("FROM @s.@p_visits, old_@p, #t_@p", {"s": "source", "p": "x"}, 'FROM source.x_visits, old_x, "#t_x"'),
        ("FROM @a@b@ab", {"a": "target", "b": ".", "ab": "t"}, "FROM target.t"),
        ('SELECT "@a b", [@a]', {"a": 'x"'}, 'SELECT "x"" b", "x"""'),
        ("SELECT 1-@a", {"a": -1}, "SELECT 1- -1"),
        ("SELECT '@a', 'me@example.org'", {"a": "St Mary's; --"}, "SELECT 'St Mary''s; --', 'me@example.org'"),
        ("SELECT '@a'", {"a": "@b {1}?{x}", "b": 2}, "SELECT '@b {1}?{x}'"),
        ("SELECT 1 WHERE @a", {"a": "LEN(b) > 2"}, "SELECT 1 WHERE length(rtrim(CASE"),
        ("{DEFAULT @a = 1} {DEFAULT @x = 't'} SELECT @a FROM @x", {}, "SELECT 1 FROM t"),
        ("{DEFAULT @a = 1} SELECT @a", {"a": 2}, "SELECT 2"),
        ("{DEFAULT @a = @b} SELECT @a", {"b": 3}, "SELECT 3"),
        ("{DEFAULT @a = ''} SELECT 1 @a", {}, "SELECT 1"),
        ("SELECT {@a}?{{@b}?{1}:{2}}:{@undefined}", {"a": True, "b": False}, "SELECT 2"),
        ("SELECT t_{@a}?{one}:{two}_x, '{3}'", {"a": 1}, "SELECT t_one_x, '{3}'"),
    ],
)
def test_parameters_are_filled_in(text, values, wanted):
    assert plain(text, **values).partition(" WHEN")[0] == wanted


@pytest.mark.parametrize(
    ("condition", "is_met"),
    {
        "@yes": True,
        "!@yes": False,
        "0": False,
        "@yes == true": True,
        "@x == 2": True,
        "@x != 2": False,
        "@x<>3": True,
        '@version == "3.0.0"': True,
        "'@version' == '3.0'": False,
        "@empty == ''": True,
        "@odd != ''": True,
        "@x IN (1,2,3)": True,
        "@version in ('2.7.0', '3.0.0')": True,
        "@x IN (@list)": True,
        "4 IN (@list)": False,
        "@x == 1 | @x == 2": True,
        "@x == 2 & @yes & 0": False,
        "(@x == 1 | @x IN (2)) & !(@x == 3)": True,
    }.items(),
)
def test_conditions(condition, is_met):
    values = {"yes": True, "x": 2, "version": "3.0.0", "empty": "", "list": [1, 2], "odd": "a == (b | c"}
    assert plain(f"SELECT {{{condition}}} ? {{1}} : {{0}}", **values) == f"SELECT {int(is_met)}"


@each_dialect
def test_everything_stays_on_its_line(dialect):
    lines = translate(SCRIPT, {}, dialect).split("\n")
    first_seen = {}
    for number, line in enumerate(lines, 1):
        # A division of sums is tested for its type before it is done, which names its columns early.
        for name in re.findall(r"at_(\d+)", re.sub(r"pg_typeof\(.*? AS TEXT", "", line)):
            first_seen.setdefault(int(name), number)
    assert first_seen == {int(name): int(name) for name in re.findall(r"at_(\d+)", SCRIPT)}
    assert len(lines) == 33 and "dropped" not in "".join(lines)
    assert lines[7].startswith('CREATE TEMP TABLE "#kept" AS WITH') and lines[13].endswith("-- why")


@pytest.mark.parametrize(
    ("text", "words"),
    {
        "SELECT @missing": "@missing has no value",
        "SELECT '@missing'": "@missing has no value",
        "{@missing == 1} ? {SELECT 1}": "@missing has no value",
        "{DEFAULT @a = @a} SELECT @a": "refers to itself",
        "{1 & 0 | 1} ? {SELECT 1}": "mixes & and |",
        "{2 > 1} ? {SELECT 1}": "condition cannot be read",
        "{1} ? {SELECT 1": "brace is not part of a block",
        "SELECT @two": "has a semicolon",
        "SELECT @comment, 2": "has a semicolon, a comment",
        "SELECT @quote": "open quote",
        "SELECT @@ROWCOUNT": "is not a parameter",
        "SELECT 'open": "never closed",
        "SELECT (1": "never closed",
        "SELECT " + "(" * 101 + ")" * 101: "nested deeper",
        "SELECT " + "CAST(ABS(" * 12 + "a" + ") + b AS BIGINT)" * 12: "too large",
        "DECLARE x INT": "DECLARE cannot",
        "GO\nSELECT 1": "GO cannot",
        "USE source": "only for the target",
        "IF 1 = 1 DROP TABLE a": "this IF cannot",
        "IF OBJECT_ID('a', 'U') IS NOT NULL DROP TABLE b": "this IF cannot",
        "DROP TABLE #a SELECT 1": "End it with a semicolon",
        "CREATE TABLE a (id INT IDENTITY(1, 1))": "fills itself",
        "UPDATE a SET x = 1 FROM a b JOIN c ON b.id = c.id": "joins the table that it changes",
        "UPDATE b SET x = 1 FROM target.a b": "joins the table that it changes",
        "DELETE b FROM a b JOIN c ON b.id = c.id": "joins the table that it changes",
        "DELETE TOP (1) FROM a": "only SELECT TOP",
        "SELECT TOP 5 PERCENT * FROM a": "only SELECT TOP",
        "SELECT TOP 5 WITH TIES * FROM a ORDER BY x": "only SELECT TOP",
        "SELECT * FROM a CROSS APPLY f(x) b": "CROSS APPLY cannot",
        "SELECT * FROM a WHERE x LIKE '[0-9]%'": "set of characters",
        "SELECT * FROM a WHERE x LIKE 'E1' + '[01]%'": "set of characters",
        "SELECT * FROM a WHERE x NOT LIKE CONCAT(y, '[01]%')": "set of characters",
        "SET NOCOUNT ON INSERT INTO a VALUES (1)": "this INSERT starts a new statement",
        "UPDATE STATISTICS a WITH FULLSCAN DELETE FROM a": "this DELETE starts a new statement",
        "DROP INDEX i ON a UPDATE a SET x = 1": "this UPDATE starts a new statement",
        "ALTER TABLE a ALTER COLUMN x INT NULL TRUNCATE TABLE a": "this TRUNCATE starts a new statement",
        "SELECT 2 ^ 3": "operator ^",
        "SELECT 0x1F": "binary constant",
        "SELECT '1' + 2": "between text and a number",
        "SELECT FORMAT(d, 'yyyy')": "FORMAT cannot",
        "SELECT RAND(1)": "with 1 arguments",
        "SELECT ROUND(x, 1, 1)": "with 3 arguments",
        "SELECT DATEPART(weekday, d)": "this date part",
        "SELECT DATEDIFF(day, 0, d)": "number is used as a date",
        "SELECT CAST('01/02/20' AS DATE)": "does not start with its year",
        "SELECT CAST(x AS VARBINARY)": "type VARBINARY",
        "SELECT CAST(x AS CHAR)": "CHAR without a length",
        "SELECT ISNULL(YEAR(d), 0.5)": "drops the fraction only on SQL Server",
        "SELECT CONVERT(VARCHAR, d, 101)": "this style",
        "SELECT HASHBYTES('SHA1', x)": "only with 'MD5'",
        "SELECT b / 2 FROM (SELECT a AS b FROM (SELECT FLOOR(x) AS a FROM t) q) q": "write 1.0 * b",
        "WITH q (a, b) AS (SELECT 1, FLOOR(x) FROM t) SELECT a / 2, b / 2 FROM q": "write 1.0 * b",
        "SELECT b / 2 FROM (SELECT FLOOR(x) FROM t) AS q (b)": "write 1.0 * b",
        "SELECT b / 2 FROM (SELECT 1 AS b UNION ALL SELECT TOP 1 FLOOR(x) FROM t) q": "write 1.0 * b",
        "SELECT DISTINCT TOP 5 * FROM a": "List the columns",
    }.items(),
    ids=lambda value: value[:30],
)
@each_dialect
def test_what_cannot_be_translated_is_refused_with_its_line(text, words, dialect):
    values = {"two": "1; DROP TABLE person", "comment": "1 --", "quote": "'a"}
    with pytest.raises(ScriptError) as refused:
        translate(f"SELECT 1;\n\n{text};\n", values, dialect, "etl.sql")
    assert str(refused.value).startswith("etl.sql, line 3: ") and words in str(refused.value)


def test_the_problems_of_all_statements_are_reported():
    with pytest.raises(ScriptError) as refused:
        translate("SELECT STR(1);\nPRINT 'a';\nSELECT 1,\nSTUFF(a, 1, 1, '');", {}, Dialect())
    assert [problem.line for problem in refused.value.problems] == [1, 2, 4]


@each_dialect
def test_a_damaged_script_is_translated_or_refused_but_never_crashes(dialect):
    more = "; ALTER TABLE a ADD b INT, c DATE; ALTER TABLE a ALTER COLUMN b INT; UPDATE a SET b = c::INT FROM d"
    seeded, words = random.Random(1), re.findall(r"[@#]?\w+|--|\s+|\S", SCRIPT + more + "; CREATE TABLE e (f INT)")
    for _ in range(600):
        start = seeded.randrange(len(words))
        damaged = [*words[:start], *seeded.sample(words, seeded.randrange(3)), *words[start + seeded.randrange(6) :]]
        with suppress(ScriptError):
            assert translate(text := "".join(damaged), {}, dialect).count("\n") == text.count("\n")
