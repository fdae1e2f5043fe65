"""What every format needs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from suture.concepts.model import Code, Comment, ConceptMapping, Key, Rule, Status
from suture.vocabulary.rows import Row

Cells = dict[str, str]
NO_MAPPING = ConceptMapping(0, "unchecked")


def settled(mapping: ConceptMapping, rule: Rule) -> Status:
    """No format knows disputes: one that the rule does not settle is flagged."""
    standing = mapping.standing
    return "approved" if mapping.is_approved(rule) else "flagged" if standing == "disputed" else standing


def thread(mappings: Iterable[ConceptMapping], comments: Iterable[Comment] = ()) -> str:
    """All that was said, as one cell."""
    texts = [comment.text for comment in comments]
    for mapping in mappings:
        texts += [*(comment.text for comment in mapping.comments), *(review.comment for review in mapping.reviews)]
    return "; ".join(dict.fromkeys(filter(None, texts)))


def own_cells(imported: Mapping[str, str], form: str) -> Cells:
    return {name.removeprefix(f"{form}."): cell for name, cell in imported.items() if name.startswith(f"{form}.")}


def keeping(mapping: ConceptMapping, form: str, read: Cells, written: Cells) -> ConceptMapping:
    """Remembers the cells that would otherwise be written differently than they were read."""
    return replace(mapping, imported={f"{form}.{n}": cell for n, cell in read.items() if cell != written.get(n, "")})


def gather(codes: dict[Key, Code], code: Code, row: Row, column: str) -> None:
    """Adds a row's mapping to its code. A row that is there twice counts once."""
    first = codes.setdefault(code.key, code)
    held = {mapping.target: mapping for mapping in first.mappings}
    for mapping in code.mappings:
        if held.setdefault(mapping.target, mapping).status != mapping.status:
            what = "an earlier row gives this code and target another status"
            raise row.refusal(column, what, "Keep one of the two rows.")
    comments = tuple(dict.fromkeys((*first.comments, *code.comments)))
    codes[code.key] = first._replace(mappings=tuple(held.values()), comments=comments)
