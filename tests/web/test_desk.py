"""What the pages call: editing files and steps, previews, and starting runs."""

import random

import pytest
from web.grids import first_page

import suture
from suture.api.running import run_pipeline
from suture.pipeline.control import pipeline_status
from suture.sharing.deploying import deploy_pipeline
from suture.steps.forms import target_table
from suture.web.actions import bindings, completions, editing, files, queries
from suture.web.actions.counted_rows import problem_rows
from suture.web.actions.field_mappings import map_field
from suture.web.actions.ledgers import published_flow
from suture.web.actions.overview import pipeline_overview
from suture.web.actions.progress import progress_of
from suture.web.actions.results import step_tables
from suture.web.actions.runs import start_run
from suture.web.actions.site import Site
from suture.web.actions.tables import table_profile, target_rows
from suture.web.actions.yaml_text import with_item_added, with_item_removed, with_value

STEPS = """# The ward.
format: 1
name: ward
parameters: {least: 2}
steps:
  # Beds come first.
  - {name: beds, sql: beds.sql}  # trailing

  # Then a copy.
  - name: copy
    description: |
      Two lines
      of words.
    load:
      from: source.beds
      into: target.copied
      map:
        kind: {from: note, recode: {a: x}, otherwise: keep}  # kept

  - name: last
    sql: beds.sql
    enabled: false  # for now

# The end.
version: "2"
"""


@pytest.fixture
def ward(tmp_path):
    folder = tmp_path / "ward"
    (folder / "extract").mkdir(parents=True)
    (folder / "pipeline.yaml").write_text(STEPS)
    (folder / "suture.local.yaml").write_text("# Ours.\nsource: extract\ntarget: ward.duckdb\n")
    (folder / "extract/beds.csv").write_text("bed,note\n1,a\n2,b\n")
    (folder / "beds.sql").write_text("CREATE TABLE target.beds AS SELECT * FROM source.beds")
    return folder


APPEND = {"from": "source.beds", "into": "target.beds", "style": "append"}


def steps(folder):
    return [(step.name, step.enabled) for step in editing.outline_steps(folder)[0]]


def test_any_moves_keep_every_line_and_each_comment_with_its_step(ward):
    chance, order = random.Random(1), steps(ward)
    for _ in range(15):
        at, by = chance.randrange(3), chance.randint(-2, 2)
        editing.move_step(ward, order[at][0], by=by)
        order.insert(max(at + by, 0), order.pop(at))
        text = (ward / "pipeline.yaml").read_text()
        assert steps(ward) == order
        assert sorted(text.splitlines()) == sorted(STEPS.splitlines())
        assert "# Then a copy.\n  - name: copy" in text
        assert text.endswith('# The end.\nversion: "2"\n')


def test_edits_change_only_their_own_lines_and_keep_windows_line_ends(ward):
    (ward / "pipeline.yaml").write_bytes(STEPS.replace("\n", "\r\n").encode())
    assert {field.target for field in map_field(ward, "copy", "kind", "bed").mappings["copy"].fields} == {"bed", "kind"}
    editing.enable_step(ward, "last", True)
    editing.enable_step(ward, "copy", False)
    editing.add_step(ward, {"name": "new", "sql": "scripts/new.sql"})
    wanted = STEPS.replace("false  # for now", "true  # for now\n  - {name: new, sql: scripts/new.sql}")
    wanted = wanted.replace("from: note", "from: bed")
    wanted = wanted.replace("# kept", "# kept\n        bed: bed\n      ignore: [note]\n    enabled: false")
    assert (ward / "pipeline.yaml").read_bytes() == wanted.replace("\n", "\r\n").encode()
    assert (ward / "scripts/new.sql").exists()


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda ward: map_field(ward, "copy", "kind", None), "more than a plain copy"),
        (lambda ward: editing.add_step(ward, {"name": "Beds", "sql": "new.sql"}), "already"),
        (lambda ward: editing.add_step(ward, {"name": "", "sql": "new.sql"}), "name"),
        (lambda ward: editing.add_step(ward, {"name": "new", "sql": "../new.sql"}), "outside"),
        (lambda ward: editing.add_step(ward, {"name": "new", "load": APPEND}), "would throw them away"),
        (lambda ward: editing.change_step(ward, "copy", {editing.NAME: "BEDS"}), "already"),
        (lambda ward: editing.change_step(ward, "copy", {target_table("load.into"): "beds"}), "delete all the rows"),
        (lambda ward: map_field(ward, "copy", "bed", "absent"), "no column 'absent'"),
    ],
)
def test_a_refused_edit_changes_nothing(ward, edit, words):
    with pytest.raises(suture.SutureError, match=words):
        edit(ward)
    assert (ward / "pipeline.yaml").read_text() == STEPS
    assert not list(ward.parent.rglob("new.sql"))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a: 1", "a: 1\ns: [x]\n"),
        ("s:\nb: 1\n", "s: [x]\nb: 1\n"),
        ("s: []\n", "s: [x]\n"),
        ("s:\n- y", "s:\n- y\n- x\n"),
    ],
)
def test_an_item_is_added_to_any_list(before, after):
    assert with_item_added(before, "s", "x") == after


def test_an_edit_that_would_reach_through_an_alias_is_refused():
    with pytest.raises(suture.SutureError, match="layout"):
        with_value("a: &same {x: 1}\nb: *same\n", ["b", "x"], 2)


@pytest.mark.parametrize(
    ("before", "position", "after"),
    [
        ("s: [a, b]\n", 0, "s: [b]\n"),
        ("s: [a, b]\n", 1, "s: [a]\n"),
        ("s: [a]\n", 0, "s: []\n"),
        ("s:  # all\n  # first\n  - a\nb: 1\n", 0, "s: []  # all\nb: 1\n"),
        ("s:\n- a\n\n# second\n- b\n\n# third\n- c\n", 1, "s:\n- a\n\n# third\n- c\n"),
    ],
)
def test_an_item_is_removed_from_any_list(before, position, after):
    assert with_item_removed(before, "s", position) == after


def test_a_steps_form_has_the_settings_that_fit_it_and_a_blank_answer_removes_one(ward):
    assert list(editing.step_form(ward, "copy").answers.values()) == ["copy", "beds", "copied", "replace", ""]
    for name in ("beds", "last"):
        editing.change_step(ward, name, {editing.DESCRIPTION: "Ours: all"})
        assert editing.step_form(ward, name).answers[editing.DESCRIPTION] == "Ours: all"
        editing.change_step(ward, name, {editing.DESCRIPTION: ""})
    assert (ward / "pipeline.yaml").read_text() == STEPS


def test_a_step_that_a_model_names_as_its_input_is_not_renamed_or_removed(ward):
    (ward / "model.py").write_text("import pyarrow as pa\ndef model(rows: pa.Table):\n    return rows\n")
    editing.add_step(
        ward, {"name": "model", "python": "model.py", "inputs": {"rows": "copy"}, "outputs": {"r": "target.r"}}
    )
    with pytest.raises(suture.SutureError, match="no earlier step is called 'copy'"):
        editing.change_step(ward, "copy", {editing.NAME: "other"})
    with pytest.raises(suture.SutureError, match="no earlier step is called 'copy'"):
        editing.remove_step(ward, "copy")


def test_a_file_changed_on_disk_is_overwritten_only_when_asked(ward):
    opened = files.open_file(ward, "beds.sql")
    (ward / "beds.sql").write_text("theirs")
    with pytest.raises(files.ChangedOnDiskError):
        files.save_file(ward, opened, "mine")
    assert (ward / "beds.sql").read_text() == "theirs"
    files.save_file(ward, files.save_file(ward, opened, "mine", overwrite=True), "mine again")
    assert (ward / "beds.sql").read_text() == "mine again"


def test_no_file_but_the_pipelines_own_is_listed_opened_or_saved(ward):
    (outside := ward.parent / "outside.sql").write_text("theirs")
    (ward / "link.sql").symlink_to(outside)
    (ward / "local.yaml").symlink_to(ward / "suture.local.yaml")
    assert files.editable_files(ward) == ["pipeline.yaml", "beds.sql"]
    for name in ("../outside.sql", str(outside), "link.sql", "local.yaml", "suture.local.yaml", "extract/beds.csv"):
        with pytest.raises(suture.SutureError):
            files.open_file(ward, name)
        with pytest.raises(suture.SutureError):
            files.save_file(ward, files.EditedFile(name, "", None), "mine", overwrite=True)
    assert outside.read_text() == "theirs"


def test_a_binding_given_as_it_is_shown_keeps_its_password(ward):
    bindings.bind_role(ward, "vocab", "postgresql://ann:hunter2@db.invalid/ehr")
    shown = bindings.shown_bindings(ward)["vocab"]
    bindings.bind_role(ward, "vocab", shown)
    text = (ward / "suture.local.yaml").read_text()
    assert "hunter2" not in shown
    assert text.startswith("# Ours.\nsource: extract\n")
    assert "hunter2" in text


@pytest.mark.parametrize(
    "text",
    [
        "SELECT note FROM source.beds WHERE bed::int >= $least -- why",
        "INSERT INTO target.beds (note) SELECT note FROM source.beds WHERE bed = '2';",
        "CREATE TABLE target.two AS WITH b AS (FROM source.beds) SELECT note FROM b WHERE bed = '2'",
        "CREATE TABLE target.two AS (SELECT note FROM source.beds WHERE bed = '2');",
        "CREATE VIEW target.two AS (SELECT note FROM source.beds) EXCEPT (SELECT 'a')",
        "WITH b AS (FROM source.beds) INSERT INTO target.beds (note) SELECT note FROM b WHERE bed = '2' -- why",
        "WITH b AS (FROM source.beds) INSERT INTO target.beds (WITH c AS (FROM b) SELECT max(note) AS note FROM c)",
        "INSERT INTO target.beds (note) VALUES ('b') ON CONFLICT DO NOTHING",
        "INSERT INTO target.beds BY NAME FROM source.beds SELECT max(note) AS note",
    ],
)
def test_a_preview_gives_rows_and_writes_nothing(ward, text):
    before = sorted(ward.rglob("*"))
    assert queries.preview_query(ward, text).table.to_pydict() == {"note": ["b"]}
    assert sorted(ward.rglob("*")) == before


def test_a_preview_shows_values_that_python_lacks_and_the_columns_of_no_rows(ward):
    query = "SELECT 'infinity'::date a, '-infinity'::timestamp b, INTERVAL 14 MONTH c, [1] d, 2 e ORDER BY 1"
    assert queries.preview_query(ward, query).table.to_pylist() == [
        {"a": "infinity", "b": "-infinity", "c": "1 year 2 months", "d": "[1]", "e": 2}
    ]
    assert queries.preview_query(ward, "FROM source.beds LIMIT 0").table.to_pydict() == {"bed": [], "note": []}


def test_a_preview_is_of_the_statement_at_the_cursor_and_its_error_says_which(ward):
    text = "SELECT 1 AS n;\n\nWITH b AS (SELECT 2 AS n)\nINSERT INTO target.beds\nSELECT\n  m FROM b;"
    assert queries.preview_query(ward, text, cursor_line=2).table.to_pydict() == {"n": [1]}
    with pytest.raises(suture.SutureError, match=r'line 3: .*column "m"'):
        queries.preview_query(ward, text, cursor_line=4)


def test_a_preview_is_bounded_in_rows_and_time(ward):
    found = queries.preview_query(ward, "FROM range(1000000000000)")
    assert (len(found.table), found.has_more) == (queries.MOST_ROWS, True)
    with pytest.raises(suture.SutureError, match=r"stopped after 0\.2 s"):
        queries.preview_query(ward, "SELECT sum(hash(range)) FROM range(1000000000000)", seconds=0.2)


@pytest.mark.parametrize(
    "text",
    ["DELETE FROM target.beds", "SELECT 1; SELECT 2", "FROM source.none", "FROM read_text('{}')", "FROM '{}'", ""],
)
def test_a_preview_refuses_writes_and_files(ward, text):
    (outside := ward.parent / "outside.csv").write_text("a\n1\n")
    with pytest.raises(suture.SutureError):
        queries.preview_query(ward, text.format(outside))


def test_what_is_kept_in_memory_follows_the_data(ward):
    assert step_tables(Site(ward), "beds") == []
    for rows in (2, 3):
        (ward / "extract/beds.csv").write_text("bed,note\n" + "1,a\n" * rows)
        run_pipeline(ward)
        assert step_tables(Site(ward), "beds")[0].rows == rows
        assert table_profile(Site(ward), "source", "beds").table.rows == rows
        assert first_page(target_rows(Site(ward), "beds")).total == rows
    run_pipeline(ward, suture.RunOptions(steps=["beds"]))
    flow = published_flow(Site(ward))
    assert flow.rows["source", "beds"] == flow.links[("step", "copy"), ("target", "copied")] == 3


def test_a_run_that_is_refused_says_why(ward):
    with pytest.raises(suture.SutureError, match="no unfinished run"):
        start_run(ward, resume=True)


def test_the_flow_leads_through_scripts_and_their_staging_tables(ward):
    scripts = {
        "stage": "CREATE TABLE target.staged AS SELECT bed FROM source.beds WHERE bed < 5",
        "first": "CREATE TABLE target.places AS SELECT bed FROM target.staged",
        "more": "INSERT INTO target.places SELECT bed FROM target.places JOIN target.staged USING (bed) WHERE bed = 1",
    }
    for name, script in scripts.items():
        (ward / f"{name}.sql").write_text(script)
    listed = ", ".join(f"{{name: {name}, sql: {name}.sql}}" for name in scripts)
    typed = "sources: {beds: {columns: {bed: integer}}}"
    (ward / "pipeline.yaml").write_text(f"format: 1\nname: ward\n{typed}\nsteps: [{listed}]\n")
    (ward / "extract/beds.csv").write_text("bed,note\n1,a\n2,b\nthree,c\n4\n5,e\n")
    run_pipeline(ward)
    flow = published_flow(Site(ward))
    assert {(start.name, end.name): rows for (start, end), rows in flow.links.items()} == {
        ("beds", "rejected"): 2,
        ("beds", "filtered"): 1,
        ("beds", "stage"): 2,
        ("stage", "staged"): 2,
        ("staged", "first"): 2,
        ("first", "places"): 2,
        ("staged", "more"): 2,
        ("more", "places"): 1,
    }
    overview = pipeline_overview(Site(ward))
    assert overview.published.ledger == flow.ledger == suture.Pipeline(ward).ledger()
    progress = progress_of(overview.run, {}, editing.outline_steps(ward)[0])
    assert [step.fates for step in progress.steps.values()] == [{"rejected": 2, "filtered": 1}, {}, {}]
    assert flow.lists == ["_sources/rejects.tsv"]
    lines = {each.column: first_page(problem_rows(Site(ward), each).rows).rows[0][0] for each in flow.problems}
    assert lines == {"bed": 4, None: 5}


def test_a_databases_columns_are_completed_and_a_preview_names_those_that_it_would_fill(ward):
    run_pipeline(ward)
    assert (
        completions.completions(ward).items()
        >= {"source.beds": ["bed", "note"], "target.beds": ["bed", "note"]}.items()
    )
    assert queries.preview_query(ward, "INSERT INTO target.beds (note, bed) SELECT 1 + 1, 'b'").table.column_names == [
        "note",
        "bed",
    ]


def test_completions_are_quoted_only_where_sql_needs_it(ward):
    (ward / "extract/Bed List.csv").write_text("Bed No.,order,ward\n1,2,a\n")
    written = {option["label"]: option["apply"] for option in completions.editor_options(ward, in_sql=True)}
    assert [written[name] for name in ("Bed No.", "order", "ward")] == ['"Bed No."', '"order"', "ward"]
    assert (written["source.bed list"], written["source.beds"]) == ('source."bed list"', "source.beds")
    assert all(option["apply"] == option["label"] for option in completions.editor_options(ward, in_sql=False))


@pytest.mark.parametrize("role", ["source", "target"])
def test_a_preview_of_a_mistyped_table_names_the_near_one(ward, role):
    run_pipeline(ward)
    with pytest.raises(suture.SutureError, match=f'Did you mean {role}."beds"'):
        queries.preview_query(ward, f"SELECT * FROM {role}.bedz")


def test_a_run_asks_for_the_vocabulary_before_it_starts(ward):
    (ward / "beds.sql").write_text("CREATE TABLE target.beds AS SELECT * FROM vocab.concept")
    assert pipeline_overview(Site(ward)).next.words == "Say where the vocabulary is."
    with pytest.raises(suture.SutureError, match="the steps need a vocabulary"):
        start_run(ward)
    assert pipeline_status(ward) == []


def test_a_pipeline_that_reads_only_its_own_data_needs_no_source(ward):
    listed = "data: [extract/beds.csv]\nsteps: [{name: beds, sql: beds.sql}]\n"
    (ward / "pipeline.yaml").write_text(f"format: 1\nname: ward\n{listed}")
    (ward / "suture.local.yaml").write_text("target: ward.duckdb\n")
    assert pipeline_overview(Site(ward)).next.words == "The pipeline has not run yet."
    assert run_pipeline(ward).steps[0].tables == {"beds": 2}
    deploy_pipeline(ward.with_name("job"), ward)
