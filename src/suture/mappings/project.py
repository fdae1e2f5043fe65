"""`MappingProject`: lists a pipeline's codes, records decisions on them, and reports how many are mapped."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from suture.core.display import Blocks, displayed
from suture.core.errors import Problem, SutureError, did_you_mean, listed
from suture.mappings.coverage import Coverage
from suture.mappings.decisions import (
    ConflictError,
    Others,
    UserAction,
    mapping_to,
    refuse_others_work,
    refuse_weak,
    user_name,
)
from suture.mappings.fitting import refuse_misfits
from suture.mappings.history import Change, Edit, difference
from suture.mappings.model import (
    STANDINGS,
    Code,
    ConceptMapping,
    DecidedCode,
    Equivalence,
    Key,
    SiteCode,
    Standing,
    Status,
    Target,
    status_of,
)
from suture.mappings.project_files import ProjectFiles
from suture.mappings.script import rule_of_runs
from suture.vocabulary.model import Concept, Match

Named = Code | tuple[str, str] | str
"""A way to name a code: a `Code`, a (vocabulary, code) pair, or just the code if only one vocabulary has it."""

_UNDECIDED = DecidedCode("", "")


class CodePage(NamedTuple):
    codes: list[Code]
    total: int
    """How many codes pass the filters."""


class Undone(NamedTuple):
    change: Change
    restored: list[Key]
    kept: list[Key]
    """The codes that were left as they are, because someone has changed them since."""

    @property
    def words(self) -> str:
        if not self.restored:
            return f"You {self.change.words}, but that cannot be undone, because of a later change."
        kept = f" Left as they are, because of a later change: {listed([key.code for key in self.kept])}."
        return f"Undone: you had {self.change.words}.{kept * bool(self.kept)}"


@displayed
class MappingProject(ProjectFiles):
    """The codes and mappings in a pipeline's folder. Threads may share it, and each call sees the latest files.

    A change to a `Code` that you pass is refused if anyone has decided on it since you listed it.
    """

    def _status(self, key: Key) -> Standing:
        return status_of(self.decided.records.get(key), key in self.suggested.keys)

    def _code(self, key: Key, suggestions: Iterable[Match] = ()) -> Code:
        site_code = self.site_codes.records.get(key) or SiteCode(*key)
        decided = self.decided.records.get(key) or _UNDECIDED
        taken = {mapping.concept_id for mapping in decided.mappings if mapping.relationship == "Maps to"}
        fresh = [match for match in suggestions if match.concept.concept_id not in taken]
        about = decided.label or site_code.label, decided.domain or site_code.domain, site_code.rows, self._status(key)
        local = site_code.imported, site_code.profile, [origin for origin in site_code.counts if origin]
        return Code(key.vocabulary, key.code, *about, decided.mappings, decided.comments, fresh, *local)

    def _key(self, named: Named) -> Key:
        vocabulary, code = (None, named) if isinstance(named, str) else named[:2]
        if (key := Key(vocabulary or "", code)) in self.site_codes.records or key in self.decided.records:
            return key
        keys = [key for key in self._within(vocabulary) if key.code == code]
        if len(keys) > 1:
            what = f"the code is in {listed(sorted(key.vocabulary for key in keys))}"
            raise SutureError(Problem(what, advice="Say which with --source-vocabulary."))
        if not keys:
            advice = "Letter case counts. Find it with `suture concepts list --search TEXT`, or add it."
            raise SutureError(Problem("the project has no such code", advice=advice))
        return keys[0]

    def _within(self, vocabulary: str | None) -> list[Key]:
        if vocabulary is None:
            return self.ordered_keys()
        names = self.vocabularies()
        if not (same := {name for name in names if name.lower() == vocabulary.lower()}):
            advice = did_you_mean(vocabulary, names) or f"It has {listed(names) or 'none'}."
            raise SutureError(Problem(f"the project has no source vocabulary '{vocabulary}'", advice=advice))
        return [key for key in self.ordered_keys() if key.vocabulary in same]

    def vocabularies(self) -> list[str]:
        with self.reading():
            return sorted({key.vocabulary for key in self.ordered_keys()})

    def codes(
        self,
        *,
        status: Collection[Standing] = (),
        vocabulary: str | None = None,
        domain: str | None = None,
        search: str = "",
        offset: int = 0,
        limit: int | None = 50,
        suggestions: bool = True,
    ) -> CodePage:
        """Lists codes, most rows first. Each word of `search` must be in the code, its label or a target's name."""
        with self.reading():
            keys = self._within(vocabulary)
            if status:
                wanted = {status} if isinstance(status, str) else set(status)
                keys = [key for key in keys if self._status(key) in wanted]
            if domain or search:
                words = search.casefold().split()
                keys = [key for key in keys if self._matches(key, domain, words)]
            page = keys[offset : None if limit is None else offset + limit]
            return CodePage(list(self.find(page, suggestions=suggestions).values()), len(keys))

    def _matches(self, key: Key, domain: str | None, words: Sequence[str]) -> bool:
        site_code, decided = self.site_codes.records.get(key), self.decided.records.get(key)
        code_domain = (decided and decided.domain) or (site_code and site_code.domain) or ""
        if domain and code_domain.lower() != domain.lower():
            return False
        text = f"{key.code} {site_code.label}" if site_code else key.code
        if decided:
            text = " ".join([text, decided.label, *[mapping.concept_name for mapping in decided.mappings]])
        return all(map(text.casefold().__contains__, words))

    def code(self, named: Named) -> Code:
        with self.reading():
            key = self._key(named)
            return self._code(key, self.suggested.read([key]).get(key, ()))

    def find(self, keys: Iterable[Key], *, suggestions: bool = True) -> dict[Key, Code]:
        """Returns those of the codes that the project has, in the order given."""
        with self.reading():
            present = [key for key in keys if key in self.site_codes.records or key in self.decided.records]
            matches = self.suggested.read(present if suggestions else ())
            return {key: self._code(key, matches.get(key, ())) for key in present}

    def coverage(self, vocabulary: str | None = None) -> Coverage:
        codes, rows, uncounted, covered = Counter[Standing](), Counter[Standing](), Counter[Standing](), []
        rule = rule_of_runs(self.folder)
        with self.reading():
            for key in self._within(vocabulary):
                site_code, decided = self.site_codes.records.get(key), self.decided.records.get(key)
                status, count = self._status(key), site_code.rows if site_code else None
                codes[status] += 1
                rows[status] += count or 0
                uncounted[status] += count is None
                if decided and decided.is_covered(rule):
                    covered.append(count or 0)
        all_codes, all_rows, unknown = ({s: counts[s] for s in STANDINGS} for counts in (codes, rows, uncounted))
        return Coverage(all_codes, all_rows, len(covered), sum(covered), unknown)

    def decide(
        self,
        code: Named,
        status: Status,
        targets: Iterable[Target | int | Concept | Match] = (),
        *,
        by: str | None = None,
        comment: str = "",
        equivalence: Equivalence | None = None,
        add: bool = False,
        only: bool = False,
        drop_rows: bool = False,
        unlock: bool = False,
        dry_run: bool = False,
    ) -> Code:
        """Gives the targets a status, and returns the code as it then is. With `dry_run`, nothing is saved.

        With no targets, it applies to the code's current ones, else to the vocabulary's, else to its best suggestion.
        A weak suggestion is approved only if it is named. On someone else's mapping, the decision counts as a review.
        Approved targets replace those of the same relationship. `add` keeps these, and `only` replaces all others.
        Dropping one of several targets that the code gets from outside the project needs `only` or `drop_rows`.
        """
        act, seen = (
            UserAction(user_name(by), comment.strip(), unlock),
            code if isinstance(code, Code) else self.code(code),
        )
        chosen = [each if isinstance(each, Target) else Target(each) for each in targets]
        if chosen and status == "ignored":
            raise SutureError(Problem("an ignored code has no target", advice="Name no concept, or reject it."))
        # A caller who passes a `Code` has already seen its targets, so weak ones are not refused.
        if status == "approved" and not chosen and seen is not code:
            for mapping in seen.mappings:
                refuse_weak(mapping)
        named = self._mappings(chosen, seen, must_be_standard=status == "approved")
        if status == "approved" and (add or not named) and not seen.targets:
            named = [*self._from_vocabulary(seen), *named]
        others: Others = "keep" if add else "replace all" if only else "replace alike"

        def change(now: Code) -> Code:
            # The suggestions may have been made again since the caller saw them.
            return act.decide(now._replace(suggestions=seen.suggestions), status, named, equivalence, others)

        return self._change(code, act.by, status, change, dry_run=dry_run, may_drop_rows=only or drop_rows)

    def _from_vocabulary(self, code: Code) -> Sequence[ConceptMapping]:
        """Returns the vocabulary's own mappings of the code, other than those that someone has rejected."""
        known, rejected = self.usage().in_vocabulary([code]).get(code.key), {m.target for m in code.mappings}
        return [mapping for mapping in known.targets if mapping.target not in rejected] if known else []

    def review(
        self,
        code: Named,
        status: Status,
        concept_ids: Collection[int] = (),
        *,
        by: str | None = None,
        comment: str = "",
    ) -> Code:
        """Votes on other people's mappings, replacing any earlier vote by the same person."""
        act = UserAction(user_name(by), comment.strip())
        # A vote is on targets that their author has chosen.
        return self._change(code, act.by, status, lambda now: act.review(now, status, concept_ids), may_drop_rows=True)

    def comment(self, code: Named, text: str, concept_ids: Collection[int] = (), *, by: str | None = None) -> Code:
        act = UserAction(user_name(by), text.strip())
        return self._change(code, act.by, "commented on", lambda now: act.remark(now, concept_ids))

    def clear(
        self, code: Named, concept_ids: Collection[int] = (), *, by: str | None = None, unlock: bool = False
    ) -> Code:
        """Withdraws the person's reviews and mappings of a code. Comments stay."""
        act = UserAction(user_name(by), unlock=unlock)
        return self._change(code, act.by, "cleared", lambda now: act.clear(now, concept_ids))

    def _change(
        self,
        named: Named,
        by: str,
        action: str,
        change: Callable[[Code], Code],
        *,
        dry_run: bool = False,
        may_drop_rows: bool = False,
    ) -> Code:
        from suture.mappings.effects import refuse_unseen_loss

        usage = self.usage() if action == "approved" else None
        with self.reading() if dry_run else self.writing():
            after = change(before := self._as_seen(named))
            if usage:
                earlier = [mapping.decision for mapping in before.mappings]
                refuse_misfits(
                    after, usage.column(after), [m.target for m in after.mappings if m.decision not in earlier]
                )
            if dry_run:
                standing = DecidedCode(*after.key, mappings=after.mappings).standing
                return after._replace(status=standing or before.status)
            if usage and not may_drop_rows:
                refuse_unseen_loss(self, before, after)
            self.store([after], by, action)
            return self.code(before.key)

    def _as_seen(self, named: Named) -> Code:
        code = self.code(named)
        if isinstance(named, Code) and named.version != code.version:
            raise ConflictError
        return code

    def store(self, codes: Sequence[Code], by: str, action: str, **header: Any) -> None:
        """Saves these codes' mappings and comments, as one change in the history. Call it inside `writing()`."""
        records = {
            c.key: DecidedCode(*c.key, c.label, c.domain, c.mappings, c.comments) if c.mappings or c.comments else None
            for c in codes
        }
        with self.changes.recording(by, action, self._edits(records)):
            self._save(records, **header)

    def _edits(self, records: Mapping[Key, DecidedCode | None]) -> list[Edit]:
        pairs = ((key, self.decided.records.get(key), after) for key, after in records.items())
        line = self.decided.line
        return [Edit(key, difference(old, new), line(old), line(new)) for key, old, new in pairs if old != new]

    def _save(self, records: Mapping[Key, DecidedCode | None], **header: Any) -> None:
        undecided = [key for key, record in records.items() if record is None]
        # A code known only from the shared mappings must stay in the list when its last mapping is removed.
        if unlisted := [self._code(key) for key in undecided if key not in self.site_codes.records]:
            self.site_codes.save(SiteCode(*code.key, code.label, code.domain) for code in unlisted)
        self.decided.save(filter(None, records.values()), undecided, **header)

    def remove(self, codes: Iterable[Named], *, by: str | None = None, unlock: bool = False) -> int:
        """Takes codes out of the project, and returns how many. Refuses if someone else has worked on any of them."""
        by = user_name(by)
        with self.writing():
            chosen = {code.key: code for code in map(self._as_seen, codes)}
            if not unlock:
                refuse_others_work(chosen.values(), by)
            decided, site = self.decided, self.site_codes
            edits = [
                Edit(key, "", decided.line(decided.records.get(key)), None, site.line(site.records.get(key)))
                for key in chosen
            ]
            with self.changes.recording(by, "removed", edits):
                decided.save((), chosen)
                site.save((), chosen)
        return len(chosen)

    def history(self, code: Named | None = None, *, by: str | None = None, limit: int | None = None) -> list[Change]:
        """Lists the changes that were made in this folder, to one code or to any, starting with the latest."""
        return self.changes.changes(self.code(code).key if code else None, by, limit)

    def undo(self, change_id: int | None = None, *, by: str | None = None) -> Undone:
        """Takes back the person's last change. With `change_id`, it refuses unless that is their last change."""
        by = user_name(by)
        with self.writing():
            if (change := self.changes.last_undoable(by)) is None:
                raise SutureError(Problem(f"{by} has made no change that can be undone"))
            if change_id not in (None, change.id):
                raise SutureError(Problem(f"your last change is now another one: you {change.words}"))
            edits, record = self.changes.edits(change), self.decided.record
            intact = {e.key: e for e in edits if self._is_as_left(e, was_removed=change.action == "removed")}
            if not intact:
                self.changes.pass_over(change)
                return Undone(change, [], [edit.key for edit in edits])
            records = {key: record(edit.before) for key, edit in intact.items()}
            with self.changes.recording(by, "undid a change to", self._edits(records), undoes=change.id):
                removed = (self.site_codes.record(edit.listed) for edit in intact.values())
                self.site_codes.save(code for code in removed if code)
                self._save(records)
        return Undone(change, list(intact), [edit.key for edit in edits if edit.key not in intact])

    def _is_as_left(self, edit: Edit, *, was_removed: bool) -> bool:
        is_present = edit.key in self.site_codes.records or edit.key in self.decided.records
        return is_present != was_removed and self.decided.records.get(edit.key) == self.decided.record(edit.after)

    def _mappings(self, targets: Sequence[Target], code: Code, *, must_be_standard: bool) -> list[ConceptMapping]:
        known: dict[int, Concept | Match] = {match.concept.concept_id: match for match in code.suggestions}
        # A mapping whose target has left the vocabulary can still be rejected or reviewed.
        current = {mapping.target: mapping for mapping in code.mappings}
        ids = {c for c, relationship in targets if isinstance(c, int) and (relationship, c) not in current}
        if ids - known.keys():
            from suture.mappings.lookup import concept_lookup

            with concept_lookup(self.folder, self.vocab) as vocabulary:
                known |= vocabulary.concepts(ids - known.keys())
        mappings = []
        for target, relationship in targets:
            if isinstance(target, int) and (relationship, target) in current:
                mappings.append(current[relationship, target])
                continue
            if (chosen := known.get(target) if isinstance(target, int) else target) is None:
                advice = "Find its id with `suture vocab search TEXT --standard`."
                raise SutureError(Problem(f"the vocabulary has no concept {target}", advice=advice))
            concept = chosen.concept if isinstance(chosen, Match) else chosen
            if must_be_standard and not concept.is_target:
                advice = f"See what it maps to with `suture vocab search {concept.concept_id} --standard`."
                raise SutureError(Problem(f"concept {concept.concept_id} is not valid and standard", advice=advice))
            mappings.append(mapping_to(chosen, relationship))
        if must_be_standard and not all(mapping.concept_id for mapping in mappings):
            raise SutureError(Problem("concept 0 cannot be a target", advice="Ignore the code instead."))
        return mappings

    @property
    def headline(self) -> str:
        return self.coverage().headline

    def summary(self) -> Blocks:
        return self.coverage().summary()
