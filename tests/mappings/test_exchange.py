"""Usagi, SSSOM and source_to_concept_map files."""

import csv
import io
import random

import pytest
from mappings.ward import GLUCOSE, HEART, HISTORY, IN_URINE, MG_DL, SODIUM, approved, cli, make_ward, to
from pipeline.helpers import write_files
from ruamel.yaml import YAML

import suture
from suture import SutureError
from suture.mappings.formats import source_to_concept_map, usagi

TEXTS = ["007", "NA", "it's", 'a "b"', "a,b;c", "=1+1", "é ü", "a\tb", "x\ny", "50%25", "a:b|c", "\\", "#1", "1.10"]
SEEDS = range(8)


def table(text, separator=","):
    return list(csv.DictReader(io.StringIO(text), delimiter=separator))


def as_csv(rows):
    writer = csv.DictWriter(output := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue()


def as_usagi_saves(rows):
    def cell(text):
        escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        return f'"{escaped}"' if set(text) & set(',"') else escaped

    lines = [rows[0], *(row.values() for row in rows)]
    return "".join(",".join(cell(str(each)) for each in line) + "\n" for line in lines)


def through(folder, text, form, vocabulary=None):
    """Imports the text into a new project, and exports that."""
    write_files(make_ward(folder), {"in.txt": text.encode()})
    assert (
        suture.import_mappings(suture.MappingProject(folder), folder / "in.txt", vocabulary=vocabulary).format == form
    )
    return exported(suture.MappingProject(folder), form)


def exported(project, form, **options):
    suture.export_mappings(project, file := project.folder / "out.txt", form, overwrite=True, **options)
    return file.read_bytes().decode()


@pytest.mark.parametrize("seed", SEEDS)
def test_usagis_saved_file_comes_back_cell_for_cell(tmp_path, seed):
    chance, rows = random.Random(seed), []
    pick, moment = chance.choice, lambda: chance.choice([0, chance.randrange(10**12, 2 * 10**12)])
    for n, code in enumerate(TEXTS):
        source = dict(zip(usagi.SOURCE, (code, pick(TEXTS), 12 - n, pick(["", "1;2"])), strict=True))
        source |= {"ADD_INFO:Unit": pick(["", *TEXTS]), "ADD_INFO:b c": pick(TEXTS)}
        status = pick(
            ["APPROVED", "UNCHECKED", "FLAGGED", "AUTO_MAPPED", "AUTO_MAPPED_TO_1", "INVALID_TARGET", "IGNORED"]
        )
        about = f"{chance.random():.2f}", status, pick(["EQUAL", "WIDER", "UNMATCHED", "UNREVIEWED"]), pick(["", "ann"])
        about, comment, reviewer = (*about, moment()), pick(["", *TEXTS]), pick(["", "cy"])
        # A code's unit must be a unit, and its only one.
        kinds = ["MAPS_TO", "MAPS_TO_VALUE", "MAPS_TO_NUMBER", "MAPS_TO_UNIT"]
        for concept in chance.sample(range(1, 99), pick([0, 1, 1, 3])) or [0]:
            if (kind := pick(kinds)) == "MAPS_TO_UNIT":
                kinds.remove(kind)
            domain = "Unit" if kind == "MAPS_TO_UNIT" else "Drug"
            target = (concept, pick(TEXTS), domain) if concept else (0, "Unmapped", "")
            cells = (*about, *target, kind, comment, pick(["<auto>", "", "ann", "bo"]), moment(), reviewer)
            rows.append(source | dict(zip(usagi.SAVED, cells, strict=True)))
    assert through(tmp_path / "usagis", as_usagi_saves(rows), "usagi", "Lab") == as_usagi_saves(rows)
    assert through(tmp_path / "ordinary", as_csv(rows), "usagi", "Lab") == as_usagi_saves(rows)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_source_to_concept_map_comes_back_cell_for_cell(tmp_path, seed):
    chance, rows = random.Random(seed), []
    pick = chance.choice
    codes = sorted({(pick(["Lab", "Ward 7"]), pick(TEXTS)) for _ in range(20)})
    for local_id, (vocabulary, code) in enumerate(codes, 2_000_000_009):
        label = pick(["", *TEXTS])
        for concept in chance.sample(range(1, 99), pick([0, 1, 2])) or [0]:
            validity = pick(["1970-01-01", "2020-02-03"]), pick(["2099-12-31", "2024-05-06"]), pick(["", "", "D", "U"])
            cells = (
                code,
                pick([0, local_id]),
                vocabulary,
                label,
                concept,
                "LOINC" if concept else "None",
                *validity,
            )
            rows.append(dict(zip(source_to_concept_map.COLUMNS, cells, strict=True)))
    assert through(tmp_path, as_csv(rows), "source-to-concept-map") == as_csv(rows).replace("\r\n", "\n")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_project_comes_back_from_sssom(tmp_path, seed):
    pick, project = random.Random(seed).choice, suture.MappingProject(make_ward(tmp_path / "first"))
    codes = [
        {"vocabulary": pick(["Lab", "Ward 7", "Ward_7", "skos", "OHDSI"]), "code": c, "name": pick(TEXTS)}
        for c in TEXTS
    ]
    (tmp_path / "codes.csv").write_bytes(as_csv(codes).encode())
    suture.add_codes(project, tmp_path / "codes.csv")
    for code in TEXTS:
        status = pick(["approved", "approved", "rejected", "flagged", "invalid", "ignored", "unchecked", "suggested"])
        targets = [to(GLUCOSE), pick([to(HEART), to(HEART, "Maps to value"), to(MG_DL, "Maps to unit")])][
            : pick([1, 2])
        ]
        how = {"comment": pick(["", *TEXTS]), "equivalence": pick([None, "equal", "wider", "inexact", "unmatched"])}
        project.decide(code, status, [] if status == "ignored" else targets, **how)
        if pick([True, False]):
            project.review(code, status, by="bo")
    text = exported(project, "sssom")
    assert through(tmp_path / "second", text, "sssom") == text

    def facts(project):
        mappings = ((code, m) for code in project.codes().codes for m in code.mappings)
        return [
            (c[:3], m.target, m.standing, m.equivalence, m.author, [x.text for x in m.comments]) for c, m in mappings
        ]

    assert facts(suture.MappingProject(tmp_path / "second")) == facts(project)
    head, body = text.split("subject_id", 1)
    declared = {*YAML(typ="safe").load(head.replace("\n#", "\n")[1:])["curie_map"], "skos", "sssom"}
    for row in table("subject_id" + body, "\t"):
        for curie in (row[f"{part}_id"] for part in ("subject", "predicate", "object")):
            assert curie.split(":")[0] in declared
            assert len(curie.split()) == 1


def test_anothers_sssom_is_read_leniently_and_written_to_the_standard(tmp_path):
    lines = [
        "# license: https://example.org/cc0\n# curie_map:\n#   lab: https://example.org/lab/",
        "subject_id\tsubject_source\tpredicate_id\tobject_id\tmapping_justification\tmapping_tool",
        "lab:a%20b\t\tskos:broadMatch\tOHDSI:7\tsemapv:ManualMappingCuration\tours",
        "lab:c\t\tskos:exactMatch\tOMOP:8\tsemapv:LexicalMatching\t",
        "lab:d\t\trdfs:seeAlso\tOMOP:8\tsemapv:ManualMappingCuration\t",
        "ward:e\tward\tsssom:NoTermFound\t\tsemapv:ManualMappingCuration\t",
    ]
    head, body = through(tmp_path, "\n".join(lines), "sssom").split("subject_id", 1)
    assert [code.status for code in suture.MappingProject(tmp_path).codes().codes] == [
        "approved",
        "unchecked",
        "unchecked",
        "ignored",
    ]
    assert all(text in head for text in ("example.org/cc0", "lab: https://example.org/lab/", "#  ward:"))
    first, second, third, last = table("subject_id" + body, "\t")
    assert (first["subject_id"], first["predicate_id"], first["mapping_tool"]) == (
        "lab:a%20b",
        "skos:broadMatch",
        "ours",
    )
    assert (second["mapping_justification"], third["predicate_id"]) == ("semapv:LexicalMatching", "rdfs:seeAlso")
    assert (last["predicate_id"], last["object_id"]) == ("skos:exactMatch", "sssom:NoTermFound")


def test_exports_follow_the_statuses_and_the_rule(project):
    project.decide("FH", "approved", [to(HISTORY), to(HEART, "Maps to value")])
    project.decide("NA", "rejected", [to(SODIUM)])
    project.decide("GLU", "approved", [to(GLUCOSE)])
    project.review("GLU", "approved", by="bo")
    project.review("GLU", "rejected", by="cy")

    def targets(**options):
        return [int(row["target_concept_id"]) for row in table(exported(project, "source-to-concept-map", **options))]

    assert targets() == [HISTORY, GLUCOSE, 0]
    assert targets(rule="majority") == [HISTORY, 0, 0]
    assert targets(rule="unanimous", statuses=["approved"]) == [HISTORY]
    statuses = [(row["sourceCode"], row["mappingStatus"]) for row in table(exported(project, "usagi", rule="majority"))]
    assert statuses == [("GLU", "FLAGGED"), ("NA", "FLAGGED"), ("FH", "APPROVED"), ("FH", "APPROVED")]
    before = project.codes()
    for form in ("usagi", "usagi-review", "sssom", "source-to-concept-map"):
        exported(project, form)
        assert suture.import_mappings(project, project.folder / "out.txt", vocabulary="Lab").kept == []
    assert [code.mappings for code in project.codes().codes] == [code.mappings for code in before.codes]
    assert "--overwrite" in cli(project.folder, "export", project.folder / "out.txt", "--format", "usagi", status=1)


def test_usagis_review_export(project, tmp_path, vocab):
    project.decide("GLU", "approved", [to(GLUCOSE)])
    text = exported(project, "usagi-review", statuses=["approved"])
    target = "101,Glucose in Serum or Plasma,LOINC,Measurement,S,0,1,Any,2345-7,1970-01-01,2099-12-31,"
    assert text.splitlines()[1] == f"GLU,Glucose,60,,0.00,{target}"
    other = suture.MappingProject(make_ward(tmp_path / "other"), vocab)
    suture.import_mappings(other, project.folder / "out.txt", vocabulary="Lab")
    assert exported(other, "usagi-review") == text


def test_an_import_overwrites_no_decision_unless_told(project, ward):
    for code in ("GLU", "NA", "FH"):
        project.decide(code, "approved", [to(GLUCOSE)])
    project.review("NA", "approved", by="bo")
    lines = [
        f"{code},x,1,{status},{IN_URINE}\n"
        for code, status in (("GLU", "APPROVED"), ("NA", "APPROVED"), ("FH", "UNCHECKED"))
    ]
    (ward / "old.csv").write_text(
        "# From: the lab: [1\nsourceCode,sourceName,sourceFrequency,mappingStatus,conceptId\n" + "".join(lines)
    )
    assert "GLU, NA." in cli(ward, "import", ward / "old.csv", "--source-vocabulary", "lab")
    assert [approved(project.code(code)) for code in ("GLU", "NA", "FH")] == [[GLUCOSE]] * 3
    cli(ward, "import", ward / "old.csv", "--source-vocabulary", "lab", "--overwrite")
    assert [approved(project.code(code)) for code in ("GLU", "NA", "FH")] == [[IN_URINE], [GLUCOSE], [GLUCOSE]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "its header is not"),
        ("source_vocabulary_id,source_code,target_concept_id\nX,A,1\nY,A,2\n", "several vocabularies"),
        ("sourceCode,sourceName,mappingStatus,conceptId\nA,a,APPROVED,1\nB,b,FINE,1\n", "line 3, mappingStatus"),
        ("sourceCode,sourceName,mappingStatus,conceptId\nA,a,APPROVED,3.0E+6\n", "line 2, conceptId"),
        ("sourceCode,sourceName,mappingStatus,conceptId\nA,a,APPROVED,1\nA,b,APPROVED,2\n", "line 3, sourceCode"),
        ("source_code,target_concept_id,valid_start_date\nA,1,02/03/2020\n", "year first"),
        ("subject_id\tpredicate_id\tobject_id\nLab:A\tskos:exactMatch\tSNOMED:1\n", "not an OMOP concept"),
    ],
)
def test_a_bad_file_changes_nothing(tmp_path, text, message):
    with pytest.raises(SutureError, match=message):
        through(tmp_path, text, "usagi", "Lab")
    assert not (tmp_path / "mappings").exists()
