"""The search index: every name of every concept, in Tantivy. It is cached, and rebuilt when the vocabulary changes."""

import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path
from tantivy import DocAddress, Index, Occur, Query, SchemaBuilder, TextAnalyzerBuilder, Tokenizer

from suture.core.errors import InputError, OutputError, Problem
from suture.core.limits import resources
from suture.vocabulary.athena_files import find_members
from suture.vocabulary.lexicon import analyzer
from suture.vocabulary.model import Concept, Entry, Progress
from suture.vocabulary.workspace import workspace

FORMAT = 2
CODE_NOISE = re.compile(r"[\s.\[\]{}'-]")
_WRITER_BYTES = 1_000_000_000
# Visiting the names that contain a word takes about 20 ms per million. So a word in more names than this is not
# searched for, and only raises the score of names that other words found.
_COMMON = 150_000
_MOST_OPTIONAL = 40
_LONGEST_WORD = 40
_RELATIVES_FILE = "relatives.parquet"


class Clause(NamedTuple):
    """One term of a search. It matches any of its `choices`, each of which is a group of words with a weight."""

    choices: Sequence[tuple[Sequence[str], float]]
    optional: bool = False


def write_index(folder: Path, batches: Iterable[tuple[list[str], float]], progress: Progress | None) -> None:
    schema = SchemaBuilder()
    schema.add_text_field("text", tokenizer_name="words", index_option="freq")
    schema.add_text_field("tags", tokenizer_name="tags", index_option="basic")
    schema.add_bytes_field("entry", stored=True)
    folder.mkdir()
    try:
        index = Index(schema.build(), str(folder))
        index.register_tokenizer("words", analyzer())
        index.register_tokenizer("tags", TextAnalyzerBuilder(Tokenizer.regex(r"[^\t]+")).build())
        # With one thread the names are stored in the order given, so ties always break the same way.
        limit = resources().memory
        writer = index.writer(min(_WRITER_BYTES, limit // 5) if limit else _WRITER_BYTES, num_threads=1)
        for documents, share in batches:
            for document in documents:
                writer.add_json(document)
            if progress:
                progress("Indexing the vocabulary, once", share)
        writer.commit()
        writer.wait_merging_threads()
    except ValueError as error:
        advice = "Check the free disk space, or name another folder in SUTURE_CACHE."
        raise OutputError(Problem(f"the index cannot be written: {error}", str(folder), advice=advice)) from None
    index.reload()
    _write_words(index, folder)


def _write_words(index: Index, folder: Path) -> None:
    """Saves the index's words for spelling correction. Line n has the words of n letters, each between spaces."""
    lines: list[list[str]] = [[] for _ in range(_LONGEST_WORD + 1)]
    for word, _ in sorted(index.searcher().terms_with_prefix("text", "")):
        if word.isalpha() and len(word) <= _LONGEST_WORD:
            lines[len(word)].append(word)
    (folder / "words.txt").write_text("\n".join(f" {' '.join(words)} " for words in lines), "utf-8")


class NameIndex:
    """A search index that is open for reading, from any thread.

    Each name has tags to filter by. `domain:`, `vocabulary:` and `class:` describe its concept. With `to-` before them,
    they describe the standard concepts that it is or maps to, and `to-standard` says that there is one. `core` marks
    standard concepts other than RxNorm Extension's products.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        index = Index.open(str(folder))
        index.config_reader("manual")
        self._schema, self._searcher = index.schema, index.searcher()
        self.size = self._searcher.num_docs
        self.words_by_length = (folder / "words.txt").read_text("utf-8").split("\n")
        self.frequency = lru_cache(maxsize=200_000)(partial(self._searcher.doc_freq, "text"))
        self.concept = lru_cache(maxsize=50_000)(self._concept)
        self._entry = lru_cache(maxsize=50_000)(self._read_entry)

    def rarity(self, word: str) -> float:
        return math.log(1 + self.size / (self.frequency(word) + 0.5))

    def completions(self, prefix: str, most: int) -> list[str]:
        """Returns the most common words that start with `prefix`."""
        return [word for word, _ in self._searcher.terms_with_prefix("text", prefix, limit=most)]

    @cached_property
    def domains(self) -> list[str]:
        return self._values("domain:")

    @cached_property
    def vocabularies(self) -> list[str]:
        return self._values("vocabulary:")

    @cached_property
    def classes(self) -> list[str]:
        return self._values("class:")

    def example(self, tag: str) -> Concept:
        """Returns a concept that has this tag, which must be in the index."""
        return self._run(self._tagged([[tag]]), 1)[0].concept

    def relatives(self, concept_id: int) -> tuple[list[int], list[int], list[str]]:
        """Returns the ids of a concept's parents and children, and its synonyms."""
        from suture.backends.duckdb.athena import read_relatives

        return read_relatives(self.folder / _RELATIVES_FILE, concept_id)

    def _values(self, prefix: str) -> list[str]:
        return sorted(tag.removeprefix(prefix) for tag, _ in self._searcher.terms_with_prefix("tags", prefix))

    def _concept(self, concept_id: int) -> Concept | None:
        return next((entry.concept for entry in self._run(self._tagged([[f"id:{concept_id}"]]), 1)), None)

    def with_code(self, code: str, tags: Sequence[Sequence[str]]) -> list[Entry]:
        """Returns the concepts with this code, ignoring letter case and punctuation."""
        key = CODE_NOISE.sub("", code.lower())
        return self._run(self._tagged([[f"code:{key}"], *tags]), 100) if key else []

    def has(self, words: Sequence[str], tags: Sequence[Sequence[str]]) -> bool:
        """Whether a name with these tags has all of the words."""
        return bool(self.find([Clause([(words, 1.0)])], tags, 1))

    def concepts_tagged(self, tags: Sequence[Sequence[str]]) -> Iterator[Concept]:
        """Yields, once each, the concepts that have at least one tag from every group in `tags`."""
        query = self._tagged(tags)
        count = self._searcher.search(query, 1).count  # type: ignore[attr-defined]
        for _, address in self._searcher.search(query, max(count, 1), count=False).hits:
            if (entry := self._read_entry(address.segment_ord, address.doc)).synonym is None:
                yield entry.concept

    def find(self, clauses: Sequence[Clause], tags: Sequence[Sequence[str]], most: int) -> list[Entry]:
        """Returns the names that best match the clauses, among those that have a tag from each group of `tags`."""
        sizes = [sum(min(map(self.frequency, words)) for words, _ in clause.choices) for clause in clauses]
        needed = [size for size, clause in zip(sizes, clauses, strict=True) if size and not clause.optional]
        if not any(sizes):
            return []
        searched, boosting = [], []
        for size, clause in zip(sizes, clauses, strict=True):
            if not size:
                continue
            choices = self._choices(clause)
            if not needed or (not clause.optional and size <= max(_COMMON, min(needed))):
                searched.append((Occur.Should, Query.disjunction_max_query(choices) if choices[1:] else choices[0]))
            else:
                boosting += choices
        query = Query.boolean_query(searched)
        if tags:
            query = Query.boolean_query([(Occur.Must, query), (Occur.Must, self._tagged(tags))])
        # Add optional clauses one by one: Tantivy skips ahead in a single one, but reads nearly all of a union.
        for choice in boosting[:_MOST_OPTIONAL]:
            query = Query.boolean_query([(Occur.Must, query), (Occur.Should, choice)])
        return self._run(query, most)

    def _choices(self, clause: Clause) -> list[Query]:
        choices = []
        for words, weight in clause.choices:
            if not all(map(self.frequency, words)):
                continue
            # BM25 favours rare words, so a misspelling would beat the right word. Dividing by rarity cancels that.
            boost = weight / sum(map(self.rarity, words))
            terms = [Query.term_query(self._schema, "text", word, "freq") for word in words]
            every = terms[0] if len(terms) == 1 else Query.boolean_query([(Occur.Must, term) for term in terms])
            choices.append(Query.boost_query(every, boost))
        return choices

    def _tagged(self, tags: Sequence[Sequence[str]]) -> Query:
        def any_of(group: Sequence[str]) -> Query:
            terms = (Query.term_query(self._schema, "tags", tag, "basic") for tag in group)
            return Query.boolean_query([(Occur.Should, term) for term in terms])

        return Query.const_score_query(Query.boolean_query([(Occur.Must, any_of(group)) for group in tags]), 0)

    def _run(self, query: Query, most: int) -> list[Entry]:
        hits = self._searcher.search(query, most, count=False).hits
        return [self._entry(address.segment_ord, address.doc) for _, address in hits]

    def _read_entry(self, segment: int, number: int) -> Entry:
        *fields, targets, synonym = json.loads(self._searcher.doc(DocAddress(segment, number))["entry"][0])
        return Entry(Concept._make([*fields, tuple(sorted(set(map(int, (targets or "").split()))))]), synonym)


_SEARCHED_TABLES = ("concept", "concept_synonym", "concept_relationship", "concept_ancestor")


def cache_folder() -> Path:
    return Path(os.environ.get("SUTURE_CACHE") or user_cache_path("suture", appauthor=False))


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def files_fingerprint(*files: Path) -> str:
    """Returns a fingerprint that changes when any of the files is written or replaced."""
    return digest([(file.name, (facts := file.stat()).st_size, facts.st_mtime_ns, facts.st_ino) for file in files])


def index_folder(vocabulary: Path) -> Path:
    """Returns the folder for the index of the vocabulary's current contents. It may not exist yet."""
    if not vocabulary.exists():
        advice = "Give a file that `suture vocab load` made, or an ATHENA zip or folder."
        raise InputError(Problem("there is no such vocabulary", str(vocabulary), advice=advice))
    if vocabulary.is_dir():
        files = [member.path for member in find_members(vocabulary).values()]
    else:
        files = [file for file in (vocabulary, vocabulary.with_name(f"{vocabulary.name}.wal")) if file.exists()]
    return cache_folder() / "indexes" / digest(str(vocabulary.resolve())) / f"{FORMAT}-{files_fingerprint(*files)}"


def build_index(vocabulary: Path, folder: Path, progress: Progress | None) -> None:
    """Builds the index in `folder`, all or nothing, and removes the same vocabulary's outdated indexes."""
    from suture.backends.duckdb.athena import name_documents, write_relatives
    from suture.vocabulary.athena import load_vocabulary

    with workspace(folder.with_name("index")) as work:
        database = vocabulary
        if vocabulary.is_dir() or not _is_database(vocabulary):
            database = work / "bundle.duckdb"
            load_vocabulary(vocabulary, database, progress=progress, only=_SEARCHED_TABLES)
        write_index(work / "index", name_documents(database, work, CODE_NOISE.pattern), progress)
        write_relatives(database, work, work / "index" / _RELATIVES_FILE)
        # Another process may have finished the same index meanwhile.
        with suppress(OSError):
            (work / "index").rename(folder)
        folder.stat()
    for other in folder.parent.iterdir():
        if other != folder and not other.name.startswith("."):
            shutil.rmtree(other, ignore_errors=True)


def _is_database(file: Path) -> bool:
    with file.open("rb") as content:
        return content.read(12)[8:] == b"DUCK"
