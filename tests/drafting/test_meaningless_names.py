"""Renaming and shuffling a source's tables and columns may add questions, but it never changes an enabled step."""

import re

import pytest
from drafting import invented
from ruamel.yaml import YAML

from suture.drafting.hints import plain_words

pytestmark = pytest.mark.slow


def enabled_steps(site, old):
    """Each enabled step with the words of its script, in the source's old names."""

    def words(text):
        text = re.sub(r"Local[\w ]*|--.*", "", text)
        return sorted(
            word.lower() for new in re.findall(r"\w+", text) for word in re.findall(r"\w+", old.get(new, new))
        )

    steps = {}
    for step in YAML(typ="safe").load(site.folder / "pipeline.yaml")["steps"]:
        settings = step.get("standardise", {})
        script = step.get("sql") or settings.pop("query", None)
        if step.get("enabled", True):
            name = plain_words(old.get(step["name"], step["name"]))
            text = (site.folder / script).read_text("utf-8") if script else ""
            # An unnamed column of 1 and 2 is not even known to be the sex.
            text = re.sub(r".* AS gender_source_value,", "", text)
            # Nor is an unnamed later date known to be the end of the visit.
            text = re.sub(r".* AS visit_end_date(time)?,", "", text)
            steps[name] = {key: words(str(value)) for key, value in settings.items()}, words(text)
    return steps


@pytest.mark.parametrize(
    ("make", "certain"),
    [
        (invented.klinikum, {"people", "visits", "diagnosen", "derived"}),
        (invented.consultorio, {"people", "historia", "recetas", "derived"}),
        (invented.flat_file, {"people", "export", "derived"}),
    ],
)
def test_the_enabled_steps_stay_the_same(drafted, make, certain):
    for seed in (11, 12):
        source = make(seed)
        named = enabled_steps(drafted(source, delimiter=";"), {})
        renamed, old = invented.renamed(source, seed)
        nameless = enabled_steps(drafted(renamed, delimiter=";"), old)
        assert certain <= nameless.keys()
        assert nameless == {name: named.get(name) for name in nameless}
