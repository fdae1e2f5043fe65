"""The `lineage` commands' tree: the answer first, values only, and nothing that got no rows."""

import json

from click.testing import CliRunner
from pipeline.helpers import make_pipeline, run

from suture import pipeline_lineage
from suture.cli.root import suture as command
from suture.lineage.outline import Outline

SOURCE = {"source/a.csv": "x,y\n1,2\n"}


def asked(folder, direction, subject, *more):
    result = CliRunner().invoke(command, ["lineage", direction, subject, "--pipeline", str(folder), *more])
    assert result.exit_code == 0, result.output
    return result.output


def test_the_tree_leads_with_the_answer_and_hides_the_bookkeeping(demo):
    printed = asked(demo, "origin", "target.measurement.value_as_number")
    sources = "source.vitals.weight_kg, source.vitals.height_cm, source.labs.result"
    assert printed.startswith(f"target.measurement.value_as_number comes from {sources}.\n")
    assert len(printed.splitlines()) < 12
    assert [word for word in ("person_ids", "concept_relationship", "(rows)", "  join  ") if word in printed] == []
    everything = asked(demo, "origin", "target.measurement.value_as_number", "--all")
    assert all(word in everything for word in ("person_ids", "concept_relationship", "(rows)", "  join  "))


def test_a_lookup_is_one_line_and_an_id_comes_straight_from_its_table(demo):
    assert asked(demo, "origin", "target.drug_exposure.drug_concept_id").count("─ the vocabulary  value") == 1
    assert "└─ target.person.person_id  value  visits" in asked(demo, "origin", "target.visit_occurrence.person_id")
    assert "to target.person_ids.source_subject" in asked(demo, "impact", "source.patients.patient_id")


def test_tables_that_got_no_rows_are_only_named_but_json_keeps_them(demo):
    answer, tree, remarks = asked(demo, "impact", "source.labs.result").split("\n\n")
    assert "target.measurement" in answer
    assert "observation" not in answer + tree
    assert "It could also reach target.observation, but no row went that way in the last run." in remarks
    assert "target.observation" in json.loads(asked(demo, "impact", "source.labs.result", "--json"))["tables"]
    assert "death" not in asked(demo, "origin", "target.observation_period.observation_period_end_date")
    empty = asked(demo, "origin", "target.specimen.specimen_date")
    assert "source.labs.taken" in empty and "The last run wrote no rows to its table." in empty


def test_a_column_that_only_filters_is_not_called_unused(tmp_path):
    make_pipeline(tmp_path, SOURCE, scripts={"s": "CREATE TABLE t AS SELECT x FROM source.a WHERE y > '1'"})
    assert "Through joins, filters, grouping or order, it affects target.t." in asked(tmp_path, "impact", "source.a.y")


def test_what_cannot_be_traced_stays_in_the_answer(tmp_path):
    script = "CREATE TABLE t AS SELECT x, min(COLUMNS('y')) AS y FROM source.a GROUP BY x; CREATE TABLE u AS FROM t"
    make_pipeline(tmp_path, SOURCE, scripts={"s": script})
    assert "may come from source.a.x, source.a.y" in asked(tmp_path, "origin", "target.u.x").splitlines()[0]


def test_a_table_that_a_script_fills_and_empties_is_still_followed(tmp_path):
    script = """
        CREATE TABLE staged AS SELECT x FROM source.a;
        CREATE TABLE t AS SELECT x FROM staged;
        DELETE FROM staged WHERE x IS NOT NULL;
        CREATE TABLE none AS SELECT y FROM source.a WHERE y = 'no'
    """
    run(make_pipeline(tmp_path, SOURCE, scripts={"s": script}))
    outline = Outline.after_last_run(pipeline_lineage(tmp_path), tmp_path)
    assert outline.empty_tables == {"target.none"}
    assert outline.answer("target.t.x", "origin").sentence == "target.t.x comes from source.a.x."
