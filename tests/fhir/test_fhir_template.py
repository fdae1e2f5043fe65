"""The FHIR template, on an invented export that has each case and on the corpus's two exports."""

import gzip
import json
import re
from collections import Counter

import pytest
from click.testing import CliRunner
from fhir import export
from pipeline.helpers import contents, query, write_files

import suture
from benchmarks.__main__ import main as benchmark
from suture.core.stored import to_json

pytestmark = pytest.mark.slow


def convert(folder, files, edit=str):
    write_files(folder, export.VOCABULARY | {f"export/{name}": content for name, content in files.items()})
    pipeline = suture.Pipeline.init(folder / "p", template="fhir", source=folder / "export", vocab=folder / "vocab")
    (file := folder / "p/pipeline.yaml").write_text(edit(file.read_text()))
    pipeline.run()
    return pipeline


@pytest.fixture(scope="module")
def bulk(tmp_path_factory):
    return convert(tmp_path_factory.mktemp("bulk"), export.as_bulk_export(export.RESOURCES))


def found(pipeline, table, key, columns, where="TRUE"):
    """Maps each row's key to its other columns, with dates as text."""
    rows = query(pipeline.folder / "omop.duckdb", f"SELECT {key}, {columns} FROM {table} WHERE {where}")
    assert len({name for name, *_ in rows}) == len(rows)
    return {name: tuple(str(c) if hasattr(c, "year") else c for c in cells) for name, *cells in rows}


def fates(pipeline):
    counts = to_json(pipeline.ledger())["sources"]
    kinds = ("loaded", "filtered", "lost", "rejected", "excluded", "lookup", "unused", "unknown")
    return {name: {fate: table[fate] for fate in kinds if table[fate]} for name, table in counts.items()}


def test_every_resource_has_its_fate(bulk):
    assert fates(bulk) == {
        "allergyintolerance": {"loaded": 2, "filtered": 1, "lost": 1},
        "claim": {"unused": 1},
        "log": {"unused": 1},
        "condition": {"loaded": 14, "filtered": 6, "rejected": 2},
        "device": {"loaded": 2, "filtered": 3},
        "deviceusestatement": {"lookup": 1},
        "encounter": {"loaded": 2, "filtered": 3, "lost": 2},
        "immunization": {"loaded": 1, "filtered": 1},
        "medication": {"lookup": 2},
        "medicationadministration": {"loaded": 1, "filtered": 1},
        "medicationrequest": {"loaded": 4, "filtered": 4},
        "medicationstatement": {"loaded": 1, "filtered": 1},
        "observation": {"loaded": 14, "filtered": 2},
        "organization": {"loaded": 1},
        "patient": {"loaded": 3, "filtered": 1, "rejected": 1},
        "practitioner": {"loaded": 3},
        "practitionerrole": {"loaded": 1},
        "procedure": {"loaded": 6, "filtered": 2, "rejected": 2},
    }


def test_persons_and_deaths(bulk):
    columns = "gender_concept_id, year_of_birth, month_of_birth, day_of_birth, race_concept_id, ethnicity_concept_id"
    people = "person LEFT JOIN location USING (location_id) LEFT JOIN death USING (person_id)"
    assert found(bulk, people, "person_source_value", f"{columns}, city, death_date") == {
        "ann": (8532, 1980, 4, 17, 8515, 38003563, "New", None),
        "bob": (8507, 1950, None, None, 0, 0, None, "2021-02-28"),
        "cy": (0, 1990, 6, None, 0, 0, None, None),
    }


def test_visits_and_providers(bulk):
    visits = "visit_occurrence LEFT JOIN care_site USING (care_site_id) LEFT JOIN provider USING (provider_id)"
    columns = "visit_concept_id, visit_start_datetime, visit_end_date, care_site_name, provider_name, npi"
    columns += ", admitted_from_concept_id, discharged_to_concept_id, preceding_visit_occurrence_id IS NOT NULL"
    assert found(bulk, visits, "visit_source_value", columns) == {
        "IMP": (9201, "2020-01-01 23:30:00", "2020-01-03", "Clinic", "Jo Doe", "7", 8870, 8863, False),
        "AMB": (9202, "2020-03-01 00:00:00", "2020-03-01", None, None, None, None, None, True),
    }
    assert found(bulk, "provider JOIN care_site USING (care_site_id)", "npi", "care_site_name") == {"7": ("Clinic",)}


def test_every_kind_of_date_and_the_newest_version(bulk):
    columns = "condition_start_datetime, condition_end_date"
    assert found(bulk, "condition_occurrence", "condition_source_value", columns, "person_id = 1") == {
        "offset": ("2020-01-01 23:30:00.500000", "2020-02-29"),
        "year": ("2019-01-01 00:00:00", "2019-12-31"),
        "period": ("2018-05-01 00:00:00", "2018-06-02"),
        "age": ("2010-04-17 00:00:00", "2011-04-17"),
        "range": ("2000-04-17 00:00:00", None),
        "text": ("2020-03-01 00:00:00", None),
        "by-visit": ("2020-01-01 23:30:00", None),
        "newest": ("2020-03-01 00:00:00", None),
    }


def test_the_choice_among_codings(bulk):
    columns = "condition_source_value, condition_concept_id"
    assert found(bulk, "condition_occurrence", "year(condition_start_date)", columns, "person_id = 2") == {
        2001: ("100", 1),
        2002: ("E11", 3),
        2003: ("200", 2),
        2004: ("200", 2),
        2005: ("Sore knee", 0),
        2006: (None, 0),
    }


def test_every_form_of_reference(bulk):
    rows = "procedure_occurrence e JOIN person USING (person_id) LEFT JOIN provider p ON p.provider_id = e.provider_id"
    rows += " LEFT JOIN visit_occurrence USING (visit_occurrence_id)"
    assert found(
        bulk, rows, "procedure_source_value", "person_source_value, visit_source_value, provider_source_value"
    ) == {
        "absolute": ("ann", "IMP", None),
        "urn": ("ann", "IMP", "doc"),
        "conditional": ("ann", "IMP", "doc"),
        "logical": ("ann", None, None),
        "absent-visit": ("ann", None, None),
        "others-visit": ("bob", None, None),
    }


def test_every_kind_of_value(bulk):
    columns = "measurement_concept_id, operator_concept_id, value_as_number, unit_concept_id, range_low, range_high"
    measured = query(bulk.folder / "omop.duckdb", f"SELECT {columns}, measurement_type_concept_id FROM measurement")
    assert Counter(measured) == {(4, 4171756, 0.5, 11, 1, 2.5, 32856): 1, (5, None, 120, 11, None, None, 32817): 2}
    columns = "value_as_number, value_as_concept_id, value_source_value, unit_source_value"
    assert found(bulk, "observation", "observation_source_value", columns, "person_id = 1") == {
        "part": (None, 7, "260385009", None),
        "total": (7, None, "7", None),
        "item": (0, None, "0", None),
        "tiny": (-1.5e-07, None, "-1.5e-07", "mg"),
        "thousandths": (1.234, None, "1.234", "drops"),
        "unknown-code": (None, 0, "12345", None),
        "words": (None, 0, 'said "fine"', None),
        "yes": (None, 12, "true", None),
        "range": (None, 0, "5 to 10", "mg"),
        "ratio": (None, 0, "1:128", None),
        "moment": (None, 0, "2019-12-24", None),
        "time": (None, 0, "08:30:00", None),
        "span": (None, 0, "2019/2020", None),
        "absent": (None, None, "masked", None),
    }


def test_a_denied_finding_is_no_condition_and_only_a_normal_range_is_taken(tmp_path):
    def limits(low, kind=None):
        return {"low": export.mg(low), "high": export.mg(low + 1)} | ({"type": export.coded(kind)} if kind else {})

    finding, test = {"code": export.coded("sct:100")}, {"code": export.coded("loinc:1-1")}
    observations = [
        finding | {"valueBoolean": True},
        finding | {"valueCodeableConcept": export.coded("sct:373066001")},
        finding | {"valueBoolean": False},
        finding | {"valueCodeableConcept": export.coded("sct:260385009")},
        finding | {"dataAbsentReason": export.coded("own:not-asked")},
        test | {"valueQuantity": export.mg(1), "referenceRange": [limits(9, "own:critical"), limits(2, "own:normal")]},
        test | {"valueQuantity": export.mg(2), "referenceRange": [limits(9, "own:treatment")]},
        test | {"valueQuantity": export.mg(3), "referenceRange": [limits(2), limits(4)]},
    ]
    resources = [{"resourceType": "Patient", "id": "ann", "birthDate": "1980-04-17"}]
    for n, each in enumerate(observations, 1):
        resources.append({"resourceType": "Observation", "id": str(n), "issued": f"2020-01-0{n}", **export.ANN, **each})
    pipeline = convert(tmp_path, export.as_bulk_export(resources))
    conditions = found(pipeline, "condition_occurrence", "day(condition_start_date)", "condition_concept_id")
    assert conditions == {1: (1,), 2: (1,)}
    columns = "observation_concept_id, observation_source_value"
    assert found(pipeline, "observation", "value_source_value", columns) == dict.fromkeys(
        ("false", "260385009", "not-asked"), (0, "100")
    )
    ranges = found(pipeline, "measurement", "value_as_number", "range_low, range_high")
    assert ranges == {1: (2, 3), 2: (None, None), 3: (None, None)}


def test_drugs_wherever_they_are_named(bulk):
    columns = "drug_concept_id, drug_type_concept_id, drug_exposure_end_date, quantity, refills, route_concept_id"
    assert found(bulk, "drug_exposure", "drug_source_value", f"{columns}, coalesce(sig, lot_number)") == {
        "supply": (0, 32838, "2020-03-14", 28, 1, 14, "Twice a day"),
        "11": (8, 32838, "2020-03-30", None, None, None, None),
        "contained": (0, 32838, "2020-03-30", None, None, None, None),
        "Aspirin": (0, 32838, "2020-03-30", None, None, None, None),
        "22": (9, 32818, "2020-03-01", 5, None, None, None),
        "taken": (0, 32830, "2019-02-28", None, None, None, None),
        "03": (10, 32818, "2020-03-01", None, None, None, "007"),
    }


def test_allergies_and_devices(bulk):
    columns = "observation_concept_id, value_as_concept_id"
    allergies = found(bulk, "observation", "observation_source_value", columns, "person_id = 3")
    assert allergies == {"11": (43530807, 8), "400": (43530807, 13)}
    columns = "device_concept_id, device_exposure_start_date, device_exposure_end_date, unique_device_id"
    assert found(bulk, "device_exposure", "production_id", columns) == {
        "placed": (15, "2020-03-01", None, "0123"),
        "worn": (15, "2015-01-01", "2016-12-31", None),
    }


def test_a_row_is_shown_with_its_own_file_and_line(bulk):
    rows = bulk.ledger_rows("patient").rows
    assert [(row.cells["source_file"], row.source_line, row.fate, row.clause) for row in rows] == [
        ("Patient.001.ndjson.gz", 1, "filtered", "older version or copy of a resource, or a deleted one"),
        ("Patient.001.ndjson.gz", 4, "rejected", "blank, but required, in column birthDate"),
    ]
    traced = bulk.trace("drug_exposure", {"drug_source_value": "contained"})
    assert [line[:2] for line in traced.lines] == [("MedicationRequest.001.ndjson.gz", 2)]
    (lot,) = (cell for cell in bulk.trace("drug_exposure", {"lot_number": "007"}).fields if cell.column == "lot_number")
    assert list(map(str, lot.sources)) == ["source.immunization.lotNumber"]


def test_bundles_give_the_same_cdm_and_their_names_stay_in_the_source(bulk, tmp_path):
    pipeline = convert(tmp_path, export.as_bundles(export.RESOURCES))
    assert contents(pipeline.folder / "omop.duckdb") == contents(bulk.folder / "omop.duckdb")
    assert fates(pipeline) | {"log": {"unused": 1}} == fates(bulk)
    entry = [resource["id"] for resource in export.RESOURCES].index("pill")
    (row, _) = pipeline.ledger_rows("medication").rows
    assert (row.cells["source_file"], row.source_line) == (f"Ann_Secret_{entry // 40}.json", entry % 40 + 1)
    assert "From Ann_Secret_0.json, entry 8" in list(pipeline.trace("person", 2).summary())
    for file in filter(lambda path: path.is_file(), pipeline.folder.rglob("*")):
        assert not any(text in file.read_bytes() for text in (b"Secret", b"MRN1", b"SSN1")), file


def test_an_export_of_few_types_and_elements_and_then_a_later_one_with_the_same_ids(tmp_path):
    def patients(*names):
        return [{"resourceType": "Patient", "id": name, "birthDate": "1980"} for name in names]

    def conditions(**years):
        cases = [(name, {"onsetDateTime": year}) for name, year in years.items()]
        return list(export.resources("Condition", export.ANN, "code", cases))

    def ids():
        return found(pipeline, "condition_occurrence", "condition_source_value", "condition_occurrence_id, person_id")

    pipeline = convert(tmp_path, export.as_bulk_export([*patients("ann"), *conditions(cough="2020")]))
    assert ids() == {"cough": (1, 1)}
    later = [*patients("al", "ann"), *conditions(ache="2020", cough="2019")]
    write_files(tmp_path / "export", export.as_bulk_export(later))
    pipeline.run()
    assert ids() == {"cough": (1, 1), "ache": (2, 1)}


def replaced_by(name):
    return {"link": [{"type": "replaced-by", "other": export.to(f"Patient/{name}")}]}


def with_opt_outs(text):
    return re.sub("(?m)^# (exclude_persons|  )", r"\1", text)


def test_deleted_resources_are_left_out_and_merged_patients_are_one_person(tmp_path):
    def deletion(name, **response):
        return {"request": {"method": "DELETE", "url": f"Condition/{name}"}, "response": response}

    links = [("ann", {}), ("old", replaced_by("ann")), ("older", replaced_by("old")), ("stray", replaced_by("absent"))]
    cases = [("kept", {}), ("gone", {}), ("again", {"meta": {"lastUpdated": "2024-02-01T00:00:00Z"}})]
    cases += [(name, {"subject": export.to(f"Patient/{name}")}) for name in ("old", "older")]
    resources = [
        *export.resources("Patient", {"birthDate": "1980"}, None, links),
        *export.resources("Condition", export.ANN | {"onsetDateTime": "2020"}, "code", cases),
    ]
    entries = [deletion("gone"), deletion("again", lastModified="2024-01-01T00:00:00Z"), deletion("unknown")]
    deleted = json.dumps({"resourceType": "Bundle", "type": "transaction", "entry": entries})
    pipeline = convert(tmp_path, export.as_bulk_export(resources) | {"deleted.ndjson": deleted})
    assert found(pipeline, "person", "person_source_value", "person_id") == {"ann": (1,)}
    conditions = found(pipeline, "condition_occurrence", "condition_source_value", "person_id")
    assert conditions == dict.fromkeys(["kept", "again", "old", "older"], (1,))
    counts = fates(pipeline)
    assert (counts["condition"], counts["patient"]) == ({"loaded": 4, "filtered": 1}, {"loaded": 1, "filtered": 3})


def test_the_resources_of_a_patient_who_opted_out_are_excluded(tmp_path):
    files = export.as_bulk_export(export.RESOURCES) | {"opt_outs.csv": "id\nbob\ncy\n"}
    pipeline = convert(tmp_path, files, with_opt_outs)
    excluded = {name: each["excluded"] for name, each in fates(pipeline).items() if "excluded" in each}
    assert excluded == {"patient": 2, "condition": 6, "procedure": 1, "allergyintolerance": 4}
    assert list(found(pipeline, "person", "person_source_value", "1")) == ["ann"]
    assert not re.search(r"\b(bob|cy)\b", str(contents(pipeline.folder / "omop.duckdb")))


def test_a_merged_patient_is_one_person_to_an_opt_out_and_to_reconcile(tmp_path):
    links = [("ann", {}), ("anne", replaced_by("ann") | {"gender": "male"}), ("bob", {}), ("bert", replaced_by("bob"))]
    about = [(f"of-{name}", {"subject": export.to(f"Patient/{name}")}) for name, _ in links]
    resources = [
        *export.resources("Patient", {"birthDate": "1980", "gender": "female"}, None, links),
        *export.resources("Encounter", {"status": "finished", "period": {"start": "2020"}}, None, about),
    ]
    pipeline = convert(tmp_path, export.as_bulk_export(resources) | {"opt_outs.csv": "id\nbert\n"}, with_opt_outs)
    assert list(found(pipeline, "person", "person_source_value", "1")) == ["ann"]
    assert fates(pipeline)["encounter"] == {"loaded": 2, "excluded": 2}
    assert not re.search(r"\b(bob|bert)\b", str(contents(pipeline.folder / "omop.duckdb")))
    result = pipeline.reconcile()
    figures = map(result.statistics.figure, ("patients", "female", "visits", "visit_patients"))
    assert [(figure.source, figure.target) for figure in figures] == [(1, 1), (1, 1), (2, 2), (1, 1)]
    assert not result.faults


def test_a_later_merge_into_an_excluded_record_removes_the_published_person(tmp_path):
    def patients(**bob):
        usual = {"birthDate": "1980", "address": [{"city": "Larkfield"}]}
        return export.as_bulk_export(
            list(export.resources("Patient", usual, None, [("ann", {}), ("bob", bob), ("cy", {})]))
        )

    pipeline = convert(tmp_path, patients() | {"opt_outs.csv": "id\ncy\n"}, with_opt_outs)
    pipeline.run(sample=2)
    write_files(tmp_path / "export", patients(link=[{"type": "replaces", "other": export.to("Patient/cy")}]))
    pipeline.run()
    assert list(found(pipeline, "person", "person_source_value", "1")) == ["ann"]
    assert not re.search(r"\b(bob|cy)\b", str(contents(pipeline.folder / "omop.duckdb")))
    assert not (pipeline.folder / ".suture/sample.duckdb").exists()


def resources_in(folder):
    for file in folder.glob("*.gz"):
        text = gzip.decompress(file.read_bytes())
        is_bundle = file.name.endswith(".json.gz")
        yield from (
            (e["resource"] for e in json.loads(text)["entry"]) if is_bundle else map(json.loads, text.splitlines())
        )


@pytest.mark.parametrize("name", ["bulk", "bundles"])
def test_the_corpus_converts_whole(corpus, tmp_path, name):
    source = corpus / "fhir" / name
    pipeline = suture.Pipeline.init(tmp_path, template="fhir", source=source, vocab=corpus / "vocabulary")
    # A run that fails an integrity check raises.
    pipeline.run()
    resources = list(resources_in(source))
    counts = Counter(resource["resourceType"].lower() for resource in resources)
    unused = {"location", "careplan", "careteam", "claim", "diagnosticreport", "explanationofbenefit"}
    # Nothing in these exports says when a device was used.
    others = dict.fromkeys(unused, "unused") | {"device": "filtered"}
    wanted = {kind: {others.get(kind, "loaded"): rows} for kind, rows in counts.items()}
    assert {kind: each for kind, each in fates(pipeline).items() if each and kind != "log"} == wanted
    quantities = Counter(
        (result["code"]["coding"][0]["code"], float(result["valueQuantity"]["value"]), result["valueQuantity"]["code"])
        for resource in resources
        for result in (resource, *resource.get("component", ()))
        if "valueQuantity" in result
    )
    numbers = "SELECT {0}_source_value, value_as_number, unit_source_value FROM {0} WHERE value_as_number IS NOT NULL"
    arrived = " UNION ALL ".join(map(numbers.format, ("measurement", "observation")))
    assert Counter(query(tmp_path / "omop.duckdb", arrived)) == quantities
    assert bool(quantities) == (name == "bundles")
    for table in ("condition_occurrence", "drug_exposure", "procedure_occurrence", "measurement"):
        assert not query(tmp_path / "omop.duckdb", f"FROM {table} WHERE visit_occurrence_id IS NULL")
    assert not query(tmp_path / "omop.duckdb", "FROM visit_occurrence WHERE provider_id + care_site_id IS NULL")


def test_the_benchmark_runs_and_both_sides_have_every_resource(tmp_path):
    result = CliRunner().invoke(benchmark, ["fhir", "--quick", "--folder", str(tmp_path)])
    assert result.exit_code == 0, result.output
    assert "5 patients" in result.stdout


def test_another_servers_patient_is_not_the_local_one_with_that_id(tmp_path):
    own, other = "https://Example.org:443/fhir/Patient/", "https://example.org/other/Patient/"
    resources = [
        {"resourceType": "Patient", "id": name, "gender": "male", "birthDate": "1970", "link": links}
        for name, links in {"7": [], "8": [], "9": [{"type": "seealso", "other": export.to(f"{other}8")}]}.items()
    ]
    resources += [
        {"resourceType": "Procedure", "id": code, "status": "completed", "performedDateTime": "2020"}
        | {"code": {"text": code}, "subject": export.to(subject)}
        for code, subject in {"own": f"{own}7", "other": f"{other}7", "opted out": f"{own}8"}.items()
    ]
    with pytest.raises(suture.SutureError, match=r"(?s)not known to be the export's own.*`servers: "):
        convert(tmp_path, export.as_bulk_export(resources) | {"opt_outs.csv": "id\n8\n"}, with_opt_outs)
    file = tmp_path / "p/pipeline.yaml"
    file.write_text(file.read_text().replace("&servers []", "&servers [https://example.org/fhir/]"))
    (pipeline := suture.Pipeline(file.parent)).run()
    assert set(found(pipeline, "person", "person_source_value", "1")) == {"7", "9"}
    assert fates(pipeline)["procedure"] == {"loaded": 1, "rejected": 1, "excluded": 1}
    assert set(found(pipeline, "procedure_occurrence", "procedure_source_value", "1")) == {"own"}
