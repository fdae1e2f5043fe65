import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from vocabulary.bundles import command, concept, maps_to, write_bundle
from vocabulary.clinic import CONDITIONS, write_clinic

from benchmarks.__main__ import main as benchmarks
from suture import SutureError, load_vocabulary, open_vocabulary, search_vocabulary
from suture.vocabulary.index import index_folder


def ids(text, vocab, **filters):
    return [match.concept.concept_id for match in search_vocabulary(text, vocab, **filters)]


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("atrial fibrillation", 1),
        ("FIBRILLATION, ATRIAL", 1),
        ("artial fibrilation", 1),
        ("atrial flu", 2),
        ("nisomnia", 17),
        ("menieres", 11),
        ("Me\u0301nie\u0300re", 11),
        ("endolymphatic hydrops", 11),
        ("E11.9", 50),
        ("e119", 50),
        ("Digoxin 0.25 MG Oral Tablet Box", 47),
        ("mL", 41),
        ("ML", 40),
        ("37", 37),
        ("cardiac glycosides", 53),
    ],
)
def test_a_concept_is_found(clinic, text, first):
    assert ids(text, clinic)[0] == first


def test_filters(clinic):
    assert set(ids("diabetes", clinic)) >= {5, 6, 50}
    assert ids("diabetes", clinic, domains=["observation"]) == ids("diabetes", clinic, vocabularies=["ICD10"]) == [50]
    assert ids("diabetes", clinic, domains=["Observation"], standard=True) == []
    assert ids("palpitations", clinic) == [52]
    assert ids("palpitations", clinic, standard=True) == ids("52", clinic, standard=True) == []
    assert len(ids("digoxin", clinic, top=2)) == 2
    with pytest.raises(SutureError, match="Did you mean 'condition'"):
        ids("diabetes", clinic, domains=["Conditoin"])


def test_a_class_filter_applies_to_the_concept_that_is_returned(clinic):
    assert ids("digoxin", clinic, classes=["marketed product"]) == [47]
    assert ids("maturity onset", clinic, classes=["Other"], standard=True) == [6]
    assert ids("maturity onset", clinic, classes=["Marketed Product"], standard=True) == []
    filters = open_vocabulary(clinic).filters
    assert filters.classes == ["Ingredient", "Marketed Product", "Other"] and "RxNorm Extension" in filters.vocabularies


@pytest.mark.parametrize("apostrophe", ["", "'", "`", "\u00b4", "\u2019", "\u02bc"])
def test_accents_and_apostrophes_change_no_score(clinic, apostrophe):
    exact = search_vocabulary("Ménière's disease", clinic)[0]
    assert search_vocabulary(f"MENIERE{apostrophe}S disease", clinic)[0][:2] == exact[:2]


def test_pages_have_every_match_once(tmp_path):
    # The index prefers the short names, and the scorer the long ones, so a deeper search finds better matches.
    names = [f"Wound {n}" if n % 2 else f"Wound (of the skin, or of the like) {n}" for n in range(500)]
    vocab = write_bundle(tmp_path, concept=[concept(n, name) for n, name in enumerate(names, 1)])
    paged = [found for offset in range(0, 560, 70) for found in ids("wound", vocab, top=70, offset=offset)]
    assert paged == ids("wound", vocab, top=1000) and sorted(paged) == list(range(1, 501))


def test_a_concepts_relatives(tmp_path):
    names = {1: "Lung disease", 2: "Asthma", 3: "Severe asthma", 4: "Mild asthma", 5: "Very mild asthma"}
    vocab = write_bundle(
        tmp_path,
        concept=[concept(number, name) for number, name in names.items()],
        concept_ancestor=[(1, 2, 1, 1), (2, 2, 0, 0), (2, 3, 1, 1), (2, 5, 2, 2), (2, 99, 1, 1)],
        concept_relationship=[(child, 2, "Is a", *maps_to(0, 0, "D" * (child == 5))[3:]) for child in (3, 4, 5)],
        concept_synonym=[(2, "ASTHMA", 0), (2, "Bronchial asthma", 0)],
    )
    shown = json.loads(command("vocab", "show", 2, "--vocab", vocab, "--json").stdout)
    assert [[each["concept_id"] for each in shown[kind]] for kind in ("parents", "children")] == [[1], [4, 3]]
    assert shown["synonyms"] == ["Bronchial asthma"]
    assert "1 of its 2 children" in command("vocab", "show", 2, "--vocab", vocab, "--top", 1).stdout
    assert "no concept 99" in command("vocab", "show", 99, "--vocab", vocab).stderr
    assert open_vocabulary(vocab).relatives(99) == ([], [], 0, [])


@pytest.mark.parametrize("text", ["E11.9", "50", "maturity onset"])
def test_a_concept_that_is_not_standard_gives_way_to_its_valid_target(clinic, text):
    (match,) = search_vocabulary(text, clinic, standard=True, domains=["Condition"], top=1)
    assert match.concept.concept_id == 6
    assert "mapped from ICD10 E11.9" in match.why
    assert open_vocabulary(clinic).concept(51).maps_to == (1,)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.text(max_size=6) | st.sampled_from(["0 mg/0ml", "5%", "of", "(", "# 1", "non-", "atrial", "9" * 30]))
)
def test_any_text_gives_distinct_concepts_in_order(clinic, pieces):
    matches = search_vocabulary(" ".join(pieces), clinic)
    scores = [match.score for match in matches]
    assert scores == sorted(scores, reverse=True) and all(0 <= score <= 1 for score in scores)
    assert len({match.concept for match in matches}) == len(matches)


def test_very_long_or_broken_text_is_no_trouble(clinic):
    assert ids("insomnia " + "x" * 10**6, clinic)[0] == ids("insomnia \udcff", clinic)[0] == 17


def test_threads_share_one_index(tmp_path):
    folder = write_clinic(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda name: ids(name, folder)[0], CONDITIONS.values())) == list(CONDITIONS)


@pytest.mark.parametrize("form", ["folder", "zip", "file"])
def test_the_index_is_kept_until_the_vocabulary_changes(tmp_path, form):
    def publish(name):
        folder = write_bundle(tmp_path / "athena", concept=[concept(1, name)])
        if form == "file":
            return load_vocabulary(folder, tmp_path / "v.duckdb").file
        return folder if form == "folder" else tmp_path / shutil.make_archive(tmp_path / "v", "zip", folder)

    vocab = publish("Asthma")
    before, built = sorted(tmp_path.rglob("*")), []
    assert ids("asthma", vocab, progress=lambda *_: built.append(1)) == [1] and built
    assert ids("asthma", vocab, progress=lambda *_: pytest.fail("built again")) == [1]
    assert sorted(tmp_path.rglob("*")) == before
    publish("Psoriasis")
    assert (ids("asthma", vocab), ids("psoriasis", vocab)) == ([], [1])
    assert list(index_folder(vocab).parent.iterdir()) == [index_folder(vocab)]


def test_a_damaged_index_is_built_again(tmp_path):
    folder = write_clinic(tmp_path)
    index_folder(folder).mkdir(parents=True)
    (index_folder(folder) / "meta.json").write_text("{")
    assert ids("insomnia", folder) == [17]


def test_a_database_from_elsewhere_needs_only_a_concept_table(clinic, tmp_path):
    with duckdb.connect(file := tmp_path / "theirs.db") as connection:
        connection.execute("CREATE TABLE person AS SELECT 1 AS id")
    with pytest.raises(SutureError, match="no concept table"):
        ids("insomnia", file)
    with duckdb.connect(file) as connection:
        connection.execute(f"ATTACH '{clinic}' AS v (READ_ONLY); CREATE TABLE CONCEPT AS FROM v.concept")
    assert ids("insomnia", file) == [17]


def test_the_command(clinic, tmp_path):
    found = json.loads(command("vocab", "search", "atrial", "fib", "--json", env={"SUTURE_VOCAB": str(clinic)}).stdout)
    assert (found[0]["concept_id"], found[0]["concept_name"]) == (1, "Atrial fibrillation")
    assert "non-standard, maps to 6" in command("vocab", "search", "E11.9", "--vocab", clinic).stdout
    assert "No concept matches" in command("vocab", "search", "zzz", "--vocab", clinic).stdout
    assert "SUTURE_VOCAB" in command("vocab", "search", "x").stderr
    assert "no such vocabulary" in command("vocab", "search", "x", "--vocab", tmp_path / "absent").stderr


def test_the_benchmark_runs_and_its_results_are_right(tmp_path):
    result = CliRunner().invoke(benchmarks, ["vocabulary", "--quick", "--folder", str(tmp_path)])
    assert result.exit_code == 0, result.output
    assert "Loading 3,000 concepts" in result.stdout and "Searching 3,000 concepts" in result.stdout
