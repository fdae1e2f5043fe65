"""An opt-out reaches all of a person's records, and a deletion is either applied or refused."""

import json

import pytest
from pipeline.helpers import make_pipeline, rows, run

from suture import SutureError
from suture.core.schema import ReadOptions
from suture.readers.formats.json.fhir import ResourceTable

OWN, OTHER = "https://example.org/fhir", "https://elsewhere.example/fhir"
COPY = {"copy": "CREATE TABLE target.t AS SELECT id FROM source.patient"}


def patient(name, kind=None, other=None, **more):
    other = {"reference": other} if isinstance(other, str) else other
    return {
        "resourceType": "Patient",
        "id": name,
        **({"link": [{"type": kind, "other": other}]} if kind else {}),
        **more,
    }


def as_lines(resources):
    return "".join(f"{json.dumps(each)}\n" for each in resources)


MRN = {"system": "urn:mrn", "value": "7"}
PATIENTS = [
    patient("a1", "replaced-by", "https://example.org/fhir/Patient/a2/_history/3"),
    patient("a2", "replaced-by", {"identifier": MRN}),
    patient("a3", identifier=[MRN]),
    patient("a4", "replaced-by", "Patient?identifier=urn:mrn%7C7"),
    patient("b1", "replaces", "Patient/absent"),
    patient("b2", "seealso", "urn:uuid:b1"),
    patient("c1", "replaced-by", "Patient/c2"),
    patient("c2", "replaced-by", "Patient/c1"),
    patient("unmerged", "replaced-by", "Patient/a3", meta={"versionId": "1"}),
    patient("unmerged", meta={"versionId": "2"}),
    patient("A3", "seealso", "RelatedPerson/a1"),
]


def test_links_are_followed_in_every_form_of_reference(tmp_path):
    (file := tmp_path / "Patient.ndjson").write_text(as_lines(PATIENTS))
    links = ResourceTable([file], ReadOptions(), "Patient").linked_records()
    assert links.successors == {"a1": "a3", "a2": "a3", "a4": "a3"}
    for person in ({"a1", "a2", "a3", "a4"}, {"b1", "b2", "absent"}, {"c1", "c2"}, {"unmerged"}, {"A3"}):
        assert all(links.of_same_persons([name]) == person for name in person)


@pytest.mark.parametrize(("listed", "gone"), [("a1", "a"), ("a3", "a"), ("absent", "b")])
def test_an_opt_out_excludes_the_whole_person_whichever_id_it_lists(tmp_path, listed, gone):
    files = {"source/Patient.ndjson": as_lines(PATIENTS), "source/opt_outs.csv": f"id\n{listed}\n"}
    excluded = {"from": "source.opt_outs", "column": "id", "person_columns": {"source.patient": "id"}}
    sources = {"patient": {"key": ["id"], "servers": [OWN]}}
    run(make_pipeline(tmp_path, files, scripts=COPY, sources=sources, exclude_persons=excluded))
    assert {name for (name,) in rows(tmp_path, "t")} == {p["id"] for p in PATIENTS if not p["id"].startswith(gone)}


def test_an_opt_out_reaches_the_resources_that_give_only_an_identifier_of_one_of_the_records(tmp_path):
    subjects = {
        "logical": {"identifier": MRN},
        "conditional": {"reference": "Patient?identifier=7"},
        "another's": {"identifier": MRN | {"system": "urn:other"}},
        "direct": {"reference": "Patient/b1", "identifier": MRN},
    }
    conditions = ({"resourceType": "Condition", "id": name, "subject": subject} for name, subject in subjects.items())
    files = {"Patient.ndjson": as_lines(PATIENTS), "Condition.ndjson": as_lines(conditions), "opt_outs.csv": "id\na1\n"}
    columns = {"source.patient": "id", "source.condition": "subject"}
    pipeline = make_pipeline(
        tmp_path,
        {f"source/{name}": text for name, text in files.items()},
        scripts=COPY | {"events": "CREATE TABLE target.events AS SELECT id FROM source.condition"},
        exclude_persons={"from": "source.opt_outs", "column": "id", "person_columns": columns},
        sources={"patient": {"servers": [OWN]}},
    )
    run(pipeline)
    assert set(rows(tmp_path, "events")) == {("another's",), ("direct",)}
    (tmp_path / "source/Patient.ndjson").write_text(as_lines([patient("a1"), patient("b1", identifier=[])]))
    run(pipeline)
    assert set(rows(tmp_path, "events")) == {("another's",), ("direct",)}


def after_deleting(folder, url, key=("id",), servers=(), **more):
    bundle = {"resourceType": "Bundle", "entry": [{"request": {"method": "DELETE", "url": url}, **more}]}
    files = {"source/Patient.ndjson": as_lines(map(patient, "ab")), "source/deleted.json": bundle}
    run(make_pipeline(folder, files, scripts=COPY, sources={"patient": {"key": list(key), "servers": list(servers)}}))
    return rows(folder, "t")


@pytest.mark.parametrize("url", ["Patient?identifier=secret", "https://x.org/r4/Patient/?name=secret", "?_id=secret"])
def test_a_conditional_delete_is_refused(tmp_path, url):
    with pytest.raises(SutureError, match=r"deleted\.json, entry 1: this DELETE is conditional.*Patient/ID") as refused:
        after_deleting(tmp_path, url)
    assert "secret" not in str(refused.value)


def test_a_conditional_delete_of_a_type_that_is_not_read_does_not_matter(tmp_path):
    assert after_deleting(tmp_path, "Claim?patient=Patient/a") == [("a",), ("b",)]


def test_a_delete_is_applied_even_if_its_entry_has_the_resource(tmp_path):
    assert after_deleting(tmp_path, "Patient/a", resource=patient("a"), response=None) == [("b",)]


@pytest.mark.parametrize(
    ("url", "more"), [(f"{OTHER}/Patient/a", {}), ("Patient/a", {"fullUrl": f"{OTHER}/Patient/a"})]
)
def test_a_delete_on_another_server_deletes_nothing_here(tmp_path, url, more):
    with pytest.raises(SutureError, match=r"(?s)entry 1: this DELETE names a server that is not known.*`servers: "):
        after_deleting(tmp_path, url, **more)
    assert after_deleting(tmp_path, url, servers=[OWN], **more) == [("a",), ("b",)]
    assert after_deleting(tmp_path, url, servers=[OWN, OTHER], **more) == [("b",)]


def test_another_servers_resource_does_not_pass_for_a_newer_version_of_a_local_one(tmp_path):
    entries = [
        {"fullUrl": f"{server}/Patient/a", "resource": patient("a", meta={"versionId": str(version)})}
        for version, server in enumerate([OWN, OTHER])
    ]
    files = {"source/all.json": {"resourceType": "Bundle", "entry": entries}}
    pipeline = make_pipeline(tmp_path, files, scripts=COPY, sources={"patient": {"key": ["id"], "servers": [OWN]}})
    with pytest.raises(SutureError, match="entry 2: this resource's fullUrl is on a server that is not known"):
        run(pipeline)


def test_a_pipeline_that_lists_no_elements_tells_its_own_server_from_others_too(tmp_path):
    subjects = {"own": f"{OWN}/Patient/1", "other": f"{OTHER}/Patient/1", "search": "Patient?_id=1"}
    conditions = [
        {"resourceType": "Condition", "id": name, "subject": {"reference": to}} for name, to in subjects.items()
    ]
    files = {
        "source/Patient.ndjson": as_lines([patient("1"), patient("2", "seealso", subjects["other"])]),
        # Some programs escape each slash.
        "source/Condition.ndjson": as_lines(conditions).replace("/", r"\/"),
        "source/Claim.ndjson": as_lines([{"resourceType": "Claim", "patient": {"reference": subjects["other"]}}]),
        "source/opt_outs.csv": "id\n1\n",
    }
    columns = {"source.patient": "id", "source.condition": "subject"}
    settings = {
        "scripts": COPY | {"events": "CREATE TABLE target.events AS SELECT id FROM source.condition"},
        "exclude_persons": {"from": "source.opt_outs", "column": "id", "person_columns": columns},
    }
    with pytest.raises(SutureError, match="absolute reference to a server that is not known"):
        run(make_pipeline(tmp_path, files, **settings))
    run(make_pipeline(tmp_path, files, sources={"patient": {"servers": [OWN]}}, **settings))
    assert (rows(tmp_path, "t"), rows(tmp_path, "events")) == ([("2",)], [("other",)])


def test_a_delete_is_refused_if_the_id_is_not_the_key(tmp_path):
    with pytest.raises(SutureError, match=r"give patient `key: \[id\]`"):
        after_deleting(tmp_path, "Patient/a", key=())
