import re
from collections import defaultdict
from dataclasses import replace
from html import unescape
from itertools import product

import pytest
from click.testing import CliRunner
from pipeline.helpers import make_pipeline, run

import suture
from suture.cli.demo_data import report_demo, run_demo
from suture.cli.root import suture as command
from suture.pipeline.ledger import Outcome, PipelineLedger, TableLedger
from suture.quality.reconcile.results import Figure, Loss, VerdictTally
from suture.quality.report import Disclosure, report_page

pytestmark = pytest.mark.slow

HOSTILE = '<script>alert("x")</script>'


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report") / "demo"
    run_demo(folder)
    return report_demo(folder)


def text_of(page):
    return " ".join(unescape(re.sub(r"<style>.*</style>|<[^>]+>", " ", page, flags=re.DOTALL)).split())


def test_the_page_has_each_part_and_nothing_that_must_stay_on_site(demo):
    page = demo.file.read_text()
    text = text_of(page)
    for shown in (
        "Patients 500 500 slightly fewer",
        "GLU",
        "unknown person",
        "The run rejected a few of 500 rows of source.patients: not a valid date",
        "patients 500 500 <5",
        demo.checks.headline,
    ):
        assert shown in text
    assert not re.search(r"<5 (fewer|more|of)", text)
    assert page.count("<svg") > 10
    assert not re.search(r"<script|src=|href=\"(?!#|data:)|url\(", page)
    # A path, a patient, a code that two patients have, a label from the source, and a ratio of two counts.
    for secret in (
        demo.file.parent.parent.name,
        "scripts/",
        "H0004",
        "U07.1",
        "High blood pressure",
        "for each of them",
    ):
        assert secret not in page


def test_every_count_of_rows_is_rounded_or_withheld(demo):
    page = demo.file.read_text()
    counts = re.findall(
        r'class="number[^"]*">([\d,]+)<', page.partition('id="checks"')[0].replace('"number quiet"', "")
    )
    counts += re.findall(r">([\d,]+)</text>", page)
    assert len(counts) > 80
    assert [count for count in counts if not count.endswith("0")] == []


def test_small_counts_that_differ_give_the_same_page(demo):
    def page(rejected):
        outcome = Outcome("rejected", rejected, "step", None, None, "blank date", 2, [1])
        ledger = PipelineLedger({"table": TableLedger("table.csv", 1, 500 + rejected, 500, rejected, [outcome])})
        return report_page("name", replace(demo.reconciliation, ledger=ledger), None)

    assert page(1) == page(4) != page(5)
    assert len(Disclosure().tallies([VerdictTally(reason, None, 1) for reason in "abcd"])) == 1
    losses = [Loss("", "table", "lost", 1, 504, 500, "step", "a.sql", n, "JOIN") for n in range(4)]
    assert [(loss.rows, loss.line) for loss in Disclosure().losses(losses)] == [(4, None)]


def test_a_gap_agrees_with_the_counts_beside_it():
    safe = Disclosure()
    for source, target in product(range(40), repeat=2):
        *counts, gap = safe.figure(Figure("female", "Female", source, target), None)
        assert gap.endswith("fewer") == (target < source) and gap.endswith("more") == (target > source)
        if gap[:1].isdigit():
            assert int(gap.split()[0]) == abs(int(counts[0]) - int(counts[1]))
    assert safe.figure(Figure("female", "Female", 14, 6), None) == ("10", "10", "fewer")


def test_a_codes_own_gap_is_no_number_beside_the_equal_counts_of_its_concept(demo):
    line = replace(demo.reconciliation.concepts.lines[0], expected_rows=12, target_rows=12, gap=-7)
    assert Disclosure().code_gap(line) == "fewer of this code"
    assert Disclosure(1).code_gap(line) == "7 fewer of this code"


def test_no_small_band_can_be_worked_out_from_the_others_and_their_total():
    safe, readings = Disclosure(), defaultdict(set)
    for counts in product((1, 2, 4, 5, 6, 14, 15), repeat=5):
        if not safe.gives_away(counts):
            readings[safe.count(sum(counts)), *map(safe.count, counts)].add(counts[0])
    assert all(len(firsts) > 1 for (_, first, *_), firsts in readings.items() if first == "<5")
    assert safe.gives_away([1, 1, 1, 1]) and safe.gives_away([5, 5, 1, 1, 1, 1])
    assert not safe.gives_away([500, 1]) and not safe.gives_away([3]) and not Disclosure(1).gives_away([1, 1])


def test_bands_that_give_a_small_count_away_are_withheld(demo):
    statistics = demo.reconciliation.statistics
    ages = [
        replace(band, source=n, target=n) for band, n in zip(statistics.bands["age"], [5, 5, 1, 1, 1, 1], strict=True)
    ]
    result = replace(demo.reconciliation, statistics=replace(statistics, bands={"age": ages}))
    assert "Patients by age at first visit Withheld" in text_of(report_page("name", result, None))


@pytest.mark.parametrize(
    ("part", "whole", "shown"),
    [
        (2, 501, "a few of 500"),
        (6, 14, "many or all of 10"),
        (499, 501, "most or all of 500"),
        (137, 999, "140 of 1,000"),
    ],
)
def test_a_rounded_sentence_is_still_true(part, whole, shown):
    assert Disclosure().sentence((part, " of ", whole)) == shown
    assert Disclosure(1).sentence((part, " of ", whole)) == f"{part} of {whole}"


def test_every_value_is_escaped(demo):
    result = demo.reconciliation
    line = replace(result.concepts.lines[0], code=HOSTILE, concept_name=HOSTILE, vocabulary=HOSTILE)
    statistics = replace(result.statistics, source_rows={HOSTILE: 50})
    result = replace(result, concepts=replace(result.concepts, lines=[line]), statistics=statistics)
    page = report_page(HOSTILE, result, None)
    assert "<script" not in page
    assert text_of(page).count(HOSTILE) == 6


def test_the_command_reuses_what_is_known_and_overwrites_only_its_own_pages(demo, tmp_path):
    def report(file, *more):
        arguments = ["report", "--pipeline", str(demo.file.parent), "--output", str(tmp_path / file), *more]
        return CliRunner().invoke(command, arguments, catch_exceptions=False)

    assert report("out.html").exit_code == report("out.html", "--min-count", "1").exit_code == 0
    assert "Patients 501 500 1 fewer" in text_of((tmp_path / "out.html").read_text())
    assert suture.last_reconciliation(demo.file.parent).started == demo.reconciliation.started
    (tmp_path / "mine.html").write_text("mine")
    assert report("mine.html").exit_code == report("data.csv").exit_code == 1
    assert (tmp_path / "mine.html").read_text() == "mine"


@pytest.mark.parametrize("kind", ["plausibleGender", "plausibleGenderUseDescendants", "plausibleUnitConceptIds"])
def test_a_check_names_a_concept_only_if_enough_patients_have_it(demo, kind):
    check = next(result for result in demo.checks.results if result.type == kind)
    checks = replace(demo.checks, results=[check.judged(40, 40)])

    def page(patients, min_count=5):
        usual = demo.reconciliation.concepts
        lines = [
            replace(usual.lines[0], concept_id=n, target_patients=patients, source_patients=1) for n in check.concepts
        ]
        result = replace(demo.reconciliation, concepts=replace(usual, lines=lines))
        return text_of(report_page("name", result, checks, min_count))

    assert str(check.concepts[0]) not in page(1)
    assert "for a concept that is not named here 40 40" in page(4)
    assert check.description in page(5)
    assert check.description in page(1, min_count=1)


def test_a_mean_over_many_stays_of_few_patients_is_withheld(tmp_path):
    people = "id\n" + "".join(f"{n}\n" for n in range(30))
    stays = "id,came,went\n" + "1,2020-01-01,2020-03-18\n" * 20 + "".join(f"{n},2020-01-01,\n" for n in range(30))
    visits = {"table": "stays", "patient": "id", "start": "came", "end": "went"}
    mapping = {"source": {"patients": {"table": "people", "id": "id"}, "visits": visits}}
    files = {"source/people.csv": people, "source/stays.csv": stays}
    run(make_pipeline(tmp_path, files, scripts={"a": "CREATE TABLE t AS FROM source.people"}, reconcile=mapping))
    report = suture.write_report(tmp_path / "report.html", tmp_path)
    assert report.reconciliation.statistics.figure("visit_days_mean").source == 77
    assert "Length of stay, mean days withheld" in text_of(report.file.read_text())
