import json

import pytest
from click.testing import CliRunner
from pipeline.helpers import make_pipeline, run

import suture
from suture.backends.registry import backend_of
from suture.cli.root import suture as command
from suture.core.privacy import redacted
from suture.core.privacy.identifying_literals import identifying_literals
from suture.core.sql.script import Script
from suture.core.stored import to_json
from suture.sharing.archive import export_pipeline

SOURCE = {"source/p.csv": "id,sex,ward\nH0001,F,North\n"}
SCRIPT = """
    CREATE TABLE target.people AS  -- without Ann Secret
    SELECT id, CASE WHEN sex = 'F' THEN 8532 END AS gender
    FROM source.p /* she
    opted out */
    WHERE id NOT IN ('H0017') AND ward <> 'South'
"""


def sent(sql, engine="duckdb"):
    dialect = backend_of(engine).dialect
    return redacted(sql, identifying_literals(Script(sql, "a.sql", dialect).statements, dialect), dialect)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 1 FROM p WHERE 'SECRET' = upper(trim(p.mrn))",
        "SELECT 1 FROM p WHERE person_id IN (77, 771234) OR nhs_number BETWEEN 779 AND 7790",
        "SELECT 1 FROM p WHERE surname ILIKE '%SECRET''s%' OR PatientID IS DISTINCT FROM $$SECRET$$",
        "SELECT 1 FROM p WHERE dob = DATE '1977-01-02' AND (mrn, 2) IN (('SECRET', 2))",
        "SELECT CASE mrn WHEN 'SECRET' THEN 1 END, replace(id, 'SECRET a', 'SECRET b') FROM p",
        "SELECT CASE WHEN n = 2 THEN 'SECRET' ELSE id END AS id FROM p",
        "SELECT 1 FROM p WHERE NOT list_contains(['SECRET'], id) AND id <> ALL (['SECRET 2'])",
        "SELECT 1 FROM p WHERE regexp_matches(id, '^SECRET') OR starts_with(postcode, 'SECRET 1') OR id ~ 'SECRET.'",
        "SELECT 1 FROM p WHERE id IN (SELECT * FROM (VALUES ('SECRET')))",
        "SELECT 1 FROM p JOIN (VALUES ('SECRET', 2)) v(x, n) ON v.x = p.id",
        "WITH bad AS (SELECT 'SECRET' AS x UNION SELECT 'SECRET 2') SELECT 1 FROM p WHERE id IN (SELECT x FROM bad)",
        "CREATE TABLE t AS SELECT mrn AS who FROM p; DELETE FROM t WHERE who = 'SECRET'",
        "CREATE TABLE t (mrn TEXT, n INT); INSERT INTO t VALUES " + ", ".join(f"('SECRET{n}x', 2)" for n in range(70)),
        "UPDATE p SET birth_date = '1977-01-02' WHERE id = E'SECRET\\'s'",
        "SELECT 1 FROM p WHERE x = 'secret@example.org' /* a /* b */ SECRET */ -- SECRET's",
        "SELECT 1 FROM p WHERE zq <> 'H0077' AND qz NOT IN (4477903) AND Fallnr <> '77' AND achternaam <> 'Secret'",
        "SELECT 1 FROM p WHERE WHERE id = 'SECRET'",
    ],
)
def test_what_may_identify_a_patient_is_withheld(sql):
    assert "[withheld]" in sent(sql)
    assert "SECRET" not in sent(sql).upper()
    assert "77" not in sent(sql)


def test_sparks_quotes_are_understood():
    sql = r"""SELECT 'Crohn\'s' FROM p WHERE id IN ("A", 'O\'B')"""
    assert sent(sql, "spark") == r"SELECT 'Crohn\'s' FROM p WHERE id IN ('[withheld]', '[withheld]')"


def test_the_logic_of_a_conversion_stays():
    sql = """
        SELECT 'a -- b', substr(id, 1, 3) AS id, strptime(dob, '%d/%m/%Y') AS dob, 32817 AS type_concept_id,
            CASE WHEN id IS NULL THEN 'none' END AS state, row_number() OVER (ORDER BY id) AS visit_id
        FROM p WHERE vocabulary_id = 'SNOMED' AND relationship_id = 'Maps to' AND concept_id = 4024659
            AND test_name = 'Sodium' AND seq_num = 1 AND length(mrn) = 7 AND id <> ''
            AND itemid = 50912 AND person_id > 0 AND year(dob) > 1900
    """
    assert sent(sql) == sql


def test_a_category_is_no_id_because_it_fills_a_column_that_often_has_ids():
    sql = "SELECT {0} AS visit_source_value FROM p WHERE {0} = 'wellness'"
    assert "wellness" in sent(sql.format("encounterclass"))
    assert "wellness" not in sent(sql.format("stay"))


def test_docs_lineage_and_the_report_hold_no_id_and_no_comment(tmp_path):
    load = {"from": "source.p", "into": "target.q", "filter": "id <> 'H0018' -- Secret"}
    load["map"] = {"mrn": {"from": "id", "recode": {"Secret": "H0019"}}}
    steps = [{"name": "a", "sql": "a.sql", "description": "All but H0017."}, {"name": "l", "load": load}]
    make_pipeline(tmp_path, SOURCE, scripts={"a": SCRIPT}, steps=steps)
    page = suture.pipeline_docs(tmp_path)
    texts = [page, json.dumps(to_json(suture.pipeline_lineage(tmp_path)))]
    for form in ("tree", "json"):
        arguments = ["lineage", "impact", "source.p", "--format", form, "--pipeline", str(tmp_path)]
        texts.append(CliRunner().invoke(command, arguments).output)
    assert all("[withheld]" in text for text in texts)
    del load["map"]
    run(make_pipeline(tmp_path, SOURCE, scripts={"a": SCRIPT}, steps=steps))
    texts.append(suture.write_report(tmp_path / "report.html", tmp_path).file.read_text())
    assert [secret for secret in ("H001", "Secret", "opted") if secret in " ".join(texts)] == []
    assert all(word in page for word in ("South", "8532"))
    commented = suture.pipeline_docs(tmp_path, comments=True)
    assert ("Ann Secret" in commented, "H001" in commented) == (True, False)


def test_a_column_that_the_pipeline_takes_for_persons_is_identifying_whatever_its_name(tmp_path):
    scripts = {"a": "CREATE TABLE target.t AS SELECT * FROM source.p WHERE wer <> 'Secret'"}
    files = {"source/p.csv": "wer,n\nA,1\n", "source/out.csv": "wer\nB1\n"}
    make_pipeline(tmp_path, files, scripts=scripts, exclude_persons={"from": "source.out", "column": "wer"})
    assert "Secret" not in suture.pipeline_docs(tmp_path)


def test_a_failing_statement_is_shown_without_them(tmp_path):
    with pytest.raises(suture.SutureError) as caught:
        run(make_pipeline(tmp_path, SOURCE, scripts={"a": SCRIPT.replace("ward", "nothing")}))
    assert ">    5 | WHERE id NOT IN ('[withheld]') AND nothing <> 'South'" in str(caught.value)
    assert "Secret" not in str(caught.value)


def test_export_names_the_lines_before_it_packs_them(tmp_path):
    steps = [{"name": "a", "sql": "a.sql"}, {"name": "l", "load": {"from": "source.p", "into": "target.q"}}]
    steps[1]["load"]["filter"] = "id <> 'H0018'"
    files = SOURCE | {"left.csv": "mrn,ward\nH0016,North\n", "wards.csv": "ward_id,label\n1,North\n"}
    make_pipeline(tmp_path, files, scripts={"a": SCRIPT}, steps=steps, data=["left.csv", "wards.csv"])
    line = next(n for n, text in enumerate((tmp_path / "pipeline.yaml").open(), 1) if "H0018" in text)
    seen, file = [], tmp_path / "out.zip"
    export_pipeline(file, tmp_path, lambda lines: seen.append((lines, file.exists())))
    named = [("pipeline.yaml", [line], [], ()), ("a.sql", [5], [1, 3, 4], ()), ("left.csv", [], [], ["mrn"])]
    assert seen == [(named, False)]
    said = CliRunner().invoke(command, ["pipeline", "export", str(file), "--pipeline", str(tmp_path)]).output
    assert said.index("a.sql, line 5: a value is compared") < said.index("a.sql, lines 1, 3, 4: ") < said.index("Wrote")
    assert "H001" not in said


@pytest.mark.parametrize("engine", ["duckdb", "spark"])
def test_a_parameter_that_is_compared_with_an_id_is_withheld_and_named(tmp_path, engine):
    script = "CREATE TABLE target.t AS SELECT * FROM source.p WHERE id NOT IN ($out, $other) AND ward <> $ward"
    steps = [{"name": "a", "sql": "a.sql", "description": "All but H0017, in W1234."}]
    parameters = {"out": "H0017", "other": "Secret", "ward": "W1234"}
    make_pipeline(tmp_path, SOURCE, scripts={"a": script}, steps=steps, parameters=parameters, engine=engine)
    lines = enumerate((tmp_path / "pipeline.yaml").read_text().splitlines(), 1)
    named, seen = [n for n, text in lines if "H0017" in text or "Secret" in text], []
    export_pipeline(tmp_path / "out.zip", tmp_path, seen.extend)
    assert seen == [("pipeline.yaml", named, [], ())]
    if engine == "duckdb":
        page = suture.pipeline_docs(tmp_path)
        assert ("H0017" in page, "Secret" in page, "W1234" in page) == (False, False, True)
