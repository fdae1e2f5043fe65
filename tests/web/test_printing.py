"""The demo's ETL specification and report, as Chromium prints them."""

import json
import re

import pytest

import suture
from suture.cli.demo_data import report_demo, run_demo

# The width of an A4 page within its margins. The style sheets take it for a narrow window unless they ask for a screen.
PAPER = {"width": 688, "height": 1000}
BROKEN_WORDS = r"""() => {
  const broken = [], texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    for (const word of texts.currentNode.data.matchAll(/\w+/g)) {
      const range = new Range();
      range.setStart(texts.currentNode, word.index);
      range.setEnd(texts.currentNode, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map((part) => part.top)).size > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("printing") / "demo"
    run_demo(folder)
    return folder


@pytest.fixture
def paper(context):
    with context.new_page() as page:
        page.set_viewport_size(PAPER)
        page.emulate_media(media="print")
        yield page


def assert_fits(paper, most_pages):
    assert paper.evaluate(BROKEN_WORDS) == []
    assert paper.evaluate("document.documentElement.scrollWidth") <= PAPER["width"]
    assert 1 < len(re.findall(rb"/Type\s*/Page\b", paper.pdf(format="A4"))) <= most_pages


def hidden(paper, selector):
    parts = paper.locator(selector)
    assert parts.count() > 1
    return parts.evaluate_all("(parts) => parts.filter((part) => !part.checkVisibility()).length")


def test_the_specification_is_a_few_pages_with_whole_words_and_its_sql(paper, demo):
    paper.set_content(suture.pipeline_docs(demo))
    assert_fits(paper, 8)
    assert hidden(paper, "pre") == 0
    assert re.search(r"'A1C', 3004410\),\s+\('SBP', 3004249", paper.inner_text("main"))


def test_the_report_prints_its_bars_and_code_tables(paper, demo):
    paper.set_content(report_demo(demo).file.read_text())
    assert_fits(paper, 5)
    assert hidden(paper, "svg.bar") == hidden(paper, "details tr") == 0


def test_the_specification_prints_every_value_of_a_long_rule_but_none_that_names_someone(paper, tmp_path):
    def mapping(column, terms):
        return {"source_table": "p.csv", "source_field": column} | ({"term_mapping": terms} if terms else {})

    codes = {f"code, {n}": 9000 + n for n in range(150)}
    names = {f"Smith, Ann {n}": 8532 for n in range(20)}
    person = {"person_id": ("id", None), "birth_datetime": ("born", None), "gender_concept_id": ("surname", names)}
    event = {"person_id": ("id", None), "observation_datetime": ("born", None), "observation_concept_id": ("c", codes)}
    tables = {"person": person, "observation": event}
    rules = {table: {"r": {name: mapping(*how) for name, how in fields.items()}} for table, fields in tables.items()}
    files = {
        "pipeline.yaml": 'format: 1\nname: long\ncdm: "5.4"\nsteps: [{name: r, rules: rules.json}]\n',
        "suture.local.yaml": "source: data\ntarget: omop.duckdb\n",
        "rules.json": json.dumps({"metadata": {}, "cdm": rules}),
        "data/p.csv": "id,born,surname,c\n1,1980-01-01,x,y\n",
    }
    (tmp_path / "data").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    suture.pipeline_docs(tmp_path)
    # This one is made from the cached lineage.
    paper.set_content(page := suture.pipeline_docs(tmp_path))
    assert "and 138 more, in the appendix of values" in paper.inner_text("main")
    assert paper.locator(".values tbody tr").all_inner_texts() == [f"{code}\t{term}" for code, term in codes.items()]
    assert "Smith" not in page
    assert_fits(paper, 4)
