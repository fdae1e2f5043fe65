"""A run's state is saved as a journal of its changes."""

import json
from random import Random

import pytest

from suture.pipeline.journal import Journal, replay


def some_value(random):
    return random.choice([None, random.randrange(3), "text", [random.randrange(3)], {}, {"inner": []}, (1, "pair")])


def change(content, random):
    key = random.choice(["a", "b", "c", 7])
    inner = content.get(key)
    if isinstance(inner, dict) and random.random() < 0.8:
        change(inner, random)
    elif isinstance(inner, list) and random.random() < 0.8:
        inner.insert(random.choice([0, len(inner)]), some_value(random))
    elif random.random() < 0.3:
        content.pop(key, None)
    else:
        content[key] = some_value(random)


@pytest.mark.parametrize("seed", range(5))
def test_each_entry_is_replayed_as_it_was_saved(tmp_path, seed):
    random, journal, content, saved = Random(seed), Journal(tmp_path / "journal"), {"all": {}}, []
    for _ in range(20):
        for _ in range(random.randrange(8)):
            change(content["all"], random)
        journal.add(content)
        saved.append(json.loads(json.dumps(content)))
    assert [replay(journal.file, entries) for entries in range(1, 21)] == saved


def test_an_entry_has_only_the_change_and_one_that_is_cut_short_is_not_used(tmp_path):
    journal, content = Journal(tmp_path / "journal"), {"done": dict.fromkeys(range(1000), "a step")}
    journal.add(content)
    size = journal.file.stat().st_size
    journal.add({"done": content["done"] | {1000: "one more"}})
    assert journal.file.stat().st_size - size < 200
    journal.file.write_bytes(journal.file.read_bytes()[:-10])
    assert len(replay(journal.file, 1)["done"]) == 1000
    assert [replay(journal.file, 2), replay(journal.file, 3), replay(tmp_path / "absent", 1)] == [None] * 3
