"""The demo's ETL specification and report, as Chromium prints them."""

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
