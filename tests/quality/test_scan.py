import json
import random
from collections import Counter

import duckdb
import openpyxl
import pytest
from click.testing import CliRunner

import suture
from suture.cli.root import suture as command


def write(file, **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    file.write_text("".join(",".join(map(str, row)) + "\n" for row in rows), "utf-8")


def columns_of(source, **options):
    profile = suture.scan_source(source, suture.ScanOptions(**options))
    return {f"{table.name}.{column.name}": column for table in profile.tables for column in table.columns}


def accepted(file):
    """The workbook's fields by table, once it is known to meet Carrot Mapper's conditions."""
    book = openpyxl.load_workbook(file)
    header, *rows = book.worksheets[0].values
    assert book.sheetnames[0] == "Field Overview"
    assert rows[0][0]
    fields, previous = {}, None
    for table, field, *_ in rows:
        assert table or previous
        assert not (table and previous) or table == previous
        if previous := table:
            fields.setdefault(table, []).append(field)
    assert [name for name in book.sheetnames[1:] if name not in ("Table Overview", "_")] == list(fields)
    for table, names in fields.items():
        assert list(next(book[table].values)[::2]) == names
        assert len(set(names)) == len(names)
        assert len(table) <= 31
    return header[:10], next(book["Table Overview"].values), fields


def test_figures_are_those_of_counting_every_row(tmp_path):
    chance = random.Random(6)
    columns = {f"c{n}": [chance.choice(["", *map(str, range(n * 9))]) for _ in range(300)] for n in range(1, 9)}
    write(tmp_path / "t.csv", kind=["x"] * 300, **columns)
    found = columns_of(tmp_path)
    for name, cells in columns.items():
        column, counts = found[f"t.{name}"], Counter(filter(None, cells))
        ends = [end if counts[end] >= 5 else None for end in (min(counts, key=int), max(counts, key=int))]
        assert (column.type, column.empty, column.distinct) == ("integer", cells.count(""), len(counts))
        assert [column.minimum, column.maximum, column.max_length] == [*ends, max(map(len, counts))]
        assert column.values == sorted(((v, n) for v, n in counts.items() if n >= 5), key=lambda f: (-f[1], f[0]))


def test_extremes_are_in_the_order_of_the_type(tmp_path):
    write(tmp_path / "t.csv", seen=["31/01/2019"] * 5 + ["01/02/2021"] * 5, dose=["9.5"] * 5 + ["10.25"] * 4 + ["99"])
    found = columns_of(tmp_path, person=["t"])
    assert [(c.minimum, c.maximum) for c in found.values()] == [("2019-01-31", "2021-02-01"), ("9.5", None)]


def test_ids_details_and_free_text_are_in_no_output(tmp_path):
    (source := tmp_path / "source").mkdir()
    people = [f"SECRET{n}" for n in range(30)]
    write(source / "people.csv", who=people, age=[20 + n % 5 for n in range(30)])
    write(
        source / "events.csv",
        whose=people * 5,
        hadmid=[777001] * 150,
        OwnerName=["SECRET Smith"] * 150,
        thing=["777001aa-70d0-435c-a4b9-1425f6928d33"] * 150,
        said=["SECRET fell at home"] * 5 + [f"seen on ward {n}" for n in range(145)],
        drug_name=["aspirin"] * 146 + ["SECRET"] * 4,
        gender_concept_id=[8507] * 150,
        valid=["maybe"] * 150,
    )
    files = [tmp_path / "scan.xlsx", tmp_path / "scan.json"]
    done = CliRunner().invoke(command, ["scan", str(source), "-o", str(files[0]), "-o", str(files[1])])
    cells = repr([list(sheet.values) for sheet in openpyxl.load_workbook(files[0])])
    for text in (done.output, cells, files[1].read_text()):
        assert ("SECRET" in text, "777001" in text) == (False, False)
        assert all(word in text for word in ("aspirin", "8507", "maybe"))
    assert json.loads(files[1].read_text())["format"] == 1
    chosen = columns_of(source, show=["events.hadmid"], hide=["valid"])
    assert (chosen["events.hadmid"].values, chosen["events.valid"].values) == ([("777001", 150)], [])


def test_exact_times_are_not_listed_however_many_rows_share_them(tmp_path):
    spellings = {
        "drawn": "2020-03-04 07:41:59",
        "seen": "04/03/2020 07:41",
        "sent": "20200304074159",
        "logged": "Wed Mar 4 07:41:59 2020",
        "created_at": "1583307719",
        "taken": "43894.320822",
    }
    columns = {name: [cell] * 10 for name, cell in spellings.items()}
    columns |= {"drawn": [spellings["drawn"]] * 5 + [f"2021-05-06 07:41:0{n}" for n in range(5)]}
    columns |= {"seen": [spellings["seen"]] * 5 + ["pending"] * 5}
    kept = {"day": "2020-03-04", "slot": "08:00-09:00", "finding": "1583307719", "titre": "1:160"}
    write(tmp_path / "t.csv", **columns, **{name: [cell] * 10 for name, cell in kept.items()})
    found = columns_of(tmp_path, person=["t"])
    assert {column.name: column.values[0].value for column in found.values() if column.values} == kept
    assert {name: (c.minimum, c.maximum) for name, c in found.items() if c.withheld and (c.minimum or c.maximum)} == {
        "t.drawn": ("2020-03-04", "2021-05-06")
    }
    shown = columns_of(tmp_path, show=["drawn"])["t.drawn"]
    assert (shown.values, shown.minimum) == ([(spellings["drawn"], 5)], spellings["drawn"])


def test_awkward_names_and_cells_give_a_workbook_that_is_accepted(tmp_path):
    (source := tmp_path / "source").mkdir()
    for name in ("a_very_long_name_of_a_table_number_1", "a_very_long_name_of_a_table_number_2", "w[1]"):
        (source / f"{name}.csv").write_text("=1+1,kind,kind\n" + "=2+2,#N/A,a\x07b\n" * 5 + "x,y,z\n1,2,3,4\n")
    profile = suture.scan_source(source, suture.ScanOptions(person=["w[1]"]))
    assert (profile.tables[0].rows, profile.tables[0].unreadable) == (6, 1)
    suture.write_scan(profile, tmp_path / "scan.xlsx")
    assert len(accepted(tmp_path / "scan.xlsx")[2]) == 3
    book = openpyxl.load_workbook(tmp_path / "scan.xlsx")
    assert not {cell.data_type for sheet in book for row in sheet for cell in row} & {"f", "e"}
    assert [row[:3] for row in book["w_1_.csv"].values][1:] == [
        ("=2+2", 5, "#N/A"),
        ("List truncated...", None, "List truncated..."),
    ]


@pytest.mark.filterwarnings("ignore:Workbook contains no default style")
def test_the_workbook_is_laid_out_as_whiterabbits(corpus, tmp_path):
    case = corpus / "carrot/condition"
    suture.write_scan(suture.scan_source(next(case.rglob("persons.csv")).parent), tmp_path / "scan.xlsx")
    assert accepted(tmp_path / "scan.xlsx") == accepted(case / "scan_report.xlsx")


def test_a_database_keeps_its_own_types(tmp_path):
    with duckdb.connect(tmp_path / "s.duckdb") as db:
        db.execute("CREATE TABLE t AS SELECT 1e-7::DOUBLE AS dose, DATE '2020-02-29' AS seen FROM range(5)")
        db.execute("CREATE TABLE none (kind TEXT)")
    found = columns_of(tmp_path / "s.duckdb", person=["t"])
    assert {name: (c.type, c.maximum) for name, c in found.items()} == {
        "none.kind": ("text", None),
        "t.dose": ("float", "1e-07"),
        "t.seen": ("date", "2020-02-29"),
    }


def test_refusals(tmp_path):
    (tmp_path / "t.csv").write_text("1,1980-01-31\n2,1981-01-31\n")
    for arguments, message in (
        ([], "looks like a row of data"),
        (["-o", tmp_path / "scan.xlsx"], "taken for the source's data"),
        (["-o", tmp_path / "t.csv"], ".xlsx or .json"),
        (["--table", "u"], "no table 'u'"),
    ):
        done = CliRunner().invoke(command, ["scan", str(tmp_path), *map(str, arguments)])
        assert (done.exit_code, message in done.output) == (1, True)


@pytest.mark.parametrize("name", ["patient_id", "MRN", "Hospital Number", "subject", "id", "hadm_id", "Name", "who"])
def test_what_one_patient_has_in_many_rows_is_not_listed(tmp_path, name):
    ids = ["H0017"] * 6 + [f"H002{n}" for n in range(5)]
    cells = {
        "relative": ["Ann Secret"] * 6 + ["none"] * 5,
        "her_day": ["1950-02-03"] * 6 + ["2020-01-01"] * 5,
        "kg": [231] * 6 + [70] * 5,
        "taken": [f"2019-05-06 07:0{n}:00" for n in range(6)] + [f"2021-05-06 07:0{n}:00" for n in range(5)],
    }
    write(tmp_path / "t.csv", **{name: ids}, row_id=range(11), site_id=[1] * 11, **cells)
    found = columns_of(tmp_path)
    listed = {c.name: (c.values, c.minimum, c.maximum) for c in found.values() if c.values or c.minimum or c.maximum}
    expected = {
        "relative": ([("none", 5)], None, None),
        "her_day": ([("2020-01-01", 5)], None, "2020-01-01"),
        "kg": ([("70", 5)], "70", None),
        "taken": ([], None, "2021-05-06"),
    }
    # These may be the ids of visits, so dates are not shown.
    unsure = ("her_day", "taken") if name in ("hadm_id", "Name", "who") else ()
    assert listed == {column: figures for column, figures in expected.items() if column not in unsure}


@pytest.mark.parametrize("ids", [{}, {"id": range(12)}, {"hadm_id": [*range(6)] * 2}, {"zq": ["90017"] * 12}])
def test_no_name_or_number_is_listed_where_patients_cannot_be_counted(tmp_path, ids):
    secrets = {
        "a": "Secret",
        "b": "ann secret",
        "c": 9434765919,
        "d": "1950-02-03",
        "some_code": "SCRT50B43",
        "e": 51.5074,
    }
    plain = {"f": "F", "g": "yes", "h": "36.6"}
    write(tmp_path / "t.csv", **{name: [cell] * 12 for name, cell in (secrets | plain).items()}, **ids)
    found = columns_of(tmp_path).values()
    assert {c.name: c.values[0].value for c in found if c.values or c.minimum or c.maximum} == plain


def test_patients_are_counted_by_a_column_that_refers_to_another_table(tmp_path):
    people = list("abcdefghijkl")
    write(tmp_path / "people.csv", label=people)
    write(tmp_path / "events.csv", kind=["rare"] * 6 + ["usual"] * 12, whose=["a"] * 6 + people)
    assert columns_of(tmp_path)["events.kind"].values == [("usual", 12)]


def test_values_are_those_that_enough_patients_have(tmp_path):
    chance = random.Random(9)
    rows = [(chance.randrange(9), f"k{chance.randrange(30)}") for _ in range(200)]
    rows += [(who, "usual") for who in range(9, 300)]
    write(tmp_path / "t.csv", person_id=[who for who, _ in rows], kind=[kind for _, kind in rows])
    patients, counts = Counter(kind for _, kind in set(rows)), Counter(kind for _, kind in rows)
    assert dict(columns_of(tmp_path)["t.kind"].values) == {k: n for k, n in counts.items() if patients[k] >= 5}


def test_the_column_of_patients_can_be_named(tmp_path):
    write(tmp_path / "t.csv", kind=["x"] * 6, whose=["a"] * 6)
    assert columns_of(tmp_path)["t.kind"].values == [("x", 6)]
    write(tmp_path / "u.csv", kind=["usual"] * 6, n=range(6))
    assert columns_of(tmp_path, person=["u"])["u.kind"].values == [("usual", 6)]
    said = CliRunner().invoke(command, ["scan", str(tmp_path), "--person", "t.whose"]).output
    assert "--person u.COLUMN" in said and "usual" not in said
    assert ("x (6)" in said, "fewer than 5 patients have, by whose," in said) == (False, True)


@pytest.mark.parametrize("rows_each", [1, 6])
def test_the_longest_length_needs_enough_patients(tmp_path, rows_each):
    patients = [f"P{n}" for n in range(5)]
    write(tmp_path / "t.csv", patient_id=patients * rows_each, kin=["Annabel", "", "", "", ""] * rows_each)
    assert [column.max_length for column in columns_of(tmp_path).values()] == [2, None]
    assert [column.max_length for column in columns_of(tmp_path, min_cell_count=1).values()] == [2, 7]


@pytest.mark.parametrize("seed", range(2))
def test_small_tables_together_have_the_profiles_that_they_have_apart(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    kinds = {
        "patient_id": lambda n: f"P{chance.randrange(12)}",
        "mrn": lambda n: f"M{n}",
        "whose": lambda n: f"M{chance.randrange(14)}",
        "weight": lambda n: chance.choice(["1.5", "2.25", "70", ""]),
        "dose": lambda n: chance.choice(['"1,5"', '"2,25"']),
        "seen": lambda n: f"2020-01-0{chance.randint(1, 3)}",
        "left": lambda n: f"{chance.randint(12, 14)}/01/2020",
        "remark": lambda n: chance.choice(["a", "b"]) * 300,
    }
    for table in range(5):
        columns = chance.sample(sorted(kinds), 4)
        rows = [columns, *([kinds[column](n) for column in columns] for n in range(chance.randint(15, 40)))]
        (tmp_path / f"t{table}.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    together = suture.scan_source(tmp_path)
    monkeypatch.setattr("suture.quality.profiling._GROUP_COLUMNS", 0)
    assert together == suture.scan_source(tmp_path)
    assert any(column.values for table in together.tables for column in table.columns)
