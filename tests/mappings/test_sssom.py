"""SSSOM files as other tools write them, and ours as the `sssom` package reads them."""

import gzip

import pytest
from mappings.test_exchange import TEXTS, as_csv, exported, table
from mappings.ward import GLUCOSE, HEART, make_ward, to
from test_install import call, environment_with

import suture

pytestmark = pytest.mark.slow

HEADER = "subject_id\tpredicate_id\tobject_id\tmapping_justification"
MANUAL = "semapv:ManualMappingCuration"
ATHENA = "https://athena.ohdsi.org/search-terms/terms/"


def imported(folder, *lines, name="in.sssom.tsv", **options):
    content = "\n".join([*lines, ""]).encode()
    (make_ward(folder) / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    project = suture.MappingProject(folder)
    return project, suture.import_mappings(project, folder / name, **options).notes


def facts(project):
    return {
        code.key: sorted((*m.target, m.standing) for m in code.mappings) for code in project.codes(limit=None).codes
    }


def statuses(project):
    return {code.code: code.status for code in project.codes().codes}


@pytest.mark.parametrize(
    "lines",
    [
        (HEADER, "lab:a\tskos:exactMatch\tomop:7\tHumanCurated"),
        (HEADER, "lab:a\tskos: closeMatch\tOMOP: 7\tsemapv:MappingReview"),
        (HEADER, f"lab:a\thttp://www.w3.org/2004/02/skos/core#exactMatch\t{ATHENA}7\t{MANUAL}"),
        (HEADER, f"OMOP:7\tskos:narrowMatch\tlab:a\t{MANUAL}"),
        (HEADER, "lab:a\towl:sameAs\tOMOP:7\tsemapv:LexicalMatching", f"lab:a\tskos:exactMatch\tOMOP:7\t{MANUAL}"),
        ("subject_id,predicate_id,object_id,match_type", "lab:a,skos:exactMatch,OMOP:7,Lexical|SSSOMC:HumanCurated"),
        (f"{HEADER}\tsssom:confidence\tsssom:mapping_date", f"lab:a\tomoprel:mapsTo\tOMOP:7\t{MANUAL}\t9\t7/29/21"),
        (
            '## comment: a,"b',
            f"## curie_map: {{c: '{ATHENA}', lab: 'https://example.org/lab/'}}",
            "",
            HEADER,
            f"https://example.org/lab/a\tskos:exactMatch\tc:7\t{MANUAL}",
        ),
        (
            "# subject_type: rdfs literal\n# subject_source: lab\n# match_type: [HumanCurated]",
            "subject_label\tpredicate_id\tobject_id",
            "a\tskos:exactMatch\tOMOP:7",
        ),
    ],
)
@pytest.mark.parametrize("name", ["in.sssom.tsv", "in.sssom.tsv.gz"])
def test_ways_to_write_one_approved_mapping(tmp_path, lines, name):
    assert facts(imported(tmp_path, *lines, name=name)[0]) == {("lab", "a"): [("Maps to", 7, "approved")]}


UNFINISHED = (
    f"{HEADER}\tauthor_id\tmapping_date\tconfidence",
    "lab:a\tskos:exactMatch\tOMOP:7\tHumanCurated\torcid:0000-0001\t2022-11-08\t0.9",
    f"lab:b\t\tOMOP:8\t{MANUAL}\tAnn Smith\tsoon\thigh",
    "lab:c\t\t\t\t\t\t",
    f"\tskos:exactMatch\tOMOP:9\t{MANUAL}\t\t\t",
    f"lab:d\tskos:exactMatch\tLOINC:2345-7\t{MANUAL}\t\t\t",
    f"lab:e f\toboInOwl:hasDbXref\tOMOP:9\t{MANUAL}\tstaff:7\tNA\tNA",
)


def test_unfinished_rows_refuse_nothing_and_are_never_approved(tmp_path):
    project, notes = imported(tmp_path / "first", *UNFINISHED)
    assert statuses(project) == {"a": "approved", "b": "unchecked", "c": "unchecked", "e f": "unchecked"}
    assert notes == [
        "Rows with no predicate, which were not approved: 1 (line 3).",
        "Cells of mapping_date that could not be read, and were left out: 1 (line 3).",
        "Cells of confidence that could not be read, and were left out: 1 (line 3).",
        "Rows with no code, which were skipped: 1 (line 5).",
        "Rows whose object is not an OMOP concept, which were skipped: 1 (line 6).",
    ]
    again, _ = imported(tmp_path / "second", exported(project, "sssom"))
    assert statuses(again) == {"a": "approved", "b": "unchecked", "e f": "unchecked"}


def test_metadata_in_a_file_beside_the_table(tmp_path):
    (tmp_path / "in.sssom.yml").write_text(f"curie_map:\n  c: {ATHENA}\nmapping_tool: theirs\n")
    project, _ = imported(tmp_path, HEADER, f"lab:a\tskos:exactMatch\tc:7\t{MANUAL}")
    head, body = exported(project, "sssom").split("subject_id")
    assert (statuses(project), "theirs" in head) == ({"a": "approved"}, False)
    assert table("subject_id" + body, "\t")[0]["mapping_tool"] == "theirs"


@pytest.fixture(scope="module")
def sssom(tmp_path_factory):
    """The package's command. Its many dependencies stay out of the lock, and come from uv's cache once fetched."""
    return environment_with(tmp_path_factory.mktemp("sssom"), "sssom==0.4.21") / "sssom"


def test_the_sssom_package_parses_an_export_and_its_copy_comes_back(tmp_path, sssom):
    metadata = (
        "# mapping_set_id: urn:x-suture:mappings:ward\n# license: CC0\n# creator_id: [orcid:0000-0002]\n"
        f"# mapping_set_title: ICU:labs\n# curie_map: {{OMOP: '{ATHENA}', lab: 'https://example.org/lab/'}}"
    )
    project, _ = imported(tmp_path / "first", metadata, *UNFINISHED[:3], UNFINISHED[-1])
    names = ["Lab", "Ward 7", "skos", "OHDSI", "labs.test", "a-b", "7", "http", "OMOP", "LOINC"]
    texts = [*TEXTS, "//a", "-", "[x]", "a#b?c"]
    codes = [{"vocabulary": names[n % len(names)], "code": text, "name": text} for n, text in enumerate(texts)]
    (tmp_path / "codes.csv").write_bytes(as_csv(codes).encode())
    suture.add_codes(project, tmp_path / "codes.csv")
    for n, text in enumerate(texts):
        status = ["approved", "rejected", "flagged", "invalid", "ignored", "unchecked", "suggested"][n % 7]
        project.decide(
            text, status, [] if status == "ignored" else [to(GLUCOSE), to(HEART, "Maps to value")], comment=text
        )
    suture.export_mappings(project, tmp_path / "ours.sssom.tsv", "sssom")
    call(sssom, "parse", "ours.sssom.tsv", "--output", "theirs.sssom.tsv", cwd=tmp_path)
    again, notes = imported(tmp_path / "second", (tmp_path / "theirs.sssom.tsv").read_text("utf-8"))
    assert (facts(again), notes) == (facts(project), [])


def test_a_file_that_agrees_still_brings_its_new_comments(tmp_path):
    header, row = f"{HEADER}\tcomment", f"lab:a\tskos:exactMatch\tOMOP:7\t{MANUAL}\t"
    project, _ = imported(tmp_path, header, f"{row}not serum")
    for comment in ("serum", "serum", "not serum; serum"):
        (file := tmp_path / "again.sssom.tsv").write_text(f"{header}\n{row}{comment}\n")
        suture.import_mappings(project, file)
    code = project.code("a")
    assert [each.text for each in (*code.mappings[0].comments, *code.comments)] == ["not serum", "serum"]


LINKR = f"{HEADER}\tsubject_label\tsubject_source\tobject_label\tobject_source\tconfidence\tauthor_id\tcomment"


@pytest.mark.parametrize(("head", "rest"), [(LINKR, "\t" * 7), (f"#mapping_tool: LinkR\n{HEADER}", "")])
def test_linkrs_mappings_are_not_approved_since_some_may_be_rejected_ones(tmp_path, head, rest):
    rows = f"lab:a\tskos:exactMatch\tOHDSI:7\t{MANUAL}{rest}", f"lab:b\tsssom:NoTermFound\t\t{MANUAL}{rest}"
    project, notes = imported(tmp_path / "first", head, *rows)
    assert statuses(project) == {"a": "unchecked", "b": "ignored"} and "Linkr's SSSOM" in notes[0]
    suture.export_mappings(project, tmp_path / "out.tsv", "sssom")
    assert statuses(imported(tmp_path / "second", (tmp_path / "out.tsv").read_text())[0]) == statuses(project)
