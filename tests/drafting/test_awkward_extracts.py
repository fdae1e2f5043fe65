"""Extracts on which a plausible guess would load wrong rows. The draft gets them right, or asks."""

from collections import Counter
from datetime import datetime, timedelta

import pytest
from drafting import hospitals, invented

pytestmark = pytest.mark.slow


def day(text, layout="%d/%m/%Y"):
    return datetime.strptime(text, layout).date()


@pytest.mark.parametrize("shift", [0, 672], ids=["a few numbers", "all numbers"])
def test_patient_numbers_that_two_sites_share_keep_every_step_waiting(drafted, shift):
    source = hospitals.two_sites()
    for row in (row for rows in source.values() for row in rows if row["locatie"] == "ZUI"):
        row["patientnr"] -= shift
    site = drafted(source, delimiter=";")
    assert not any(step.enabled for step in site.draft.steps)
    assert "Is a person known only by `locatie` and `patientnr` together?" in site.questions


def test_visits_that_are_numbered_within_each_patient(drafted):
    source = {name: [row for row in rows if row["locatie"] == "NRD"] for name, rows in hospitals.two_sites().items()}
    unknown = source["patienten"][0]
    unknown["geboortejaar"] = 9999
    source["patienten"].append(source["patienten"][1] | {"geboortejaar": 1931})
    site = drafted(source, delimiter=";")
    assert not site.disabled and "Which row is right? A run loads the first" in site.questions
    assert site.run()["patienten"]["rejected"] == 2
    people = [(str(row["patientnr"]), row["geboortejaar"]) for row in source["patienten"][1:-1]]
    assert site.rows("SELECT person_source_value, year_of_birth FROM person") == sorted(people)
    seen = {(row["patientnr"], row["volgnr"]): day(row["datum"], "%d-%m-%Y") for row in source["contacten"]}
    diagnoses = [row for row in source["diagnosen"] if row["patientnr"] != unknown["patientnr"]]
    events = [(str(row["patientnr"]), seen[row["patientnr"], row["volgnr"]], row["icd10"]) for row in diagnoses]
    # A row is linked to its visit by the day, so not if the patient had two on that day.
    visits = Counter(event[:2] for event in events)
    wanted = [(*event, visits[event[:2]] == 1) for event in events]
    assert site.events("condition_occurrence", "visit_occurrence_id IS NOT NULL") == sorted(wanted)


def test_what_was_only_booked_or_is_still_due_is_not_loaded(drafted):
    source = hospitals.surgery()
    site = drafted(source)
    assert not site.disabled and set(site.draft.unplaced) == {"clinicians", "next_of_kin"}
    site.run()

    assert site.count("person") == len(source["register"])
    attended = [(row["visit"], day(row["date"])) for row in source["appointments"] if row["status"] == "Attended"]
    assert site.rows("SELECT visit_source_value, visit_end_date FROM visit_occurrence") == sorted(attended)
    problems = [(row["ref"], day(row["onset"] or row["recorded"]), row["code"]) for row in source["problems"]]
    assert site.events("condition_occurrence") == sorted(problems)
    done = [(row["ref"], day(row["performed"]), row["procedure"]) for row in source["operations"] if row["performed"]]
    assert site.events("procedure_occurrence") == sorted(done)
    doses = [(row["ref"], day(row["given"]), row["cvx"], day(row["given"])) for row in source["vaccinations"]]
    assert site.events("drug_exposure", "drug_exposure_end_date") == sorted(doses)
    vitals = []
    for row in source["vitals"]:
        systolic, diastolic = map(int, row["bp"].split("/"))
        values = {"weight": row["weight"], "pulse": row["pulse"], "bp systolic": systolic, "bp diastolic": diastolic}
        vitals += [(row["ref"], day(row["date"]), code, value) for code, value in values.items() if value > 0]
    assert site.events("measurement", "value_as_number") == sorted(vitals)
    weights = sum(row["weight"] > 0 for row in source["vitals"])
    assert site.pipeline.mappings().code("weight").rows == weights


def test_flags_and_a_second_table_of_visits_are_asked_about(drafted):
    source = hospitals.clinique()
    site = drafted(source, delimiter=";")
    assert site.disabled == {"diagnostics", "traitements"}
    for words in ("`diagnostics.annule` marks", "`traitements.administre` marks", "`consultations` visits too?"):
        assert words in site.questions
    site.run()
    units = {row["code"]: row["unite"] for row in source["analyses"]}
    results = [
        (row["ipp"], day(row["jour"]), row["code"], float(row["valeur"].replace(",", ".")), units[row["code"]])
        for row in source["biologie"]
    ]
    assert site.events("measurement", "value_as_number", "unit_source_value") == sorted(results)


def test_row_numbers_do_not_look_up_the_diagnoses_of_other_visits(drafted):
    source, old = invented.renamed(hospitals.clinique(), 1)
    enabled = [step for step in drafted(source).draft.steps if step.enabled]
    assert {old[table] for step in enabled for table in step.reads} == {"malades", "sejours", "biologie", "analyses"}


def test_staff_and_the_parts_of_a_stay_are_asked_about(drafted):
    source = hospitals.ward_system()
    assert "Are the patients in `henkilokunta` or `asiakkaat`?" in drafted(source).questions
    del source["henkilokunta"]
    site = drafted(source)
    assert "Those with the same `jakso` may be parts of one." in site.questions
    assert [step.name for step in site.draft.steps if step.enabled] == ["people", "tutkimukset", "derived"]


def test_values_that_only_look_like_a_sex_a_result_or_a_diagnosis(drafted):
    source = hospitals.surgery()
    people = [
        {"ref": row["ref"], "dob": row["dob"], "a": "MMMMMMWWSD"[n % 10]} for n, row in enumerate(source["register"])
    ]
    history = [
        {"ref": row["ref"], "day": row["recorded"], "code": row["code"], "who": ["Mother", "Father"][n % 2]}
        for n, row in enumerate(source["problems"])
    ]
    labs = [
        {"ref": row["ref"], "day": row["date"], "code": "29463-7", "value": row["weight"], "unit": "kg"}
        for row in source["vitals"]
    ]
    site = drafted({"people": people, "history": history, "labs": labs})
    assert site.disabled == {"history", "labs"}
    for words in ("Where is the sex", "`who` names relatives", "in `labs.value` stand for a missing result?"):
        assert words in site.questions


def test_the_day_of_an_order_and_the_expiry_of_a_pack_are_not_when_things_happened(drafted):
    source, layout = hospitals.surgery(), "%d/%m/%Y"
    labs, drugs = [], []
    for n, row in enumerate(row for row in source["vitals"] if row["weight"] > 0):
        earlier, later = ((day(row["date"]) + timedelta(days)).strftime(layout) for days in (-5 - n % 9, 300 + n))
        labs.append({"ref": row["ref"], "a": earlier, "b": row["date"], "code": "29463-7", "value": row["weight"]})
        drugs.append({"ref": row["ref"], "a": row["date"], "b": later, "code": list(invented.DRUGS)[n % 2]})
    named = [{"ordered" if name == "a" else name: cell for name, cell in row.items()} for row in labs]
    site = drafted({"people": source["register"], "labs": labs, "drugs": drugs})
    assert site.disabled == {"labs"} and "done on `a`, or days later on `b`?" in site.questions
    site.run()
    wanted = [(row["ref"], day(row["a"]), row["code"], day(row["a"])) for row in drugs]
    assert site.events("drug_exposure", "drug_exposure_end_date") == sorted(wanted)
    site = drafted({"people": source["register"], "labs": named})
    assert not site.disabled and "start: b\n" in (site.folder / "pipeline.yaml").read_text()
