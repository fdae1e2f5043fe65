"""Pairs a run's new rows with the rows that earlier runs gave ids, from the closest likeness to the loosest."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from suture.backends.engine import Engine
from suture.core.sql import Dialect, case, union_all
from suture.pipeline.ids.identity import FEATURES, person_tag

_FEATURES = ", ".join(FEATURES)


class Likeness(NamedTuple):
    columns: tuple[str, ...]
    """What two rows must share."""
    condition: str = "TRUE"
    """The rows that may be paired in this way."""


class Matches(NamedTuple):
    """Queries of `n`, which is a new row's number, and the `id` that it gets."""

    unchanged: str
    changed: str | None
    unmatched: str
    """This has only `n`."""


def likenesses(*, has_keys: bool, by_concept: bool, by_person: bool) -> Iterator[Likeness]:
    """With `by_person`, a row's key counts only within one person, so an id never moves to another."""
    conditions = ["TRUE"]
    if has_keys:
        key, is_keyed = ("source_key", *[person_tag("occasion")] * by_person), "source_key IS NOT NULL"
        yield from (Likeness((*key, *more), is_keyed) for more in (("occasion", "code", "concept"), ("code",), ()))
        # Two rows with different keys are different rows, however alike. But a key may be newly declared, or removed.
        conditions = ["(n IS NOT NULL OR source_key IS NULL)", "(n IS NULL OR source_key IS NULL)"]
    for more in (("content", "concept"), ("content",), ("concept",), ()):
        yield from (Likeness(("occasion", "code", *more), f"{each} AND occasion IS NOT NULL") for each in conditions)
    if by_concept:
        yield from (Likeness(("occasion", "concept"), f"{each} AND concept <> 0") for each in conditions)
        yield from (Likeness(("occasion", "content"), each) for each in conditions)


def match(
    engine: Engine, stage: Callable[[str], str], new: str, earlier: str, ways: Iterator[Likeness], *, by_person: bool
) -> Matches:
    """Both relations have `id` and the features. A new row's `id` is its number.

    Where several rows are alike, they are paired in order.
    """
    exact, nothing = _exact_pairs(engine.dialect, stage, new, earlier), engine.dialect.null("integer")
    unchanged = f"SELECT n, id FROM ({exact}) e WHERE id IS NOT NULL AND NOT is_shared"
    unpaired = f"SELECT n FROM ({exact}) e WHERE id IS NULL OR is_shared"
    others = stage(f"SELECT id AS n, {nothing} AS id, {_FEATURES} FROM {new} a WHERE id IN ({unpaired})")
    # Most of the earlier rows that are left belong to other steps, or to persons whose new rows all have ids.
    tag = person_tag("occasion")
    may_match = f"{tag} IN (SELECT {tag} FROM {others})" if by_person else f"EXISTS (SELECT 1 FROM {others})"
    near = stage(f"SELECT {nothing} AS n, id, {_FEATURES} FROM {earlier} b WHERE {may_match}")
    is_free = f"NOT EXISTS (SELECT 1 FROM ({unchanged}) u WHERE u.id = b.id)"
    rest, pairs = stage(f"SELECT * FROM {others} UNION ALL SELECT * FROM {near} b WHERE {is_free}"), []
    for columns, condition in ways:
        counts = (f"count({case((each, name))})" for each in ("TRUE", condition) for name in ("n", "id"))
        left = engine.fetch(f"SELECT {', '.join(counts)} FROM {rest}")[0]
        if not all(left[:2]):
            break
        if not all(left):
            continue
        alike = ", ".join(f"{column} AS k{number}" for number, column in enumerate(columns))
        keys = ", ".join(f"k{number}" for number in range(len(columns)))
        turn = f"row_number() OVER (PARTITION BY {', '.join(columns)}, n IS NULL ORDER BY n, id)"
        turns = f"SELECT n, id, {alike}, {turn} AS turn FROM {rest} WHERE {condition}"
        found = stage(f"SELECT min(n) AS n, min(id) AS id FROM ({turns}) t GROUP BY {keys}, turn HAVING count(*) = 2")
        pairs.append(f"SELECT n, id FROM {found}")
        is_left = " AND ".join(
            f"NOT EXISTS (SELECT 1 FROM {found} f WHERE f.{name} = r.{name})" for name in ("n", "id")
        )
        rest = stage(f"SELECT * FROM {rest} r WHERE {is_left}")
    changed, unmatched = union_all(pairs) or None, f"SELECT n FROM {others} o"
    unmatched += f" WHERE NOT EXISTS (SELECT 1 FROM ({changed}) c WHERE c.n = o.n)" if changed else ""
    return Matches(unchanged, changed, unmatched)


def _exact_pairs(sql: Dialect, stage: Callable[[str], str], new: str, earlier: str) -> str:
    """Returns a query that pairs each new row's `n` with the `id` of each earlier row that is just like it.

    `id` is null for a row with no partner, and `is_shared` says that it has several. Nearly every row has one,
    and a join finds it in a third of the time that grouping would take.
    """
    new, earlier = (f"(SELECT id, {sql.hash(FEATURES)} AS likeness FROM {rows} r)" for rows in (new, earlier))
    # New rows that are alike get no partner here, since the join would pair each of them with each.
    alike = stage(sql.repeated(new, ["likeness"]))
    likeness = case(("r.likeness IS NULL", "a.likeness"))
    single = f"SELECT a.id AS n, {likeness} AS likeness FROM {new} a LEFT JOIN {alike} r ON r.likeness = a.likeness"
    pairs = stage(f"SELECT s.n, e.id FROM ({single}) s LEFT JOIN {earlier} e ON e.likeness = s.likeness")
    shared = stage(sql.repeated(pairs, ["n"]))
    return f"SELECT p.n, p.id, s.n IS NOT NULL AS is_shared FROM {pairs} p LEFT JOIN {shared} s ON s.n = p.n"
