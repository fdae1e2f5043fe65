"""Suggestions go by each code's data, and by what the site has approved."""

import csv
import gzip
import zipfile

import pytest
from mappings.ward import GLUCOSE, cli, to
from pipeline.helpers import make_pipeline, write_files
from steps.test_mimic_labs import LABS
from vocabulary.clinic import write_clinic

import suture
from benchmarks.suites.suggestions import is_held_out
from suture.sharing.archive import export_pipeline
from suture.vocabulary.model import CodeProfile

pytestmark = pytest.mark.slow

RESULTS = [
    *((f"p{n}", "GLU", f"{90 + n},5", "mg/dl") for n in range(5)),
    *((f"p{n}", "GLU", "haemolysed", "") for n in range(5)),
    ("p0", "GLU", "<20", "mg/dl"),
    ("p5", "GLU", "5,1", "mmol/l"),
    *[("p0", "GLU", "Mrs Smith refused", "")] * 6,
    *[("p0", "NA", "131,5", "mmol/l")] * 6,
]


def test_a_codes_patients_units_and_values(ward, tmp_path):
    lines = "".join(f"{who};2020-01-01;{test};{test};{result};{unit}\n" for who, test, result, unit in RESULTS)
    write_files(ward, {"source/labs.csv": f"patient;taken;test;name;result;unit\n{lines}"})
    project = suture.MappingProject(ward)
    assert suture.add_column(project, "labs.test").notes == ()
    units, texts = {"mg/dl": 6, "mmol/l": 1}, {"haemolysed": 5}
    assert project.code("GLU").profile == CodeProfile(6, units, 7, (91.5, 92.5, 93.5), 11, texts)
    # One patient's values are never kept, however many rows they have.
    assert project.code("NA").profile == CodeProfile(1, {"mmol/l": 6}, 6)
    shown = cli(ward, "review", "GLU")
    assert "6 patients" in shown and "median 92.5 mg/dl" in shown

    project.decide("GLU", "approved", [to(GLUCOSE)])
    suture.generate_script(project)
    export_pipeline(tmp_path / "shared.zip", ward)
    with zipfile.ZipFile(tmp_path / "shared.zip") as archive:
        shared = b"".join(map(archive.read, archive.namelist()))
    assert b"GLU" in shared and b"haemolysed" not in shared and b"quartiles" not in shared


def test_codes_can_be_added_without_the_source(ward):
    (ward / "source/labs.csv").unlink()
    write_files(ward, {"codes.csv": "code,name,unit\nK,Potassium,mmol/L\n"})
    assert "were not collected" in cli(ward, "add", ward / "codes.csv", "--source-vocabulary", "Lab")
    assert suture.MappingProject(ward).code("K").profile.unit == "mmol/L"


def test_approved_mappings_teach_the_suggestions(tmp_path):
    codes = "code,name\nCa,Calcium\nOx,Oxalate\nZ1,Zzz qq\nZ2,zzz (QQ)\n"
    folder = make_pipeline(tmp_path / "site", {"codes.csv": codes}, cdm="5.4", steps=[])
    project = suture.MappingProject(folder, write_clinic(tmp_path / "athena"))
    suture.add_codes(project, folder / "codes.csv", vocabulary="Local")

    def first():
        suture.suggest_mappings(project)
        return [[match.concept.concept_id for match in project.code(code).suggestions[:1]] for code in ("Ox", "Z2")]

    assert first() == [[64], []]
    project.decide("Ca", "approved", [61])
    project.decide("Z1", "approved", [17])
    assert first() == [[63], [17]]
    assert project.code("Z2").suggestions[0].why == "approved for Z1 'Zzz qq'"
    # A code never learns from its own approval.
    assert suture.evaluate_mappings(project).ranks[1] is None


def test_units_and_values_help_on_mimics_labs(tmp_path, corpus):
    source, data = corpus / "mimic-iv-demo" / "hosp", corpus / "concept-mapping"
    with gzip.open(source / "labevents.csv.gz", "rt") as file:
        in_demo = {f"mimic-lab:{row['itemid']}" for row in csv.DictReader(file)}
    known = [each for each in suture.read_mapped_codes(data / "dev.csv") if each.code in in_demo]
    known = [each for each in known if not is_held_out(each.name)]
    known = [each._replace(code=each.code.partition(":")[2]) for each in known]
    files = {"suture.local.yaml": {"source": str(source)}}
    project = suture.MappingProject(
        make_pipeline(tmp_path, files, cdm="5.4", steps=[{"name": "labs", "standardise": LABS}])
    )
    suture.add_column(project, "labevents.itemid")
    profiles = {code.code: code.profile for code in project.codes(limit=None).codes}
    assert (profiles["50971"].patients, profiles["50971"].unit) == (100, "mEq/L")

    by_label, with_data = (
        suture.evaluate_suggestions(known, data / "pool", profiles=each).overall for each in (None, profiles)
    )
    assert with_data.within[1] >= by_label.within[1] + 0.03 and with_data.within[10] >= by_label.within[10]
