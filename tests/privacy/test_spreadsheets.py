import csv
import random
import re
from zipfile import ZipFile

import duckdb
import pyarrow as pa
from pipeline.helpers import make_pipeline, run
from rules.harness import condition, rules
from web.grids import first_page

import suture
from suture.core.spreadsheet import as_text, as_text_in_arrow, as_text_in_sql, original_text, original_text_in_sql
from suture.core.sql import Dialect
from suture.web.actions.counted_rows import list_rows
from suture.web.actions.site import Site

WRITTEN = {"=1+1": "'=1+1", "@SUM(A1)": "'@SUM(A1)", "-ve": "'-ve", "'=x": "''=x", "'tis": "'tis", "-5.1": "-5.1"}
FORMULA_STEPS = [{"name": "people", "rules": "rules.json"}]
FORMULA_FILES = {
    "rules.json": rules(condition_occurrence=[condition()]),
    "source/patients.csv": "id,sex,born\n-P1,F,1980-04-17\n",
    "source/diagnoses.csv": "id,seen,code\n" + "".join(f"-P1,2021-03-14,{code}\n" for code in [*WRITTEN, "asthma"]),
}


def column(file, name):
    return {row[name] for row in csv.DictReader(file.read_text().splitlines(), delimiter="\t")}


def test_any_text_is_guarded_alike_in_sql_and_reads_back():
    chance = random.Random(3)
    cells = ["".join(chance.choices("'=+-@ \t\r\n1.a", k=chance.randint(0, 5))) for _ in range(3000)]
    query = f"SELECT {as_text_in_sql(Dialect(), 'cell')} FROM (SELECT unnest(?) AS cell)"
    guarded = [cell for (cell,) in duckdb.execute(query, [cells]).fetchall()]
    assert guarded == list(map(as_text, cells))
    assert list(map(original_text, guarded)) == cells
    assert as_text_in_arrow(pa.array(cells)).to_pylist() == guarded
    query = f"SELECT {original_text_in_sql(Dialect(), 'cell')} FROM (SELECT unnest(?) AS cell)"
    assert [cell for (cell,) in duckdb.execute(query, [guarded]).fetchall()] == cells


def test_a_runs_list_has_no_formula_and_gives_its_codes_back(tmp_path):
    run(make_pipeline(tmp_path, FORMULA_FILES, steps=FORMULA_STEPS, cdm="5.4"))
    assert column(tmp_path / "ledger/people/unmapped.tsv", "value") == set(WRITTEN.values())
    assert {row[2] for row in first_page(list_rows(Site(tmp_path), "people/unmapped.tsv")).rows} == set(WRITTEN)
    project = suture.MappingProject(tmp_path)
    suture.add_unmapped(project, vocabulary="Local")
    assert {code.code for code in project.codes().codes} == set(WRITTEN)


def test_tables_and_id_maps_stay_exact(tmp_path):
    make_pipeline(tmp_path, FORMULA_FILES)
    suture.run_map(tmp_path / "rules.json", tmp_path / "source", out := tmp_path / "out")
    assert column(out / "unmapped.tsv", "value") == set(WRITTEN.values())
    assert column(out / "person_ids.tsv", "SOURCE_SUBJECT") == {"-P1"}


def test_the_scan_report_can_be_read_as_rabbit_in_a_hat_reads_it(tmp_path):
    """It joins `xl/` to each target, looks for attributes as plain text, and needs every figure that it parses."""
    (tmp_path / "t.csv").write_text("kind,blank\n" + "a&b,\n" * 5)
    suture.write_scan(suture.scan_source(tmp_path / "t.csv", suture.ScanOptions(person=["t"])), tmp_path / "scan.xlsx")
    with ZipFile(tmp_path / "scan.xlsx") as book:
        links = re.findall("<Relationship [^>]+>", book.read("xl/_rels/workbook.xml.rels").decode())
        files = {re.search('Id="(.+?)"', link)[1]: "xl/" + re.search('Target="(.+?)"', link)[1] for link in links}
        named = re.findall('<sheet [^>]*name="(.+?)"[^>]*r:id="(.+?)"', book.read("xl/workbook.xml").decode())
        sheets = {name: book.read(files[key]).decode() for name, key in named}
    cell = '<c r="([A-Z]+[0-9]+)"[^>]*>(?:<is><t>|<v>)([^<]+)'
    fields, tables, values = (dict(re.findall(cell, sheets[n])) for n in ("Field Overview", "Table Overview", "t.csv"))
    assert [float(fields[f"{letter}3"]) for letter in "EFGHIJ"] == [0, 5, 5, 1, 0, 0]
    assert [tables[place] for place in ("A2", "C2", "D2")] == ["t.csv", "5", "5"]
    assert [values[place] for place in ("A1", "A2", "B2")] == ["kind", "a&amp;b", "5"]
