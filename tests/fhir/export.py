"""An invented FHIR export with a case of each rule, and a vocabulary for it.

Each event has its own id as the code of an unknown system, unless the case is about codes, so that tests can find its row.
"""

# A case is easier to read on one line.
# ruff: noqa: E501
import gzip
import json

from steps.coded import VALID, athena

SYSTEMS = {
    "sct": "http://snomed.info/sct",
    "loinc": "http://loinc.org",
    "rx": "http://www.nlm.nih.gov/research/umls/rxnorm",
    "icd": "http://hl7.org/fhir/sid/icd-10-cm",
    "cvx": "http://hl7.org/fhir/sid/cvx",
    "own": "https://hospital.example/codes",
}
CONCEPTS = {
    1: ("SNOMED", "100", "Condition"),
    2: ("SNOMED", "200", "Condition"),
    3: ("ICD10CM", "E11", "Condition"),
    4: ("LOINC", "1-1", "Measurement"),
    5: ("LOINC", "2-2", "Measurement"),
    6: ("SNOMED", "300", "Measurement"),
    7: ("SNOMED", "260385009", "Meas Value"),
    8: ("RxNorm", "11", "Drug"),
    9: ("RxNorm", "22", "Drug"),
    10: ("CVX", "03", "Drug"),
    11: ("UCUM", "mg", "Unit"),
    12: ("SNOMED", "373066001", "Meas Value"),
    13: ("SNOMED", "400", "Observation", "Substance"),
    14: ("SNOMED", "500", "Route"),
    15: ("SNOMED", "600", "Device"),
    43530807: ("SNOMED", "609328004", "Observation"),
}
VOCABULARY = athena(
    concept=[(n, c, d, v, [*kind, "Class"][0], "S", c, *VALID, "") for n, (v, c, d, *kind) in CONCEPTS.items()],
    concept_relationship=[(n, n, "Maps to", *VALID, "") for n in CONCEPTS],
    concept_ancestor=[(8, 8, 0, 0)],
)


def coded(*codes):
    return {"coding": [{"system": SYSTEMS[code.split(":")[0]], "code": code.split(":")[1]} for code in codes]}


def to(reference):
    return {"reference": reference}


def mg(value, **more):
    return {"value": value, "unit": "milligram", "system": "http://unitsofmeasure.org", "code": "mg", **more}


def years(value):
    return {"value": value, "code": "a"}


def named(system, value):
    return [{"system": system, "value": value}]


def us_core(kind, *codes):
    parts = [{"url": "ombCategory", "valueCoding": {"code": code}} for code in codes]
    return {"url": f"http://hl7.org/fhir/us/core/StructureDefinition/us-core-{kind}", "extension": parts}


def resources(kind, usual, code, cases):
    """Gives a resource for each id and its elements, on top of the usual ones. An element that is None is left out."""
    for name, elements in cases:
        whole = {
            "resourceType": kind,
            "id": name,
            **({code: coded(f"own:{name}")} if code else {}),
            **usual,
            **elements,
        }
        yield {element: value for element, value in whole.items() if value is not None}


def statuses(*names):
    return [(name, {"status": name}) for name in names]


ANN, DAY = {"subject": to("Patient/ann")}, "2020-03-01"
ERROR, REFUTED = ({"verificationStatus": coded(f"own:{code}")} for code in ("entered-in-error", "refuted"))
DRUG, NO_DRUG = "medicationCodeableConcept", {"medicationCodeableConcept": None}
# fmt: off
RESOURCES = [
    *resources("Organization", {}, None, [
        ("clinic", {"name": "Clinic", "identifier": named("urn:orgs", "9"), "address": [{"city": "Larkfield"}]}),
    ]),
    *resources("Practitioner", {}, None, [
        ("doc", {"name": [{"given": ["Jo"], "family": "Doe"}], "identifier": named("http://hl7.org/fhir/sid/us-npi", "7")}),
        ("twin1", {"identifier": named("urn:staff", "1")}),
        ("twin2", {"identifier": named("urn:staff", "1")}),
    ]),
    *resources("PractitionerRole", {}, None, [
        ("role", {"practitioner": to("Practitioner/doc"), "organization": {"identifier": named("urn:orgs", "9")[0]}}),
    ]),
    *resources("Patient", {}, None, [
        ("ann", {
            "gender": "female", "birthDate": "1980-04-17", "identifier": [*named("urn:mrn", "MRN1"), *named("urn:ssn", "SSN1")],
            "name": [{"family": "Secret"}], "address": [{"use": "old", "city": "Old"}, {"use": "home", "city": "New"}],
            "extension": [us_core("race", "2028-9"), us_core("ethnicity", "2135-2")], "meta": {"versionId": "10"},
        }),
        ("ann", {"gender": "male", "birthDate": "1900", "meta": {"versionId": "9"}}),
        ("bob", {"gender": "male", "birthDate": "1950", "deceasedDateTime": "2021-02", "extension": [us_core("race", "2028-9", "2106-3")]}),
        ("cy", {"gender": "other", "birthDate": "1990-06", "deceasedBoolean": True}),
        ("unborn", {}),
    ]),
    *resources("Encounter", ANN | {"period": {"start": DAY}, "class": {"code": "AMB"}}, None, [
        ("stay", {
            "class": {"code": "IMP"}, "period": {"start": "2020-01-01T23:30:00-05:00", "end": "2020-01-03T00:10:00+09:00"},
            "identifier": named("urn:visits", "V1"), "serviceProvider": to("Organization?identifier=urn:orgs|9"),
            "participant": [{"individual": to("Practitioner/twin1")}, {"type": [coded("own:ATND")], "individual": to("PractitionerRole/role")}],
            "hospitalization": {"admitSource": coded("own:emd"), "dischargeDisposition": coded("own:snf")},
        }),
        ("open", {}),
        ("of-nobody", {"subject": to("Patient/absent")}),
        ("undated", {"period": None}),
        *statuses("entered-in-error", "cancelled", "planned"),
    ]),
    *resources("Condition", ANN | {"recordedDate": DAY}, "code", [
        ("offset", {"onsetDateTime": "2020-01-01T23:30:00.5-05:00", "abatementDateTime": "2020-02"}),
        ("year", {"onsetDateTime": "2019", "abatementDateTime": "2019"}),
        ("period", {"onsetPeriod": {"start": "2018-05"}, "abatementPeriod": {"end": "2018-06-02"}}),
        ("age", {"onsetAge": years(30), "abatementAge": years(31)}),
        ("range", {"onsetRange": {"low": years(20), "high": years(25)}}),
        ("text", {"onsetString": "as a child"}),
        ("by-visit", {"recordedDate": None, "encounter": to("Encounter/stay")}),
        ("undated", {"recordedDate": None}),
        ("no-such-day", {"onsetDateTime": "2020-02-30"}),
        ("error", ERROR),
        ("refuted", REFUTED),
        ("modified", {"modifierExtension": [{"url": "urn:not", "valueBoolean": True}]}),
        ("versions", {"code": coded("own:newest"), "meta": {"lastUpdated": "2020-01-01T09:00:00-05:00"}}),
        ("versions", {"code": coded("own:older"), "meta": {"lastUpdated": "2020-01-01T10:00:00Z"}}),
        ("withdrawn", {"meta": {"versionId": "1"}}),
        ("withdrawn", ERROR | {"meta": {"versionId": "2"}}),
    ]),
    *resources("Condition", {"subject": to("Patient/bob")}, None, [
        ("snomed-first", {"code": coded("own:x", "icd:E11", "sct:100"), "recordedDate": "2001-01-01"}),
        ("known-first", {"code": coded("sct:999", "icd:E11"), "recordedDate": "2002-01-01"}),
        ("selected", {"code": {"coding": [*coded("sct:100")["coding"], coded("sct:200")["coding"][0] | {"userSelected": True}]}, "recordedDate": "2003-01-01"}),
        ("in-order", {"code": coded("sct:200", "sct:100"), "recordedDate": "2004-01-01"}),
        ("only-text", {"code": {"text": "Sore knee"}, "recordedDate": "2005-01-01"}),
        ("no-code", {"recordedDate": "2006-01-01"}),
    ]),
    *resources("Procedure", ANN | {"performedDateTime": DAY}, "code", [
        ("absolute", {"subject": to("https://example.org/fhir/Patient/ann/_history/3"), "encounter": to("Encounter/stay/_history/1")}),
        ("urn", {"subject": to("urn:uuid:ann"), "encounter": to("urn:uuid:stay"), "performer": [{"actor": to("urn:uuid:doc")}]}),
        ("conditional", {
            "subject": to("Patient?identifier=urn:mrn%7CMRN1"), "encounter": to("Encounter?identifier=V1"),
            "performer": [{"actor": to("Practitioner?identifier=http://hl7.org/fhir/sid/us-npi|7")}],
        }),
        ("logical", {"subject": {"identifier": named("urn:mrn", "MRN1")[0]}, "focalDevice": [{"manipulated": to("Device/placed")}]}),
        ("absent-visit", {"encounter": to("Encounter/absent"), "performer": [{"actor": to("Practitioner?identifier=urn:staff|1")}]}),
        ("others-visit", {"subject": to("Patient/bob"), "encounter": to("Encounter/stay")}),
        ("absent-patient", {"subject": to("Patient/absent")}),
        ("of-a-group", {"subject": to("Group/ann")}),
        *statuses("not-done", "entered-in-error"),
    ]),
    *resources("Observation", ANN | {"effectiveDateTime": DAY}, "code", [
        ("quantity", {
            "code": coded("sct:300", "loinc:1-1"), "valueQuantity": mg(0.5, comparator="<"), "category": [coded("own:laboratory")],
            "referenceRange": [{"low": mg(1), "high": mg(2.5)}],
        }),
        ("panel", {"component": [
            {"code": coded("loinc:2-2"), "valueQuantity": mg(120)},
            {"code": coded("loinc:2-2"), "valueQuantity": mg(120)},
            {"code": coded("own:part"), "valueCodeableConcept": coded("sct:260385009")},
        ]}),
        ("total", {"valueInteger": 7, "component": [{"code": coded("own:item"), "valueInteger": 0}]}),
        ("tiny", {"valueQuantity": mg(-1.5e-07)}),
        ("thousandths", {"valueQuantity": {"value": 1.234, "unit": "drops"}}),
        ("unknown-code", {"valueCodeableConcept": coded("sct:12345")}),
        ("words", {"valueString": 'said "fine"'}),
        ("yes", {"valueBoolean": True}),
        ("range", {"valueRange": {"low": mg(5), "high": mg(10)}}),
        ("ratio", {"valueRatio": {"numerator": {"value": 1}, "denominator": {"value": 128}}}),
        ("moment", {"valueDateTime": "2019-12-24"}),
        ("time", {"valueTime": "08:30:00"}),
        ("span", {"valuePeriod": {"start": "2019", "end": "2020"}}),
        ("absent", {"dataAbsentReason": coded("own:masked"), "effectiveDateTime": None, "issued": "2020-03-01T01:00:00Z"}),
        *statuses("entered-in-error", "cancelled"),
    ]),
    *resources("Medication", {}, None, [
        ("pill", {"code": coded("own:pill", "rx:11")}),
        ("mixture", {"ingredient": [{"itemCodeableConcept": coded("rx:22")}]}),
    ]),
    *resources("MedicationRequest", ANN | {"authoredOn": DAY}, DRUG, [
        ("supply", {
            "dispenseRequest": {"quantity": mg(28), "expectedSupplyDuration": {"value": 2, "code": "wk"}, "numberOfRepeatsAllowed": 1},
            "dosageInstruction": [{"text": "Twice a day", "route": coded("sct:500")}],
        }),
        ("referenced", NO_DRUG | {"medicationReference": to("Medication/pill")}),
        ("contained", NO_DRUG | {"medicationReference": to("#b"), "contained": [
            {"resourceType": "Medication", "id": "a", "code": coded("own:wrong")},
            {"resourceType": "Medication", "id": "b", "code": coded("own:contained")},
        ]}),
        ("absent-drug", NO_DRUG | {"medicationReference": to("Medication/absent") | {"display": "Aspirin"}}),
        ("forbidden", {"doNotPerform": True}),
        ("proposed", {"intent": "proposal"}),
        *statuses("entered-in-error", "cancelled"),
    ]),
    *resources("MedicationAdministration", ANN, DRUG, [
        ("given", NO_DRUG | {"medicationReference": to("Medication/mixture"), "effectiveDateTime": DAY, "dosage": {"dose": mg(5)}}),
        *statuses("not-done"),
    ]),
    *resources("MedicationStatement", ANN, DRUG, [
        ("taken", {"effectivePeriod": {"start": "2019", "end": "2019-02"}}),
        *statuses("not-taken"),
    ]),
    *resources("Immunization", {"patient": to("Patient/ann"), "occurrenceDateTime": DAY}, "vaccineCode", [
        ("vaccine", {"vaccineCode": coded("cvx:03"), "lotNumber": "007"}),
        *statuses("not-done"),
    ]),
    *resources("AllergyIntolerance", {"patient": to("Patient/cy"), "recordedDate": DAY}, "code", [
        ("to-a-drug", {"code": coded("rx:11")}),
        ("to-a-food", {"code": coded("sct:400")}),
        ("undated", {"recordedDate": None}),
        ("refuted", REFUTED),
    ]),
    *resources("Device", {"patient": to("Patient/ann"), "type": coded("sct:600")}, None, [
        ("placed", {"serialNumber": "placed", "manufactureDate": "2001-01-01", "udiCarrier": [{"deviceIdentifier": "0123"}]}),
        ("worn", {"serialNumber": "worn"}),
        ("made", {"serialNumber": "made", "manufactureDate": "2002-02-02"}),
        ("undated", {}),
        ("scanner", {"patient": None}),
    ]),
    *resources("DeviceUseStatement", ANN, None, [
        ("use", {"device": to("Device/worn"), "timingPeriod": {"start": "2015-01-01", "end": "2016"}}),
    ]),
    *resources("Claim", {}, None, [("bill", {})]),
]
# fmt: on


def as_bulk_export(listed):
    """Each type is in two numbered parts, of which the second is gzipped."""
    files = {"log.ndjson": b'{"eventDetail": {"exportUrl": "https://example.org/fhir/Group/all/$export"}}\n'}
    for kind in {resource["resourceType"] for resource in listed}:
        first, *rest = (f"{json.dumps(resource)}\n" for resource in listed if resource["resourceType"] == kind)
        files[f"{kind}.000.ndjson"] = first.encode()
        files |= {f"{kind}.001.ndjson.gz": gzip.compress("".join(rest).encode())} if rest else {}
    return files


def as_bundles(listed):
    """The Bundles are named after a patient, and each has 40 entries."""
    entries = [{"fullUrl": f"urn:uuid:{n}", "resource": resource} for n, resource in enumerate(listed)]
    entries[0]["fullUrl"] = f"https://example.org/fhir/{listed[0]['resourceType']}/{listed[0]['id']}"
    bundles = [{"resourceType": "Bundle", "entry": entries[n : n + 40]} for n in range(0, len(entries), 40)]
    return {f"Ann_Secret_{number}.json": bundle for number, bundle in enumerate(bundles)}
