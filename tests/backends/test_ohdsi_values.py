"""Each function and structure of OHDSI SQL gives the same, right value on DuckDB and on PostgreSQL."""

import math
import random
from datetime import date, datetime, timedelta
from decimal import Decimal

import pytest

import suture

# The operands are columns, since the translator knows the type of a constant and not that of a column.
ROW = """
CREATE TABLE #r (i INT, n BIGINT, big BIGINT, f FLOAT, m DECIMAL(9, 3), s VARCHAR(20), code VARCHAR(MAX), d DATE,
                 t DATETIME, nothing VARCHAR(5), compact CHAR(8));
INSERT INTO #r VALUES (7, 2, 9007199254740993, 2.675, -2.750, ' Ab-c  ', '12', '2020-01-31', '2019-12-31 23:59:59.5',
                       NULL, '20200229');
"""
NUMBERS = {
    "ABS(-i)": 7,
    "ACOS(n - 1)": 0.0,
    "ASIN(n - 1)": math.pi / 2,
    "ATAN(n - 1)": math.pi / 4,
    "COS(n)": math.cos(2),
    "SIN(n)": math.sin(2),
    "TAN(n)": math.tan(2),
    "EXP(n)": math.exp(2),
    "PI()": math.pi,
    "LOG(i)": math.log(7),
    "LOG(8, n)": 3.0,
    "LOG10(i + 93)": 2.0,
    "POWER(n, 10)": 1024.0,
    "SQRT(i + n)": 3.0,
    "SQUARE(i + 1)": 64.0,
    "CEILING(f)": 3.0,
    "FLOOR(m)": -3.0,
    "FLOOR(i) / 2": 3.0,
    "FLOOR(f + 1) / 2": 1.5,
    "ROUND(f, 2)": 2.68,
    "ROUND(m, 1)": -2.8,
    "ROUND(i + 8, -1)": 20.0,
    "ROUND(1.23456, 4)": 1.2346,
    "i / n": 3,
    "-i / n": -3,
    "7 / 2": 3,
    "i / n * n + i % n": 7,
    "1.0 * i / n": 3.5,
    "i / 2.0": 3.5,
    "f / n": 1.3375,
    "m / n": -1.375,
    "CAST(i AS FLOAT) / n": 3.5,
    "YEAR(d) / 100": 20,
    "DATEDIFF(day, t, d) / 7": 4,
    "i - -n": 9,
    "CAST(f AS INT)": 2,
    "CAST(m AS INTEGER)": -2,
    "CAST(f AS BIGINT)": 2,
    "CAST(big AS BIGINT)": 9007199254740993,
    "CAST(code AS INT) + 1": 13,
    "CAST(code + '.7' AS INT)": 12,
    "IIF(i !< 7 AND n !> 2 AND NOT n !< 3, 1, 0)": 1,
    "CAST(i AS BIT)": 1,
    "CAST(f AS NUMERIC)": 2.675,
    "CAST(m AS DECIMAL(5, 1))": -2.8,
    "CONVERT(INT, f)": 2,
    "TRY_CAST(s AS INT)": None,
    "TRY_CAST(code AS INT)": 12,
    "TRY_CAST('2.7' AS INT)": None,
    "TRY_CAST(f AS INT)": 2,
    "TRY_CONVERT(FLOAT, ' 1e2 ')": 100.0,
    "ISNUMERIC(code)": 1,
    "ISNUMERIC('-1.5e3')": 1,
    "ISNUMERIC(f)": 1,
    "ISNUMERIC(s)": 0,
    "ISNUMERIC('1.2.3')": 0,
    "ISNUMERIC(nothing)": 0,
    "ISNULL(NULLIF(i, 7), n) / 4": 0,
    "ISNULL(NULLIF(i, 7), FLOOR(n)) / 4": 0.0,
    "ISNULL(NULLIF(f, f), m)": -2.75,
    "ISNULL(f, 0.0)": 2.675,
    "IIF(i > n, 1, 0)": 1,
    "CASE WHEN i = 7 THEN i ELSE 0 END / 2": 3,
    "CASE WHEN RAND() >= 0 AND RAND() < 1 THEN 1 END": 1,
}
TEXTS = {
    "CHARINDEX('-', s)": 4,
    "CHARINDEX('z', s)": 0,
    "CHARINDEX(' ', s, n)": 6,
    "CHARINDEX('A', s, 3)": 0,
    "CHARINDEX('A', nothing, 3)": None,
    "CHARINDEX('', s)": 0,
    "CHARINDEX(LEFT(s, 0), s, 2)": 0,
    "CHARINDEX('', nothing)": None,
    "CASE WHEN CHARINDEX('z', s) > 0 THEN LEFT(s, CHARINDEX('z', s) - 1) ELSE 'whole' END": "whole",
    "ISNULL(nothing, ISNULL(nothing, code))": "12",
    "CONCAT(code, nothing, '-', i)": "12-7",
    "CONCAT(f * 0 + 72, '')": "72",
    "HASHBYTES('MD5', code)": "c20ad4d76fe97759aa27a0c99bff6710",
    "ISNULL(nothing, 'none')": "none",
    "LEFT(s, n)": " A",
    "LEFT(big, 4)": "9007",
    "RIGHT('000' + code, 4)": "0012",
    "LEN(s)": 5,
    "LEN(big)": 16,
    "LEN(NEWID())": 36,
    "LOWER(s)": " ab-c  ",
    "UPPER(s)": " AB-C  ",
    "LTRIM(s)": "Ab-c  ",
    "RTRIM(s)": " Ab-c",
    "TRIM(s)": "Ab-c",
    "TRIM('1' FROM code)": "2",
    "LTRIM(i)": "7",
    "TRIM(LTRIM(RTRIM(' \u00a0a\u00a0 ')))": "\u00a0a\u00a0",
    "LEN('a\u00a0 ')": 2,
    "REPLACE(s, '-', '+')": " Ab+c  ",
    "SUBSTRING(s, 2, n)": "Ab",
    "SUBSTRING(code, 0, 2)": "1",
    "SUBSTRING(code, LEN(code) - 3, 3)": "1",
    "code + ' ' + code": "12 12",
    "code + code + '!'": "1212!",
    "code + '0'": "120",
    "code + CAST(i AS VARCHAR(3))": "127",
    "UPPER(code) + code": "1212",
    "ISNULL(nothing, '') + code": "12",
    "(CASE WHEN i = 7 THEN 'x' END) + code": "x12",
    "'a' + nothing": None,
    "N'it''s -- not /* a comment'": "it's -- not /* a comment",
    "'two\nlines'": "two\nlines",
    "CAST(s AS VARCHAR(3))": " Ab",
    "CAST(FLOOR(i / 2) AS VARCHAR)": "3",
    "CAST(f AS NVARCHAR(MAX))": "2.675",
    r"CASE WHEN 'a\b' LIKE 'a\%' THEN 1 ELSE 0 END": 1,
    r"CASE WHEN code + '\b' LIKE code + '\%' THEN 1 ELSE 0 END": 1,
    "CASE WHEN 'a%' LIKE 'a!%' ESCAPE '!' THEN 1 ELSE 0 END": 1,
    "CASE WHEN 'A' = 'a' THEN 1 ELSE 0 END": 0,
}
DATES = {
    "DATEADD(day, n, d)": datetime(2020, 2, 2),
    "DATEADD(dd, -1, '20200301')": datetime(2020, 2, 29),
    "DATEADD(d, f, d)": datetime(2020, 2, 2),
    "DATEADD(d, i - n, d)": datetime(2020, 2, 5),
    "DATEADD(d, 3 - 1, d)": datetime(2020, 2, 2),
    "DATETIMEFROMPARTS(2020, 1, 1, 0, 0, 5, 10 - 1)": datetime(2020, 1, 1, 0, 0, 5, 9000),
    "DATEADD(month, 1, d)": datetime(2020, 2, 29),
    "DATEADD(qq, 1, d)": datetime(2020, 4, 30),
    "DATEADD(wk, 1, d)": datetime(2020, 2, 7),
    "DATEADD(yyyy, 1, CAST(compact AS DATE))": date(2021, 2, 28),
    "DATEADD(hour, 1, t)": datetime(2020, 1, 1, 0, 59, 59, 500000),
    "DATEADD(ms, 500, t)": datetime(2020, 1, 1),
    "DATEADD(day, 1, d) - 2": datetime(2020, 1, 30),
    "DATEDIFF(year, t, d)": 1,
    "DATEDIFF(month, d, '2020-02-01')": 1,
    "DATEDIFF(dd, d, t)": -31,
    "DATEDIFF(ms, t, '2020-01-01')": 500,
    "DATEFROMPARTS(2020, n, i)": date(2020, 2, 7),
    "DATETIMEFROMPARTS(2020, n, i, 13, 14, 15, 250)": datetime(2020, 2, 7, 13, 14, 15, 250000),
    "EOMONTH(t)": date(2019, 12, 31),
    "EOMONTH(d, n - 1)": date(2020, 2, 29),
    "ISNULL(NULLIF(d, d), DATEADD(hour, 5, d))": datetime(2020, 1, 31),
    "ISNULL(NULLIF(t, t), DATEADD(hour, 5, d))": datetime(2020, 1, 31, 5),
    "ISNULL(CAST(nothing AS DATE), t)": date(2019, 12, 31),
    "ISNULL(d, t)": datetime(2020, 1, 31),
    "YEAR(t)": 2019,
    "MONTH(t)": 12,
    "DAY(d)": 31,
    "DATEPART(second, t)": 59,
    "DATEPART(q, t)": 4,
    "CAST(t AS DATE)": date(2019, 12, 31),
    "CAST('20200131' AS DATE)": date(2020, 1, 31),
    "CAST(CONCAT(YEAR(d), '-', n, '-', i) AS DATE)": date(2020, 2, 7),
    "CAST(CAST(YEAR(d) AS VARCHAR) + '0101' AS DATETIME2)": datetime(2020, 1, 1),
    "CONVERT(DATE, compact, 112)": date(2020, 2, 29),
    "CONVERT(VARCHAR, d, 112)": "20200131",
    "CONVERT(VARCHAR(16), t, 120)": "2019-12-31 23:59",
    "IIF(GETDATE() > d AND GETDATE() = CURRENT_TIMESTAMP, 1, 0)": 1,
}
# The manual lists these as the results that differ from SQL Server's.
AS_IN_SQLRENDER = {
    "IIF(LOWER(s) = s OR code = '12 ', 1, 0)": 0,
    "CAST(code AS CHAR(5)) + '|'": "12|",
    "CONCAT(CAST(1.2345678 AS FLOAT), ' ', t)": "1.2345678 2019-12-31 23:59:59.5",
    "POWER(n, -1)": 0.5,
    "ROUND(i, 0) / 2": 3.5,
    "ISNULL(nothing, 'longer than five')": "longer than five",
    "ISNULL(NULLIF(m, m), 0.12345)": 0.12345,
    "DATEADD(day, 1, d)": datetime(2020, 2, 1),
    f"CAST('{'a' * 40}' AS VARCHAR)": "a" * 40,
    "CAST(0.123456789012 AS NUMERIC)": 0.123456789,
    "HASHBYTES('MD5', '')": "d41d8cd98f00b204e9800998ecf8427e",
    "(SELECT COUNT(DISTINCT r) FROM (SELECT RAND() AS r FROM #v) q)": 4,
    "(SELECT AVG(person) FROM #v)": 2.5,
    "ISNUMERIC('$') + ISNUMERIC('1,000') + ISNUMERIC('-') + ISNUMERIC('.')": 0,
}
VISITS = """
CREATE TABLE #v (person BIGINT NOT NULL PRIMARY KEY NONCLUSTERED, days BIGINT, cost FLOAT);
INSERT #v VALUES (1, 1, 1), (2, 2, 2), (3, 4, 4), (4, NULL, NULL);
"""
AGGREGATES = {
    "AVG(days)": 7 / 3,
    "COUNT(days)": 3,
    "COUNT_BIG(*)": 4,
    "COUNT(DISTINCT person / 2)": 3,
    "MIN(days)": 1,
    "MAX(days)": 4,
    "SUM(days)": 7.0,
    "STDEV(days)": math.sqrt(7 / 3),
    "VAR(days)": 7 / 3,
    "SUM(days) / COUNT(*)": 1.0,
    "SUM(cost) / COUNT(*)": 1.75,
    "COALESCE(SUM(days), 0) / 2 / 2 * 3": 3.0,
    "20 / SUM(days - 1)": 5.0,
    "SUM(CASE WHEN days > 1 THEN 1 ELSE 0 END) / 4": 0.0,
}
QUERIES = {
    "SELECT TOP 2 person FROM #v ORDER BY days": [1, 4],
    "SELECT TOP (1) person FROM #v ORDER BY days DESC": [3],
    "SELECT DISTINCT TOP 1 person / 10 AS a FROM #v": [0],
    "SELECT person FROM (SELECT TOP 1 * FROM #v ORDER BY person DESC) q": [4],
    "SELECT TOP 1 0 AS a FROM #v UNION ALL SELECT TOP 2 1 FROM #v UNION ALL SELECT 2": [0, 1, 1, 2],
    "SELECT a.person FROM #v a WITH (NOLOCK) INNER JOIN #v b ON a.person = b.days + 1": [2, 3],
    "SELECT #v.person FROM #v WHERE #v.days = 4": [3],
    "SELECT person FROM #v UNION SELECT days FROM #v WHERE days > 0": [1, 2, 3, 4],
    "SELECT person FROM #v INTERSECT SELECT days FROM #v": [1, 2, 4],
    "SELECT person FROM #v EXCEPT SELECT days FROM #v": [3],
    'SELECT ROW_NUMBER() OVER (PARTITION BY person / 3 ORDER BY days) * person AS "Row Number" FROM #v': [1, 4, 4, 6],
    "SELECT RANK() OVER (ORDER BY person / 2) [the rank] FROM #v": [1, 2, 2, 4],
    "SELECT SUM(person) OVER (ORDER BY person ROWS UNBOUNDED PRECEDING) / 2 AS 'a b' FROM #v": [0, 1, 3, 5],
    "SELECT q.n / 3 + CAST(total AS BIGINT) / q.n FROM (SELECT SUM(days) total, COUNT(*) n FROM #v) q": [2],
    "SELECT (SELECT SUM(days) FROM #v) / 2": [3],
    "SELECT TOP 1 q.range FROM (SELECT person AS range FROM #v) q ORDER BY q.range": [1],
    "SELECT days = person * 2 FROM #v": [2, 4, 6, 8],
    "WITH month (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM month WHERE n < 3) SELECT n FROM month": [1, 2, 3],
}


@pytest.fixture(params=["duckdb", pytest.param("postgres", marks=pytest.mark.slow)])
def site(request):
    return request.getfixturevalue(f"{request.param}_site")


def run(site, script):
    steps = [{"name": "one", "sql": "one.sql", "dialect": "ohdsi"}]
    site.write({"ohdsi": {"cdm": "target"}, "steps": steps}, {"one.sql": script}).run()
    return site.tables()


@pytest.mark.parametrize(
    "cases",
    [NUMBERS, TEXTS, DATES, AGGREGATES, AS_IN_SQLRENDER],
    ids=["numbers", "texts", "dates", "aggregates", "sqlrender"],
)
def test_each_expression_has_its_value(site, cases):
    columns = ",\n".join(f"{expression} AS c{n}" for n, expression in enumerate(cases))
    table = "#v" if cases is AGGREGATES else "#r"
    (row,) = run(site, f"{ROW} {VISITS} SELECT {columns} INTO @cdm.result FROM {table};")["result"]
    for (expression, wanted), found in zip(cases.items(), row.values(), strict=True):
        if isinstance(wanted, float):
            assert float(found) == pytest.approx(wanted, rel=1e-12), expression
        else:
            assert (found, type(found)) == (wanted, type(wanted)), expression


def test_each_query_gives_its_rows(site):
    script = "".join(f"CREATE TABLE @cdm.q{n} AS {query};\n" for n, query in enumerate(QUERIES))
    tables = run(site, VISITS + script)
    for n, (query, wanted) in enumerate(QUERIES.items()):
        assert [Decimal(*row.values()) for row in tables[f"q{n}"]] == wanted, query


def test_tables_are_made_changed_and_dropped(site):
    script = """
        USE @cdm;
        IF OBJECT_ID('@cdm.wards', 'U') IS NOT NULL DROP TABLE @cdm.wards;
        IF OBJECT_ID('@cdm.wards', 'U') IS NULL CREATE TABLE @cdm.dbo.wards (id INT NOT NULL, name NVARCHAR(9));
        IF OBJECT_ID('@cdm.wards', 'U') IS NULL CREATE TABLE @cdm.wards (other INT);
        INSERT INTO @cdm.wards (id, name) VALUES (1, 'a'), (2, 'b'), (3, 'c');
        --HINT DISTRIBUTE_ON_KEY(id)
        WITH later AS (SELECT * FROM wards WHERE id > 1) SELECT * INTO #wards FROM later UNION SELECT 9, 'z';
        CREATE UNIQUE CLUSTERED INDEX by_id ON #wards (id);
        UPDATE STATISTICS #wards;
        DELETE #wards WHERE id = 3;
        SELECT * INTO copied FROM #wards;
        ALTER TABLE copied ADD opened DATETIME, beds FLOAT, spare BIT;
        ALTER TABLE copied DROP COLUMN spare, opened;
        ALTER TABLE copied ALTER COLUMN id VARCHAR(5) NULL;
        UPDATE copied SET beds = w.id / 2 FROM @cdm.wards w WHERE w.name = copied.name;
        TRUNCATE TABLE #wards;
        IF OBJECT_ID('tempdb..#wards', 'U') IS NOT NULL DROP TABLE #wards;
        SELECT 1 AS one INTO #wards;
        SELECT 2 AS two INTO gone;
        DROP TABLE #wards, gone
    """
    tables = run(site, script)
    assert tables.keys() == {"wards", "copied"}
    assert [row["id"] for row in tables["wards"]] == [1, 2, 3]
    assert tables["copied"] == [{"id": "2", "name": "b", "beds": 1}, {"id": "9", "name": "z", "beds": None}]


@pytest.mark.parametrize(
    "expression",
    [
        "i + '1'",
        "LEFT(code, 2) + i",
        "s + code",
        "i / (n - 2)",
        "f / (n - 2)",
        "m / (n - 2)",
        "i % (n - 2)",
        "CAST(s AS INT)",
    ],
)
def test_what_only_the_engine_can_judge_fails_on_its_line(site, expression):
    with pytest.raises(suture.SutureError) as refused:
        run(site, f"{ROW}SELECT {expression} AS x\nINTO result\nFROM #r")
    assert refused.value.problems[0][1:3] == ("one.sql", 6)


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("LEFT(s, CHARINDEX('z', s) - 1)", "was given a negative length"),
        ("RIGHT(s, -1)", "was given a negative length"),
        ("SUBSTRING(s, n, n - i)", "was given a negative length"),
        ("ISNULL(i, 0.0) / 2", "drops the fraction only on SQL Server"),
        ("ISNULL(i, f)", "drops the fraction only on SQL Server"),
        ("ISNULL(NULLIF(d, d), t)", "drops the time only on SQL Server"),
    ],
)
def test_a_function_fails_where_the_engines_would_quietly_differ_from_sql_server(site, expression, words):
    with pytest.raises(suture.SutureError, match=rf"one\.sql, line 6: .*{words}"):
        run(site, f"{ROW}SELECT {expression} AS x INTO result FROM #r")


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT i INTO result FROM #r WHERE s <> 'a' AND\ncode = 12",
        "SELECT a.i INTO result FROM #r a JOIN #r b\nON a.code = b.i",
        "INSERT INTO #r (i) SELECT\nCASE code WHEN '1' THEN 1 WHEN 12 THEN 2 END FROM #r",
        "UPDATE #r SET code = '1', i = 2 WHERE\ncode NOT IN (12, 13)",
        "DELETE FROM #r WHERE f > '2.5' AND code = '1.5' AND i = '7' AND\ni = '6.6'",
        "SELECT\nCASE WHEN i > 7 THEN i ELSE '1.5' END AS x INTO result FROM #r",
    ],
)
def test_text_is_never_turned_into_a_number_by_rounding(site, statement):
    with pytest.raises(suture.SutureError, match=r"one\.sql, line 7: (this mixes text|operator does|invalid input)"):
        run(site, ROW + statement)
    assert [problem.line for problem in site.validate().problems] == [7]


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO whole SELECT s, f FROM #r",
        "WITH q AS (SELECT m, s FROM #r) INSERT INTO whole (N, label) SELECT * FROM q",
        "INSERT INTO whole VALUES ('a', 1), (2, 2.5)",
        "UPDATE whole SET label = 'b', n = n / 2.0",
        "MERGE whole USING #r r ON r.i = whole.n WHEN MATCHED THEN UPDATE SET n = r.f",
    ],
)
def test_a_fraction_is_never_rounded_into_a_column_of_integers(site, statement):
    with pytest.raises(suture.SutureError, match=r"one\.sql, line 7: .* integer column whole\.n has a fraction"):
        run(site, f"{ROW}SELECT s AS label, i AS n INTO whole FROM #r;\n{statement}")


def test_whole_numbers_of_any_type_go_into_a_column_of_integers(site):
    script = """
        CREATE TABLE whole (n INT);
        INSERT INTO whole SELECT ROUND(f, 0) FROM #r UNION ALL SELECT FLOOR(m) FROM #r;
        INSERT INTO whole SELECT f FROM #r WHERE i = 0;
        INSERT INTO whole SELECT CAST(x AS FLOAT) FROM (SELECT s AS x FROM #r UNION SELECT code FROM #r) q
        WHERE ISNUMERIC(x) = 1;
        SELECT f AS n INTO altered FROM #r;
        ALTER TABLE altered ALTER COLUMN n INT;"""
    assert run(site, ROW + script) == {"whole": [{"n": -3}, {"n": 3}, {"n": 12}], "altered": [{"n": 2}]}


def test_a_fraction_is_found_among_rows_that_the_ledger_follows(site):
    script = """
        SELECT * INTO #doses FROM source.doses;
        CREATE TABLE #whole (dose VARCHAR(9), n INT);
        INSERT INTO #whole SELECT *, CAST(dose AS FLOAT) FROM #doses;"""
    site.write({"steps": [{"name": "one", "sql": "one.sql", "dialect": "ohdsi"}]}, {"one.sql": script})
    (site.folder / "source/doses.csv").write_text("dose\n1\n2.5\n")
    with pytest.raises(suture.SutureError, match=r"line 4: .* integer column #whole\.n has a fraction"):
        site.run()


def test_datediff_counts_boundaries_between_any_two_moments(site):
    def periods(moment):
        months, day = moment.year * 12 + moment.month - 1, moment.toordinal()
        hour = day * 24 + moment.hour
        minute = hour * 60 + moment.minute
        return moment.year, months // 3, months, day // 7, day, hour, minute, minute * 60 + moment.second

    seeded, pairs = random.Random(1), []
    for _ in range(300):
        start = datetime(1950, 1, 1) + timedelta(milliseconds=seeded.randrange(2_400_000_000_000))
        pairs.append((start, start + timedelta(milliseconds=seeded.randint(-1000, 1000) * 10 ** seeded.randrange(9))))
    parts = ["yy", "qq", "mm", "wk", "dd", "hh", "mi", "ss"]
    script = f"""
        CREATE TABLE #pairs (n INT, a DATETIME2, b DATETIME2);
        INSERT INTO #pairs VALUES {", ".join(f"({n}, '{a}', '{b}')" for n, (a, b) in enumerate(pairs))};
        SELECT n, {", ".join(f"DATEDIFF({part}, a, b) AS {part}" for part in parts)} INTO result FROM #pairs;"""
    wanted = [[later - earlier for earlier, later in zip(periods(a), periods(b), strict=True)] for a, b in pairs]
    assert [[row[part] for part in parts] for row in run(site, script)["result"]] == wanted


def test_rows_that_tie_in_a_window_are_put_in_the_order_of_their_values(site):
    rows = ", ".join(f"({n % 2}, {n})" for n in random.Random(1).sample(range(200), 200))
    script = f"""
        CREATE TABLE #t (side INT, n INT);
        INSERT INTO #t VALUES {rows};
        SELECT ROW_NUMBER() OVER (PARTITION BY side ORDER BY side) - 1 AS place, n / 2 half INTO listed FROM #t;
        SELECT *, ROW_NUMBER() OVER (ORDER BY (SELECT NULL)) AS place INTO starred
        FROM #t LEFT JOIN (SELECT 0 AS zero) z ON side = zero;
        SELECT t.*, LAG(n) OVER (ORDER BY side) AS previous,
               COUNT(*) OVER (ORDER BY side ROWS UNBOUNDED PRECEDING) seen,
               RANK() OVER (ORDER BY side) AS rank, COUNT(*) OVER (ORDER BY side) AS peers INTO framed FROM #t t;
        SELECT n / 2 AS half, COUNT(*) AS pair, ROW_NUMBER() OVER (ORDER BY COUNT(*)) AS place INTO grouped
        FROM #t GROUP BY n / 2;"""
    tables, in_order = run(site, script), [*range(0, 200, 2), *range(1, 200, 2)]
    assert [tuple(row.values()) for row in tables["listed"]] == [(n // 2, n // 2) for n in range(200)]
    assert [(row["n"], row["place"]) for row in tables["starred"]] == list(zip(in_order, range(1, 201), strict=True))
    assert [tuple(row.values()) for row in tables["framed"]] == [
        (n % 2, n, [None, *in_order][place], place + 1, 1 + n % 2 * 100, 100 + n % 2 * 100)
        for place, n in enumerate(in_order)
    ]
    assert [row["place"] for row in tables["grouped"]] == list(range(1, 101))


def test_ties_are_settled_in_every_kind_of_window(site):
    rows = ", ".join(f"({n % 2}, {n})" for n in random.Random(1).sample(range(20), 20))
    rest = "RANGE BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING"
    windows = {
        "LAST_VALUE(n) OVER (ORDER BY side DESC)": lambda n: 18 + n % 2,
        "LAST_VALUE(n) OVER (PARTITION BY n / 10 ORDER BY side RANGE UNBOUNDED PRECEDING)": (
            lambda n: n // 10 * 10 + 8 + n % 2
        ),
        f"LAST_VALUE(n) OVER (ORDER BY side DESC {rest})": lambda n: 18,
        f"FIRST_VALUE(n) OVER (ORDER BY side {rest})": lambda n: n % 2,
        "FIRST_VALUE(n) OVER (ORDER BY side DESC RANGE UNBOUNDED PRECEDING)": lambda n: 1,
        f"COUNT(*) OVER (ORDER BY side {rest})": lambda n: 20 - n % 2 * 10,
        "LAST_VALUE(n) OVER ()": lambda n: 19,
        "ROW_NUMBER() OVER (PARTITION BY side)": lambda n: n // 2 + 1,
        "COUNT(*) OVER (ROWS UNBOUNDED PRECEDING)": lambda n: n + 1,
    }
    script = f"""
        CREATE TABLE #t (side INT, n INT);
        INSERT INTO #t VALUES {rows};
        SELECT n, {", ".join(f"{window} AS c{n}" for n, window in enumerate(windows))} INTO result FROM #t;
        SELECT *, ROW_NUMBER() OVER (ORDER BY side) AS place INTO starred FROM #t side;
        SELECT z.*, side.*, ROW_NUMBER() OVER (ORDER BY side) AS place INTO joined
        FROM (SELECT 0 AS z) z CROSS JOIN #t side;"""
    tables = run(site, script)
    assert [list(row.values()) for row in tables["result"]] == [
        [n, *(value(n) for value in windows.values())] for n in range(20)
    ]
    for table in ("starred", "joined"):
        assert [row["place"] for row in tables[table]] == list(range(1, 21))
