"""The script that loads a site's mappings runs alike on every engine."""

import csv
import json

import pytest
from mappings.ward import CONCEPTS, GLUCOSE, HEART, ICD, IN_URINE, MG_DL, MMOL_L, SODIUM, THEIRS, to, write_vocabulary
from pipeline.valid_cdm import ALWAYS, named_persons

import suture
from suture.vocabulary.model import CodeProfile

AWKWARD = ["it's", "a\\'b", '"; DROP TABLE x; --', "$since ${x} %s :y", "/* é */", "vocab.concept", "x\ny"]


def test_generated_script(engine, duckdb_site, tmp_path, monkeypatch):
    monkeypatch.setattr("suture.mappings.script.CHUNK_ROWS", 6)
    vocab, found = write_vocabulary(tmp_path), []
    with (tmp_path / "codes.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [("vocabulary", "code", "name"), ("LOINC", "1-1", ""), *(("L'ab", text, text) for text in AWKWARD)]
        csv.writer(file).writerows(rows)
    for site in (duckdb_site, engine):
        project = suture.MappingProject(site.write({"cdm": "5.4"}).folder, vocab)
        suture.add_codes(project, tmp_path / "codes.csv")
        for code in AWKWARD:
            project.decide(code, "approved", [to(GLUCOSE)], by="ann")
        project.decide("1-1", "approved", [to(SODIUM), to(HEART, "Maps to value")], by="ann")
        suture.generate_script(project)
        site.run(vocab=vocab)
        found.append(site.tables({"concept", "vocabulary", "concept_relationship", "source_to_concept_map"}))
    assert found[1] == found[0]
    assert [row["concept_code"] for row in found[1]["concept"]] == sorted(AWKWARD)
    known = {
        r["concept_id_2"]: r["invalid_reason"] for r in found[1]["concept_relationship"] if r["concept_id_1"] == ICD
    }
    assert known == {SODIUM: None, HEART: None, IN_URINE: "D"}

    (ids := engine.folder / "mappings/concept_ids.jsonl").write_text(
        ids.read_text().replace(str(THEIRS + 1), str(THEIRS))
    )
    suture.generate_script(project)
    with pytest.raises(suture.SutureError) as failure:
        engine.run(vocab=vocab)
    assert "belongs to another concept" in f"{failure.value} {failure.value.private}"


def test_a_new_vocabulary_stops_the_run_until_its_successors_are_accepted(engine, tmp_path):
    retired = {n: CONCEPTS[n]._replace(invalid_reason="U") for n in (GLUCOSE, MG_DL, SODIUM)}
    links = [(old, new, "Concept replaced by") for old, new in zip(retired, (IN_URINE, MMOL_L, HEART), strict=True)]
    old, new = write_vocabulary(tmp_path / "old"), write_vocabulary(tmp_path / "new", CONCEPTS | retired, links)
    labs = {"from": "source.labs", "code": "test", "vocabulary": "Lab", "person": "who", "start": "day"}
    labs |= {"id": "n", "source_value": "name", "default_table": "measurement"}
    mine = f"""{named_persons("p")}
        INSERT INTO target.source_to_concept_map (source_code, source_concept_id, source_vocabulary_id,
            target_concept_id, target_vocabulary_id, valid_start_date, valid_end_date)
        VALUES ('SOD', 0, 'Lab', {SODIUM}, 'LOINC', {ALWAYS})"""
    reading = """
        INSERT INTO target.observation (observation_id, person_id, observation_concept_id, observation_date,
            observation_type_concept_id, observation_source_value)
        SELECT 1, 1, max(target_concept_id), DATE '2020-01-01', 0, 'OTHER'
        FROM target.source_to_concept_map WHERE source_code = 'OTHER' """
    files = {"mine.sql": mine, "reading.sql": reading}
    files["source/labs.csv"] = "who,day,test,name,n\n" + "".join(
        f"p,2020-01-01,{row}\n"
        for row in ("it's,Glucose,7", "it's,Glucose,9", "SOD,Sodium,8", "SOD,Sodium,8", "SOD,,x")
    )
    steps = [{"name": name, "sql": f"{name}.sql"} for name in ("mine", "reading")]
    engine.write({"cdm": "5.4", "steps": [*steps, {"name": "labs", "standardise": labs}]}, files)
    (tmp_path / "codes.csv").write_text("code\nit's\nOTHER\n")
    project = suture.MappingProject(engine.folder, old)
    suture.add_codes(project, tmp_path / "codes.csv", vocabulary="Lab")
    project.decide("it's", "approved", [to(IN_URINE), to(MG_DL, "Maps to unit")], by="ann")
    project.decide("OTHER", "approved", [to(GLUCOSE)], by="ann")
    suture.generate_script(project)
    with pytest.raises(suture.SutureError, match="2 codes cannot be applied to 3 rows of this step"):
        engine.run(vocab=new)
    project = suture.MappingProject(engine.folder, new)
    assert [(o.code.code, o.code.rows) for o in suture.outdated_mappings(project)] == [
        ("it's", 2),
        ("SOD", 1),
        ("OTHER", None),
    ]
    assert suture.accept_successors(project, by="ann").undecided == []
    project.decide("OTHER", "approved", [to(GLUCOSE)], by="ann")
    with pytest.raises(suture.SutureError, match=r"1 code cannot be applied to 1 row of target\.observation"):
        engine.resume()
    suture.accept_successors(project, by="ann")
    engine.resume()
    tables = engine.tables({"measurement", "condition_occurrence"})
    columns = ("measurement_id", "measurement_source_value", "unit_concept_id")
    assert [tuple(map(row.get, columns)) for row in tables["measurement"]] == [(n, "Glucose", MMOL_L) for n in (7, 9)]
    assert [row["condition_source_value"] for row in tables["condition_occurrence"]] == ["Sodium"]


def test_rules_take_approved_values_and_a_querys_codes_are_described(engine, tmp_path):
    female = CONCEPTS[HEART]._replace(concept_id=8532, domain_id="Gender", concept_code="F")
    vocab, awkward = write_vocabulary(tmp_path, CONCEPTS | {8532: female}), "Fem's /* 5% \\"
    person = {
        "person_id_mapping": {"source_field": "who", "dest_field": "person_id"},
        "date_mapping": {"source_field": "day", "dest_field": ["birth_datetime"]},
        "concept_mappings": {"sex": {"M": {"gender_concept_id": [8507]}}},
    }
    labs = {"query": "SELECT * FROM source.labs", "code": "test", "vocabulary": "Lab", "person": "who", "start": "day"}
    labs |= {"value": "result", "unit": "unit", "default_table": "measurement"}
    lines = "".join(f"p{n},2020-01-01,{awkward if n else 'M'},K,4.{n},mmol/L\n" for n in range(5))
    files = {"rules.json": json.dumps({"cdm": {"person": {"labs.csv": person}}})}
    files["source/labs.csv"] = f"who,day,sex,test,result,unit\n{lines}"
    options = engine.options()
    files["suture.local.yaml"] = {"source": "source", "target": options.target}
    files["suture.local.yaml"] |= {"spark": options.spark} if options.spark else {}
    steps = [{"name": "people", "rules": "rules.json"}, {"name": "labs", "standardise": labs}]
    project = suture.MappingProject(engine.write({"cdm": "5.4", "steps": steps}, files).folder, vocab)
    suture.add_column(project, "labs.sex")
    (tmp_path / "codes.csv").write_text("code\nK\n")
    assert suture.add_codes(project, tmp_path / "codes.csv", vocabulary="Lab").notes == ()
    assert project.code("K").profile == CodeProfile(5, {"mmol/L": 5}, 5, (4.1, 4.2, 4.3))
    assert project.code(awkward).profile.patients == 4
    project.decide(awkward, "approved", [female], by="ann")
    suture.generate_script(project)
    engine.run(vocab=vocab, steps=["concept_mappings", "people"])
    assert sorted(row["gender_concept_id"] for row in engine.tables({"person"})["person"]) == [8507, *[8532] * 4]
