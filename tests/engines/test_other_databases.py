"""Sources through SQLAlchemy, against a real MariaDB."""

from datetime import date, datetime
from decimal import Decimal

import pytest
from rules.harness import CONDITIONS, Converter

pytestmark = pytest.mark.xdist_group("mariadb")


def test_rules_read_integer_ids_nulls_and_dates_of_zeros_in_key_order(mariadb, tmp_path):
    mariadb.run(
        "CREATE TABLE Patients (id INT PRIMARY KEY, sex CHAR(1), born DATE) ENGINE=MyISAM",
        "INSERT INTO Patients VALUES (10, 'F', '1980-04-17'), (9, NULL, '1975-11-23'), (11, 'M', '0000-00-00')",
        "CREATE TABLE diagnoses (id INT, seen DATETIME, code TEXT)",
        "INSERT INTO diagnoses VALUES (10, '2021-03-14 10:30', 'asthma'), (9, '2021-05-20', 'diabetes')",
        "INSERT INTO diagnoses VALUES (9, NULL, NULL)",
    )
    output = Converter(tmp_path)(CONDITIONS, "--db", mariadb.url(), patients=None)
    assert output.pick("person", "person_id", "person", "gender_concept_id") == [("1", "9", "0"), ("2", "10", "8532")]
    assert output.pick("condition_occurrence", "person", "condition_start_datetime") == [
        ("9", "2021-05-20 00:00:00"),
        ("10", "2021-03-14 10:30:00"),
    ]
    assert [reject[:3] for reject in output.rejects] == [("patients", 3, "born")]


def test_scripts_see_the_columns_types(mariadb, duckdb_site):
    mariadb.run(
        "CREATE TABLE kinds (n BIGINT, x DOUBLE, money DECIMAL(20, 2), day DATE, moment TIMESTAMP NULL, word TEXT)",
        "INSERT INTO kinds VALUES (9007199254740993, .1, 123456789012345678.91, '2020-02-29', '2020-01-01 06:00', 'é')",
        "INSERT INTO kinds (word) VALUES ('')",
    )
    site = duckdb_site.script("CREATE TABLE target.kinds AS SELECT * FROM source.kinds")
    site.run(source=mariadb.url())
    assert [tuple(row.values()) for row in site.tables()["kinds"]] == [
        (2**53 + 1, 0.1, Decimal("123456789012345678.91"), date(2020, 2, 29), datetime(2019, 12, 31, 18), "é"),
        (None, None, None, None, None, ""),
    ]


def test_a_wrong_password_and_a_missing_driver_are_named(mariadb, tmp_path):
    wrong = Converter(tmp_path).refused(CONDITIONS, "--db", mariadb.url("planted-wrongly"))
    driverless = Converter(tmp_path).refused(CONDITIONS, "--db", mariadb.url().replace("pymysql", "cymysql"))
    assert "Access denied" in wrong and "cymysql, is not installed" in driverless
    assert "planted" not in wrong + driverless
