"""People's names are withheld by their values, from everything that is meant for sending."""

import pytest
from click.testing import CliRunner
from pipeline.helpers import make_pipeline, write_files

import suture
from suture.cli.root import suture as command
from suture.core.privacy.names import NAMES, is_a_name, names_among

PEOPLE = """Dr Qwilp; DR. QWILP; dr qwilp; Prof. Dr. Zxyl; Mrs Brown; MR PATEL; Nurse Okafor; seen by Dr Vrell
J. Vrell; Vrell, J.; Smith J; J White; VRELL, Zomp; Smith, John; SMITH^JOHN; John Smith; john smith; JOHN A SMITH
Mary Brown; Mark White; Burt293 Fisher429; José García; Jean-Pierre Dubois; Jürgen Müller; Pieter van der Berg
Giulia Rossi; Seán O'Brien; Priya Sharma; Wei Zhang; Mohammed Khan; Anna Kowalska; Иван Петров; Patel; O'Connor
Ann Vrell, MD; Clinic of Anna Weber; Margaret Vrell"""
LABELS = """White; Black; Asian; Hispanic or Latino; Black African; White British; Native Hawaiian; Male; Female
Home; Home Care; Day Case; Ward B; Ward 7; Long Term; Emergency Room; General Practice; Self; Other; Unknown; Private
MR Brain; MS relapsing; HLA-DR antigen; E. Coli; C. diff; Vitamin D; Hepatitis B; Candida Albicans; X-ray; WBC, Urine
Oral; Blood; Lung; Sodium; Glucose; Body Weight; Heart Rate; Red Blood Cells; Alkaline Phosphatase; Morphine Sulfate
ALT; Ohio; May; Monday; English; Christian; Medicare; Positive; Normal; High; Left; Maps to; LOINC; Measurement
Married; Final"""


def split(text):
    return [value.strip() for value in text.replace("\n", ";").split(";")]


def test_names_are_told_from_labels():
    assert [name for name in split(PEOPLE) if not is_a_name(name)] == []
    assert [label for label in split(LABELS) if names_among([label])] == []


def test_one_name_goes_alone_and_many_take_their_column_with_them():
    assert names_among(["Self", "GP", "Emergency", "Dr Vrell"]) == {"Dr Vrell"}
    assert not names_among(["Yes", "Not known"], frozenset(["Not known", "Not", "known"]))
    assert names_among(doctors := {"Patel", "smith", "Vrell", "White"}) == doctors


def test_a_profile_withholds_names_under_any_heading(tmp_path):
    columns = {
        "a": ["John Smith", "Zomp Vrell"],
        "b": ["Self", "GP", "Emergency", "Dr Qwilp"],
        "c": ["Xhosk Brilt", "Ulmp Trask"],
        "d": ["Gnorf", "Plimt"],
        "e": ["Serum iron", "Glucose"],
    }
    rows = [[f"P{n}", *(values[n % len(values)] for values in columns.values())] for n in range(40)]
    files = {
        "visits.csv": "\n".join(map(",".join, [["patient_id", *columns], *rows])),
        "providers.csv": "provider_id,name\n1,XHOSK BRILT\n2,Ulmp Trask\n",
        "rota.csv": "shift,surname\n1,Gnorf\n2,Plimt\n",
        "tests.csv": "code,name\n1,Serum iron\n2,Glucose\n",
    }
    write_files(tmp_path, files)

    def listed(**options):
        visits = suture.scan_source(tmp_path, suture.ScanOptions(**options)).tables[-1]
        return {column.name: column.withheld or sorted(dict(column.values)) for column in visits.columns[1:]}

    assert listed() == dict.fromkeys("acd", NAMES) | {"b": ["Emergency", "GP", "Self"], "e": ["Glucose", "Serum iron"]}
    assert listed(show=["visits.a"])["a"] == columns["a"]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["mimic-iv-demo", "synthea"])
def test_no_common_label_of_the_corpus_is_taken_for_a_name(corpus, source, monkeypatch):
    found = suture.scan_source(corpus / source).tables
    monkeypatch.setattr("suture.quality.profiling.names_among", lambda values, known: set())
    assert found == suture.scan_source(corpus / source).tables
    assert sum(len(column.values) for table in found for column in table.columns) > 400


def test_the_specification_withholds_names_and_an_export_points_them_out(tmp_path):
    recode = {"from": "ref", "recode": {"Anna Weber": "inside", "Self": "own", "GP": "outside", "Other": "rest"}}
    steps = [
        {"name": "pick", "sql": "pick.sql"},
        {"name": "copy", "load": {"from": "source.visits", "into": "target.copy", "map": {"kind": recode}}},
    ]
    script = "CREATE TABLE target.t AS SELECT * FROM source.visits\nWHERE ref <> 'Dr Qwilp' AND kind <> 'Day Case'"
    make_pipeline(tmp_path / "p", {"pick.sql": script, "source/visits.csv": "ref,kind\nSelf,x\n"}, steps=steps)
    pipeline = suture.Pipeline(tmp_path / "p")
    page = pipeline.docs(output=tmp_path / "spec.html").read_text("utf-8")
    assert [word in page for word in ("Qwilp", "Weber", "Day Case", "Self to own")] == [False, False, True, True]
    review = {each.file: each.literals for each in pipeline.export(tmp_path / "p.zip").to_review}
    (line,) = review.pop("pipeline.yaml")
    assert "Anna Weber" in (tmp_path / "p/pipeline.yaml").read_text().split("\n")[line - 1]
    assert review == {"pick.sql": [2]}


@pytest.mark.slow
def test_the_report_withholds_a_code_that_is_a_name(tmp_path):
    folder = tmp_path / "demo"
    assert CliRunner().invoke(command, ["demo", str(folder)]).exit_code == 0
    labs = folder / "extract/labs.csv"
    labs.write_text(labs.read_text().replace(",GLU,", ",Dr Qwilp,"))
    (pipeline := suture.Pipeline(folder)).run()
    result = pipeline.report(output=tmp_path / "report.html")
    assert "Dr Qwilp" in [line.code for line in result.reconciliation.concepts.lines]
    page = result.file.read_text("utf-8")
    assert "Qwilp" not in page
    assert "[withheld]" in page
