import csv
import gzip
import json
import pickle
import subprocess
import sys
from decimal import Decimal
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pipeline.helpers import query, write_files
from rules.harness import rules

import suture
from suture.core.package import TEMPLATE_FOLDER
from suture.core.reasons import Reason
from suture.core.schema import ReadOptions
from suture.core.stored import to_json
from suture.pipeline.init import init_pipeline
from suture.readers.formats.json.repeats import with_two_values
from suture.readers.inputs import Inputs

BAD = Reason.NOT_A_JSON_OBJECT


def inputs(folder, files):
    write_files(folder, {name: text if isinstance(text, bytes) else text.encode() for name, text in files.items()})
    return Inputs([folder], ReadOptions())


def rows(table, *columns):
    positions = [list(table.columns).index(name) for name in columns] or range(len(table.columns))
    return [tuple(row.values()) for batch in table.read(positions) for row in batch.to_pylist()]


def lines(*objects):
    return "".join(f"{json.dumps(each)}\n" for each in objects)


def test_values_are_kept_as_they_were_written(tmp_path):
    text = (
        '{"n": 12345678901234567890123, "d": 1.10, "z": "007", "b": true, "e": 1e400, "o": {"v": 0.50, "l": ["x"]}}\n'
        '{"n": "12", "d": null, "z": " ", "b": "say \\"\\u00e9\\"\\n\\\\", "größe": "null"}\n'
    )
    table = inputs(tmp_path, {"t.ndjson": text}).open("t")
    assert table.columns == ["n", "d", "z", "b", "e", "o", "größe"]
    assert rows(table) == [
        (1, None, "12345678901234567890123", "1.10", "007", "true", "1e400", '{"v": 0.50, "l": ["x"]}', None),
        (2, None, "12", None, None, 'say "é"\n\\', None, None, "null"),
    ]


def test_the_command_reads_json_although_it_imports_arrow_without_numpy(tmp_path):
    inputs(tmp_path, {"t.ndjson": lines({"a": "Zoë"}, {"b": 1}) + "oops"})
    command = [sys.executable, "-m", "suture", "display", "dataframe", tmp_path / "t.ndjson"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    assert "Zoë" in done.stdout and "Line 3 is not shown" in done.stdout + done.stderr


def test_a_key_that_only_the_last_of_many_rows_has_is_a_column(tmp_path):
    table = inputs(tmp_path, {"t.ndjson": lines({"a": "x" * 100}) * 60_000 + lines({"late": 1})}).open("t")
    assert rows(table)[-1] == (60_001, None, None, "1")


def test_a_bad_line_is_rejected_with_its_line(tmp_path):
    bad = ['{"a": 1', "[1]", "7", '{"a": 1} {"a": 2}', '{"a": NaN}', '{"a": 01}', '{"a":' + "[" * 100_000]
    text = "\n".join([bad[0], '{"a": "first"}', "", " ", *bad[1:], '{"a": "last"}'])
    found = rows(inputs(tmp_path, {"t.jsonl": text}).open("t"))
    assert found == [(1, BAD, None), (2, None, "first"), *((n, BAD, None) for n in range(5, 11)), (11, None, "last")]


def test_a_line_that_is_cut_inside_a_character_spoils_no_other(tmp_path):
    line = '{"name": "山田"}\n'.encode()
    found = rows(inputs(tmp_path, {"t.ndjson": line + line[:-4] + b"\n" + line + line[:-5]}).open("t"))
    assert found == [(1, None, "山田"), (2, BAD, None), (3, None, "山田"), (4, BAD, None)]


TWO = [{"id": "01", "name": "Zoë"}, {"id": "02", "tags": ["a"]}]
COMPACT = "".join(json.dumps(row, separators=(",", ":"), ensure_ascii=False) + "\n" for row in TWO)


@pytest.mark.parametrize(
    "files",
    [
        {"T.NDJSON": COMPACT.replace("\n", "\r\n").encode("utf-8-sig")},
        {"t.ndjson": COMPACT.encode("utf-16")},
        {"t.json": COMPACT},
        {"t.json": json.dumps(TWO, indent=2)},
        {"t.json.gz": gzip.compress(json.dumps(TWO).encode())},
        {"t.9.ndjson": COMPACT.split("\n")[0], "t.10.ndjson.gz": gzip.compress(COMPACT.split("\n")[1].encode())},
        {"t-part1.json": json.dumps(TWO[:1]), "t-part2.json": json.dumps(TWO[1:])},
    ],
    ids=lambda files: next(iter(files)),
)
def test_every_way_of_saving_gives_the_same_table(tmp_path, files):
    found = inputs(tmp_path, files)
    assert (found.tables(), found.passed_over()) == (["t"], {})
    table = pickle.loads(pickle.dumps(found.open("t")))
    assert rows(table) == [(1, None, "01", "Zoë", None), (2, None, "02", None, '["a"]')]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(st.characters(max_codepoint=0x24F, exclude_characters="\0")),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.dictionaries(st.sampled_from(["a", "é", 'q"', "x\ny"]), VALUES, min_size=1), min_size=1, max_size=5))
def test_any_objects_are_read_as_pythons_parser_reads_them(tmp_path_factory, objects):
    folder = tmp_path_factory.mktemp("json")
    inputs(folder, {"t.ndjson": lines(*objects)})
    table = Inputs([folder], ReadOptions(keep_spaces=True)).open("t")
    for written, (_, fault, *cells) in zip(objects, rows(table), strict=True):
        for name, cell in zip(table.columns, cells, strict=True):
            value = written.get(name)
            if isinstance(value, str):
                assert (fault, (cell or "").strip()) == (None, value.strip())
            else:
                assert (fault, json.loads(cell or "null")) == (None, value)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"t.json": '[\n{"a": 1},\n{"a": Secret}\n]'}, "t.json, line 3: it is not valid JSON"),
        ({"t.json": '[\n{"a": "Secret"},\n{"a":'}, "line 3: its JSON is cut short"),
        ({"t.ndjson": '{\n"a": "Secret"\n}\n'}, "no JSON object with a key"),
        ({"t.ndjson.gz": gzip.compress(lines({"a": 1}).encode())[:-6]}, "damaged or cut short"),
        ({"t.ndjson": '{"a": "Zoë"}'.encode("cp1252")}, "not utf-8 text.*--encoding cp1252"),
        ({"t.0.ndjson": lines({"a": 1}), "t.0.jsonl": lines({"a": 1})}, "may be any of"),
        ({"t.ndjson": lines({"a": 1}), "t.1.ndjson": lines({"a": 1})}, "may be any of"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(tmp_path, files, words):
    with pytest.raises(suture.SutureError, match=words) as caught:
        rows(inputs(tmp_path, files).open("t"))
    assert "Secret" not in str(caught.value)


def test_json_that_is_not_data_stops_nothing(tmp_path):
    files = {"rules.json": json.dumps(rules(), indent=1), "manifest.json": '{"output": [{"type": "Patient"}]}'}
    files |= {"broken.json": "{oops", "empty.json": "", "list.json": "[1, 2]", "visits.json": '[{"column": "id"}]'}
    found = inputs(tmp_path, files | {"visits.csv": "id\n1\n"})
    assert (found.tables(), set(found.passed_over())) == (["visits"], set(files))
    assert found.open("visits").origin == "visits.csv"


def bundle(*entries):
    return json.dumps({"entry": list(entries), "resourceType": "Bundle"}, indent=1)


def test_fhir_resources_form_a_table_for_each_type_whatever_file_they_are_in(tmp_path):
    def patient(name):
        return {"resourceType": "Patient", "id": name}

    visit = {"resourceType": "Encounter", "subject": {"reference": "urn:uuid:u1"}}
    entries = [{"fullUrl": "urn:uuid:u2", "resource": visit}, {"fullUrl": "urn:uuid:u1", "resource": patient("c")}]
    found = inputs(
        tmp_path,
        {
            "Patient.000.ndjson": lines(patient("a")) + "{oops\n" + lines({"id": "no type"}),
            "2.Patient.ndjson": lines(patient("b")),
            "Ann.json": bundle(*entries, {"request": {"method": "DELETE"}}),
            "mixed.ndjson": lines(visit | {"id": "v"}, json.loads(bundle({"resource": patient("d")})), patient("e")),
            "one.json": json.dumps(patient("f"), indent=1),
        },
    )
    assert found.tables() == ["bundleentry", "encounter", "patient"]
    table = found.open("patient")
    placed = [
        (name or fault, part.file, part.unit, part.number_of(line))
        for line, fault, name in rows(table, "id")
        for part in [part for part in table.parts() if part.lines_before < line][-1:]
    ]
    assert placed == [
        ("b", "2.Patient.ndjson", "line", 1),
        ("a", "Patient.000.ndjson", "line", 1),
        (BAD, "Patient.000.ndjson", "line", 2),
        (Reason.OTHER_TYPE, "Patient.000.ndjson", "line", 3),
        ("c", "Ann.json", "entry", 2),
        ("d", "mixed.ndjson, line 2", "entry", 1),
        ("e", "mixed.ndjson", "line", 3),
        ("f", "one.json", "line", 1),
    ]
    visits = [row[2:] for row in rows(found.open("encounter"), "id", "subject")]
    assert visits == [("u2", '{"reference":"Patient/c"}'), ("v", '{"reference": "urn:uuid:u1"}')]


def test_a_part_of_an_export_that_shows_no_type_stays_in_its_table(tmp_path):
    parts = {
        "Patient.0.ndjson": lines({"resourceType": "Patient", "id": "a"}),
        "Patient.1.ndjson": "<html>Error</html>",
    }
    assert rows(inputs(tmp_path, parts).open("patient"), "id") == [(1, None, "a"), (2, BAD, None)]
    with pytest.raises(suture.SutureError, match=r"Patient\.2\.ndjson\.gz: the gzip file is damaged"):
        rows(inputs(tmp_path, {"Patient.2.ndjson.gz": "oops"}).open("patient"))


def test_a_folder_is_listed_again_when_a_file_has_changed(tmp_path):
    inputs(tmp_path, {"t.json": "{}", "lists.jsonl": "[1]\n", "u.csv": "kind\na\n"})
    assert [table.name for table in suture.scan_source(tmp_path).tables] == ["u"]
    inputs(tmp_path, {"t.json": '[{"kind": "a"}]'})
    assert [table.name for table in suture.scan_source(tmp_path).tables] == ["u", "t"]


def test_a_damaged_bundle_is_refused_since_it_may_hold_any_type(tmp_path):
    whole = bundle({"resource": {"resourceType": "Patient", "id": "a"}})
    found = inputs(tmp_path, {"a.json": whole, "b.json": whole[:-30], "t.csv": "id\n1\n"})
    assert found.open("t").origin == "t.csv"
    with pytest.raises(suture.SutureError, match=r"b\.json, line \d+: its JSON is cut short"):
        found.open("patient")


PEOPLE = lines(
    *(
        {"n": n, "kind": "a", "kg": 60.5, "who": {"family": "Secret"}, "aka": ["Secret"], "numbers": [5550123]}
        for n in range(30)
    )
)


def test_a_profile_withholds_nested_cells_however_common(tmp_path):
    inputs(tmp_path, {"people.ndjson": PEOPLE})
    profile = suture.scan_source(tmp_path)
    columns = {column.name: column for column in profile.tables[0].columns}
    assert columns["kind"].values == [("a", 30)]
    assert {name for name, column in columns.items() if "nested" in (column.withheld or "")} == {
        "who",
        "aka",
        "numbers",
    }
    assert not any(value in json.dumps(to_json(profile)) for value in ("Secret", "5550123"))


def test_keys_that_are_data_reach_no_profile(tmp_path):
    inputs(tmp_path, {"t.ndjson": lines({"Ann Secret": 1}, {"Bo Secret": 2}), "u.csv": "kind\na\n"})
    profile = suture.scan_source(tmp_path)
    assert [table.name for table in profile.tables] == ["u"] and "Secret" not in str(profile)


def test_rules_read_json_as_they_read_the_same_rows_in_csv(tmp_path):
    sample = TEMPLATE_FOLDER.parent / "test"
    for file in (sample / "inputs").iterdir():
        inputs(tmp_path / "in", {f"{file.stem}.ndjson": lines(*csv.DictReader(file.read_text("utf-8").splitlines()))})
    for name, folder in (("csv", sample / "inputs"), ("json", tmp_path / "in")):
        suture.run_map(sample / "rules/v2.json", folder, tmp_path / name)
    for table in ("person", "condition_occurrence", "measurement"):
        assert (tmp_path / f"json/{table}.tsv").read_bytes() == (tmp_path / f"csv/{table}.tsv").read_bytes()


def test_a_profile_counts_a_patient_once_however_references_spell_them(tmp_path):
    forms = [{"reference": "Patient/%s"}, {"reference": "urn:uuid:%s"}, {"reference": "Patient/%s", "display": "A"}]
    kinds = {"rare": "ab", "common": "abcde"}
    text = "".join(
        lines({"subject": form, "kind": kind}) % who for kind in kinds for who in kinds[kind] for form in forms
    )
    inputs(tmp_path, {"events.ndjson": text})
    assert suture.scan_source(tmp_path).tables[0].columns[1].values == [("common", 15)]


def test_a_pipeline_types_json_columns_reads_nested_ones_and_names_each_rows_file(tmp_path):
    inputs(tmp_path / "in", {"people.0.ndjson": PEOPLE, "people.1.ndjson": '{"n": 30}\n{"n": oops}\n'})
    init_pipeline(folder := tmp_path / "p", source=tmp_path / "in")
    script = "CREATE TABLE target.t AS SELECT n, kg, who ->> 'family' AS family FROM source.people"
    (folder / "scripts/people.sql").write_text(script)
    (pipeline := suture.Pipeline(folder)).run()
    assert query(folder / "omop.duckdb", "FROM t WHERE n = 1") == [(1, Decimal("60.5"), "Secret")]
    (row,) = pipeline.ledger_rows("people").rows
    assert (row.cells["source_file"], row.source_line, row.fate) == ("people.1.ndjson", 2, "rejected")
    assert row.cells["whole_line"] == '{"n": oops}'
    assert [line[:2] for line in pipeline.trace("t", {"n": 30}).lines] == [("people.1.ndjson", 1)]


@pytest.mark.parametrize("space", ["", " "])
@pytest.mark.parametrize("form", ["t.ndjson", "t.json"])
@pytest.mark.parametrize(
    "repeat",
    [
        '"a":"y"',
        '"\\u0061":null',
        '"b":{"c":2}',
        '"d":[{"e":{"f":1,"f":2}}]',
        '"d":{"e":1,"e":"\\u003A"}',
        '"d":{"e":1e999,"e":1}',
    ],
)
def test_a_row_with_two_values_for_a_key_is_rejected(tmp_path, monkeypatch, space, form, repeat):
    monkeypatch.setattr("suture.readers.formats.json.tables._MOST_CELLS", 3)
    ends = ["", "", ',"a":"x:"', "", f",{repeat}", "", ',"late":[{"a":1e999,"a":1e999},{"a":2}]']
    objects = [f'{{"a":{space}"x:","b":{{"c":1}}{end}}}' for end in ends]
    table = inputs(tmp_path, {form: "\n".join(objects) if form == "t.ndjson" else f"[{','.join(objects)}]"}).open("t")
    assert rows(table, "a") == [(5, Reason.KEY_TWICE, None) if n == 5 else (n, None, "x:") for n in range(1, 8)]


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ('"entry":[{"resource":%s},{"resource":%s,"resource":%s}]', "b.json, entry 2: this entry has two values"),
        ('"entry":[{"resource":%s}],"entry":[{"resource":%s},{"resource":%s}]', "b.json: the Bundle has two values"),
    ],
)
def test_a_bundle_that_would_lose_a_resource_to_a_repeated_key_is_refused(tmp_path, entries, words):
    patients = tuple(json.dumps({"resourceType": "Patient", "id": name}) for name in "abc")
    with pytest.raises(suture.SutureError, match=words):
        inputs(tmp_path, {"b.json": f'{{"resourceType": "Bundle", {entries % patients}}}'}).open("patient")


def test_a_repeated_key_inside_a_bundles_resource_rejects_only_that_resource(tmp_path):
    entry = '{"resource": {"resourceType": "Patient", "id": "%s", "name": [{"use": "old", "%s": "x"}]}}'
    text = f'{{"resourceType": "Bundle", "entry": [{entry % ("a", "use")}, {entry % ("b", "text")}]}}'
    table = inputs(tmp_path, {"b.json": text}).open("patient")
    assert rows(table, "id") == [(1, Reason.KEY_TWICE, None), (2, None, "b")]


def test_repeated_keys_are_found_in_random_nested_objects():
    random, keys = Random(15), {'"a"': "a", '"\\u0061"': "a", '"b"': "b", '"q1"': "q1", '"q2"': "q2", '"}:\\""': "x"}

    def written(depth, found):
        """Each leaf differs from all others, so any repeated key has two values."""
        if depth > 3 or (depth and random.random() < 0.4):
            return random.choice(["%d", '"{\\"%d\\u003a"', '"\\b:%d"', "[true, %de-9]"]) % random.getrandbits(50)
        chosen = random.choices(list(keys), k=random.randint(1, 2))
        found.append(len({keys[key] for key in chosen}) < len(chosen))
        text = "{" + ",".join(f"{key} : {written(depth + 1, found)}" for key in chosen) + "}"
        return f"[{text}]" if depth and random.random() < 0.3 else text

    findings = [[] for _ in range(600)]
    texts = [written(0, found).encode() for found in findings]
    expected = [n for n, found in enumerate(findings) if any(found)]
    assert 100 < len(expected) < 500
    assert with_two_values(texts) == [n for n, text in enumerate(texts) if with_two_values([text])] == expected
