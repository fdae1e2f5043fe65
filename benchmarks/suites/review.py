"""How long the Concepts page takes to show the next code after a decision, in a large project and in a small one."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

import suture
from benchmarks.browser import chromium, visit, workbench
from benchmarks.harness import Bench, expect
from benchmarks.report import Table
from suture.cli.demo_data import vocabulary_files
from suture.mappings.bulk import apply_bulk, plan_bulk
from suture.vocabulary.model import Concept, Match

_PIPELINE = """format: 1
name: labs
cdm: "5.4"
steps:
  - name: labs
    standardise:
      {from: source.labs, code: test, vocabulary: [LOINC, Lab], person: mrn, start: day, default_table: measurement}
"""
# The browser takes the time itself, from the key until the frame that has the next code's title.
_APPROVE = """() => new Promise((resolve) => {
    const card = document.querySelector(".review"), title = () => card.querySelector("h2").textContent;
    const [before, start] = [title(), performance.now()];
    const look = () => title() === before ? requestAnimationFrame(look) : resolve(performance.now() - start);
    card.dispatchEvent(new KeyboardEvent("keydown", {key: "a", bubbles: true}));
    look();
})"""


def run(bench: Bench) -> Iterator[Table]:
    sizes, decisions = ((20, 40), 2) if bench.quick else ((100, 50_000), 20)
    with chromium() as browser:
        times = {size: _time_decisions(bench, browser, size, decisions) for size in sizes}
    least = median(times[sizes[0]])
    rows = [
        (
            f"{size:,}",
            f"{median(each):.0f} ms",
            f"{min(each):.0f}-{max(each):.0f} ({len(each)})",
            f"{median(each) / least:.1f}",
        )
        for size, each in times.items()
    ]
    yield Table("From Approve to the next code", ("Codes", "Median", "Range (decisions)", "Ratio to the smaller"), rows)


def _time_decisions(bench: Bench, browser, size: int, decisions: int) -> list[float]:
    project = suture.MappingProject(bench.cached(f"review-{size}", lambda new: _prepare(new, size)))
    while project.changes.last_undoable("timed"):
        project.undo(by="timed")
    times = []
    with workbench(project.folder) as address, browser.new_page(base_url=address.partition("?")[0]) as page:
        page.set_default_timeout(120_000)
        page.request.get(address, max_redirects=0)
        visit(page, "/concepts?status=open")
        page.get_by_label("Your name").fill("timed")
        for _ in range(decisions):
            page.wait_for_selector(".review.ready")
            times.append(page.evaluate(_APPROVE))
    expect("the approved codes", project.coverage().covered_codes, size // 2 + decisions)
    return times


def _prepare(folder: Path, size: int) -> None:
    """Makes a project in which every code has ten suggestions, and half of the codes are approved."""
    listed = "".join(f"C{n},Local test {n},{n % 997 + 1}\n" for n in range(size))
    files = {"pipeline.yaml": _PIPELINE, "suture.local.yaml": "vocab: vocabulary\n"}
    files |= {f"vocabulary/{name}": text for name, text in vocabulary_files().items()}
    for name, text in (files | {"codes.csv": f"code,label,count\n{listed}"}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    project = suture.MappingProject(folder)
    suture.add_codes(project, folder / "codes.csv", vocabulary="Lab")
    name, about = "Analyte {} [Mass/volume] in Serum or Plasma", ("Measurement", "LOINC", "Lab Test", "S", "1-1", None)
    matches = [Match(Concept(n, name.format(n), *about), 1 - n / 20, "same words") for n in range(1, 11)]
    with project.writing():
        project.suggested.save(dict.fromkeys(project.ordered_keys(), matches))
    half = project.find(project.ordered_keys()[::2]).values()
    apply_bulk(project, plan_bulk(project, "approved", list(half)), by="earlier")
