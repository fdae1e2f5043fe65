"""Adding codes, deciding on them, and the files that keep the decisions."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest
from mappings.ward import CLASS, GLUCOSE, HEART, HISTORY, IN_URINE, MG_DL, SODIUM, approved, cli, to
from pipeline.helpers import write_files

import suture
from suture import SutureError
from suture.cli import concepts as mappings
from suture.cli import concepts_exchange, options
from suture.cli import concepts_review as review
from suture.mappings import exchange, model, script


def listed(project, **filters):
    return [code.code for code in project.codes(**filters).codes]


def test_codes_come_commonest_first_by_page_and_filter(project):
    project.decide("NA", "approved", [to(SODIUM)])
    assert listed(project) == ["GLU", "NA", "FH"]
    assert (listed(project, offset=1, limit=1), project.codes(limit=1).total) == (["NA"], 3)
    assert listed(project, status=model.OPEN) == ["GLU", "FH"]
    assert listed(project, search="PLASMA sod", vocabulary="lab") == ["NA"]
    assert listed(project, domain="Drug") == []
    assert (project.coverage().share, project.coverage().rows["unchecked"]) == (0.3, 70)


def test_a_column_is_counted_as_its_step_reads_it(project, ward):
    assert suture.add_column(project, "Labs.TEST", label="name") == (4, 1, ())
    assert project.code("GLU")[:5] == ("Lab", "GLU", "Glucose", "Measurement", 3)
    write_files(ward, {"source/labs.csv": "test\nNA\n"})
    suture.add_column(project, "labs.test")
    assert {code.code: code.rows for code in project.codes().codes} == {"NA": 1, "GLU": 0, "FH": 0, "1-1": 0}
    with pytest.raises(SutureError, match="Did you mean 'test'"):
        suture.add_column(project, "labs.tst")


def test_a_rules_runs_list_adds_to_the_counts_once(project, ward):
    write_files(ward, {"out/unmapped.tsv": "source\tcolumn\tvalue\trows\na.csv\tSex\tX\t4\nb.csv\tsex\tX\t3\n"})
    for _ in range(2):
        cli(ward, "add", ward / "out", "--source-vocabulary", "Sex")
    assert project.code("X").rows == 7
    cli(ward, "add", ward / "out" / "unmapped.tsv")
    assert project.code(("a.sex", "X")).rows == 4
    with pytest.raises(SutureError, match="--source-vocabulary"):
        project.code("X")


def test_a_list_as_a_spreadsheet_saves_it(project, ward):
    text = "Codes\r\n\r\nSource Code;Name;Row Count\r\n007;Créatinine;1.234\r\n007;Créatinine;1.234\r\n"
    text += "Total;;1234\r\n"
    suture.add_codes(project, write_files(ward, {"l.csv": text.encode("cp1252")}) / "l.csv", vocabulary="LAB")
    assert project.code("007")[:5] == ("Lab", "007", "Créatinine", None, 1234)
    assert project.codes().total == 4
    assert "--source-vocabulary" in cli(ward, "add", ward / "l.csv", status=1)


def test_suggestions_wait_for_approval_and_touch_no_decision(project, ward):
    project.decide("GLU", "approved", [to(IN_URINE)])
    project.decide("NA", "flagged")
    before = (ward / "mappings/mappings.jsonl").read_bytes()
    assert suture.suggest_mappings(project) == (2, 2, 0)
    assert (ward / "mappings/mappings.jsonl").read_bytes() == before
    assert (project.code("FH").status, project.coverage().covered_codes) == ("suggested", 1)
    assert suture.generate_script(project).mappings == 1
    code = project.decide("NA", "approved")
    assert (code.status, approved(code), len(code.mappings)) == ("approved", [SODIUM], 1)
    assert json.loads(cli(ward, "evaluate", "--json")).items() >= {"codes": 2, "top_1": 0.5, "top_5": 1}.items()


def test_suggesting_can_be_stopped_and_continued(project):
    def interrupt(task, share):
        if task == "Suggesting concepts" and share:
            raise KeyboardInterrupt

    def suggested():
        return [code.code for code in project.codes(status=["suggested"]).codes]

    assert suture.suggest_mappings(project, stop=lambda: True) == (1, 1, 2)
    assert suggested() == ["GLU"]
    with pytest.raises(KeyboardInterrupt):
        suture.suggest_mappings(project, progress=interrupt)
    assert suggested() == ["GLU", "NA"]


def test_a_rejected_suggestion_gives_way_to_the_next(project):
    suture.suggest_mappings(project)
    project.decide("GLU", "rejected")
    suture.suggest_mappings(project)
    assert approved(project.decide("GLU", "approved")) == [IN_URINE]


def test_a_new_target_replaces_the_old_with_its_value(project):
    assert approved(project.decide("FH", "approved", [to(HISTORY), to(HEART, "Maps to value")])) == [HISTORY, HEART]
    assert approved(project.decide("FH", "approved", [to(MG_DL, "Maps to unit")])) == [HISTORY, HEART, MG_DL]
    assert approved(project.decide("FH", "approved", [to(HEART)], comment="better")) == [HEART]
    assert approved(project.decide("FH", "approved", [to(SODIUM)], add=True)) == [SODIUM, HEART]
    code = project.decide("FH", "ignored")
    assert (code.status, approved(code), [c.text for c in code.comments]) == ("ignored", [], ["better"])


@pytest.mark.parametrize(("concept", "message"), [(CLASS, "not valid and standard"), (99, "no concept 99")])
def test_only_a_standard_concept_is_approved(project, concept, message):
    with pytest.raises(SutureError, match=message):
        project.decide("GLU", "approved", [concept])


@pytest.mark.parametrize(
    ("votes", "status", "rules"),
    [
        (["unchecked"], "approved", ["any", "majority", "unanimous"]),
        (["rejected"], "rejected", []),
        (["approved", "flagged"], "disputed", ["any", "majority", "unanimous"]),
        (["approved", "rejected"], "disputed", ["any"]),
        (["approved", "rejected", "approved"], "disputed", ["any", "majority"]),
    ],
)
def test_reviews_settle_the_status(project, votes, status, rules):
    project.decide("GLU", "approved", [to(GLUCOSE)])
    for n, vote in enumerate(votes):
        project.review("GLU", "flagged", by=f"reviewer {n}")
        code = project.review("GLU", vote, by=f"reviewer {n}")
    assert (code.status, [rule for rule in get_args(model.Rule) if code.approved(rule)]) == (status, rules)
    with pytest.raises(SutureError, match="their own"):
        project.review("GLU", "approved")


@pytest.mark.parametrize(
    "lock", [lambda p: p.comment("GLU", "why?", by="bo"), lambda p: p.decide("GLU", "approved", by="bo")]
)
def test_a_review_or_anothers_comment_locks(project, lock):
    project.decide("GLU", "approved", [to(GLUCOSE)])
    assert not project.comment("GLU", "mine").mappings[0].is_locked
    lock(project)
    for change in (lambda: project.decide("GLU", "approved", [to(IN_URINE)]), lambda: project.clear("GLU")):
        with pytest.raises(SutureError, match="locked"):
            change()
    code = project.decide("GLU", "approved", [to(IN_URINE)], unlock=True)
    assert (approved(code), [comment.by for comment in code.comments]) == ([IN_URINE], ["ann", "bo"])


def test_anothers_mapping_is_voted_down_and_never_applied_beside_the_new(project):
    project.decide("GLU", "approved", [to(GLUCOSE)])
    code = project.decide("GLU", "approved", [to(IN_URINE)], by="bo")
    assert [(m.author, m.standing) for m in code.mappings] == [("ann", "rejected"), ("bo", "approved")]
    project.review("GLU", "approved", by="cy")
    with pytest.raises(SutureError, match="locked"):
        project.decide("GLU", "approved", [to(SODIUM)], by="di")


def test_a_decision_on_a_stale_view_is_refused(project, ward):
    seen = project.code("GLU")
    suture.MappingProject(ward).decide("GLU", "approved", [to(GLUCOSE)])
    with pytest.raises(SutureError, match="meanwhile"):
        project.decide(seen, "ignored")


def test_writers_lose_none_of_each_others_decisions(project, ward):
    (ward / "many.csv").write_text("code\n" + "".join(f"c{n}\n" for n in range(120)))
    suture.add_codes(project, ward / "many.csv", vocabulary="Lab")
    other = "import suture\np = suture.MappingProject()\nprint(flush=True)\n"
    other += "for n in range(60): p.decide(f'c{n}', 'ignored')"
    projects = [project, project, suture.MappingProject(ward)]
    with subprocess.Popen([sys.executable, "-c", other], cwd=ward, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda n: projects[n % 3].decide(f"c{n}", "flagged"), range(60, 120)))
    assert project.coverage().codes.items() >= {"ignored": 60, "flagged": 60}.items()


def test_one_decision_is_one_line_and_nothing_of_the_data_travels(project, ward):
    (ward / "more.csv").write_text("code,count\nGLU,987654\nMrs Marker,1\n")
    suture.add_codes(project, ward / "more.csv", vocabulary="Lab")
    project.decide("NA", "approved", [to(SODIUM)])
    before = (file := ward / "mappings/mappings.jsonl").read_text().splitlines()
    project.decide("GLU", "approved", [to(GLUCOSE)])
    after = file.read_text().splitlines()
    assert [after[0], *after[2:]] == before
    script = suture.generate_script(project).file
    shared = suture.shared_mapping_files(ward)
    assert shared == ["mappings/concept_ids.jsonl", "mappings/mappings.jsonl"]
    assert not any(secret in (ward / f).read_text() for f in (*shared, script) for secret in ("987654", "Marker"))
    subprocess.run(["git", "init", "-q"], cwd=ward, check=True)
    assert (
        subprocess.check_output(
            ["git", "ls-files", "-o", "--exclude-standard", "mappings"], cwd=ward, text=True
        ).split()
        == shared
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade Suture"),
        (lambda text: text.replace("ignored", "ignred"), r"line 2, mappings\.0\.status"),
        (lambda text: text + "<<<<<<< HEAD\n", "line 3: a merge"),
        (lambda text: text + text.splitlines()[1], "line 3: an earlier line"),
    ],
)
def test_a_damaged_file_is_named_and_left_alone(project, ward, damage, message):
    project.decide("NA", "ignored")
    (file := ward / "mappings/mappings.jsonl").write_text(damaged := damage(file.read_text()))
    with pytest.raises(SutureError, match=message):
        project.decide("GLU", "ignored")
    assert file.read_text() == damaged


def test_review_from_flags(project, ward):
    cli(ward, "review", "FH", "--approve", "--concept", HISTORY, "--value", HEART, "--equivalence", "wider")
    code = json.loads(
        cli(ward, "review", "FH", "--reject", "--value", HEART, "--by", "bo", "--comment", "no", "--json")
    )
    assert [(m["standing"], m["equivalence"]) for m in code["mappings"]] == [
        ("approved", "wider"),
        ("rejected", "wider"),
    ]
    assert 'bo: rejected, "no"' in cli(ward, "review", "FH")
    cli(ward, "review", "FH", "--clear", "--value", HEART, "--by", "bo")
    assert approved(project.code("FH")) == [HISTORY, HEART]
    cli(ward, "review", "FH", "--approve", "--reject", status=2)
    assert "10% of their 100 rows" in cli(ward, "status")
    assert json.loads(cli(ward, "list", "--status", "approved", "--json"))["total"] == 1


def test_review_from_the_keyboard(project, ward):
    cli(ward, "suggest")
    keys = ["2", "b", "x", "r", "a", "c", "ask the lab", "f", "/", "history", "1", "v", "heart", "1"]
    cli(ward, "review", keys="\n".join(keys) + "\n")
    glucose, sodium, history = project.codes().codes
    assert [(m.concept_id, m.status) for m in glucose.mappings] == [(GLUCOSE, "rejected"), (IN_URINE, "approved")]
    assert (sodium.status, sodium.comments[0].text) == ("flagged", "ask the lab")
    assert [m.target for m in history.approved()] == [("Maps to", HISTORY), ("Maps to value", HEART)]


def test_the_commands_offer_the_models_choices():
    offered = options.STATUSES, options.RULES, concepts_exchange.FORMATS, mappings.FORMS, review.EQUIVALENCES
    assert offered == tuple(map(get_args, (model.Status, model.Rule, exchange.Format, script.Form, model.Equivalence)))
