"""Keeps the hidden columns of a followed table out of a SELECT's `*`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise

from suture.core.origins import HIDDEN, LINE
from suture.core.sql.outline import FromItem, Nodes, Select, levels_of, listed, name_length, position_of, word_at
from suture.pipeline.origins.text import CannotFollowError, StatementText

Hidden = Mapping[FromItem, Sequence[str]]
"""The hidden columns that each followed table has."""


def name_of(item: FromItem) -> Nodes:
    """Returns the name by which the SELECT refers to a table, which a subquery may lack."""
    return [item.alias] if item.alias else item.body[-1:] if item.name else []


def qualifier(text: StatementText, item: FromItem) -> str:
    name = name_of(item)
    return text.statement.text[name[0].start : name[0].end] if name else f"suture_table_{item.start}"


def items_without(text: StatementText, select: Select, hidden: Hidden, closed: Callable[[str], str]) -> str:
    """Returns the SELECT's list, changed so that it gives the columns that it would give without the hidden ones."""
    hidden = {item: names for item, names in hidden.items() if names}
    if hidden:
        sort_keys = _spell_out_sort_keys(text, select, hidden, closed)
        _refuse_other_uses(text, select, hidden, closed, sort_keys)
    if not select.items:
        return _star(text, select, [], hidden, closed)
    for item in filter(_star_length, select.items):
        text.replace(item, _star(text, select, item, hidden, closed))
    return text.of(select.list)


def _star_length(item: Nodes) -> int:
    length = name_length(item)
    return length if item[length - 1].word == "*" else 0


def _star(text: StatementText, select: Select, item: Nodes, hidden: Hidden, closed: Callable[[str], str]) -> str:
    length = _star_length(item) if item else 0
    star, modifiers = text.of(item[:length]) or "*", item[length:]
    covered = [table for table in hidden if length < 2 or [n.name for n in name_of(table)] == [item[length - 3].name]]
    if not covered:
        return text.of(item) or star
    if word := text.sql.star_exclusion:
        names = [f"{qualifier(text, table)}.{name}" for table in covered for name in hidden[table]]
        if word_at(modifiers, 0) in ("EXCLUDE", "EXCEPT"):
            end = 1 + name_length(modifiers[1:])
            names, modifiers = [*names, text.of(modifiers[1].inner or modifiers[1:end])], modifiers[end:]
        return f"{star} {word} ({', '.join(names)}) {text.of(modifiers)}"

    spelt_out = partial(_spelt_out, text, select, closed)
    columns = spelt_out(star)
    if len(set(columns)) < len(columns) and length < 2:
        # The caller checks the result's columns, so a column that USING would merge cannot go unnoticed.
        columns = [column for table in select.tables for column in spelt_out(f"{qualifier(text, table)}.*")]
    return ", ".join(columns)


def _spelt_out(text: StatementText, select: Select, closed: Callable[[str], str], star: str) -> list[str]:
    names = text.columns(closed(f"SELECT {star} {text.of(select.clauses['FROM'])}")) or ()
    return [star[:-1] + text.sql.quote(name) for name in names if name not in (*HIDDEN, LINE)]


def _spell_out_sort_keys(text: StatementText, select: Select, hidden: Hidden, closed: Callable[[str], str]) -> set[int]:
    """Lists a table's columns where a window or ORDER BY sorts by its whole row. Returns where their nodes start."""
    tables, starts = {node.name: table for table in hidden for node in name_of(table)}, set[int]()
    levels = (level for item in select.items for level in levels_of(item, subqueries=False))
    for window in (node.inner for level in levels for word, node in pairwise(level) if word.word == "OVER"):
        keys = listed(window[position_of(window, "ORDER BY") + 1 : position_of(window, "ROWS", "RANGE")])
        for key in keys:
            if star := _sorted_star(key):
                each = [text.of(star)] if star[1:] else [f"{qualifier(text, table)}.*" for table in select.tables]
                text.replace(key, ", ".join(name for one in each for name in _spelt_out(text, select, closed, one)))
                starts.update(node.start for level in levels_of(key, subqueries=False) for node in level)
        for key in (key for key in keys if len(key) == 1 and key[0].name in tables):
            # A column of the same name is what the key would mean.
            if text.sql.quote(key[0].name) not in map(str.lower, _spelt_out(text, select, closed, "*")):
                whole = f"{qualifier(text, tables[key[0].name])}.*"
                text.replace(key, ", ".join(_spelt_out(text, select, closed, whole)))
                starts.add(key[0].start)
    for key in listed(select.clauses.get("ORDER BY", [])[1:]):
        if _star_length(key) == 3 and key[0].name in tables:
            columns = _spelt_out(text, select, closed, f"{qualifier(text, tables[key[0].name])}.*")
            text.replace(key, ", ".join(f"{column} {text.of(key[3:])}" for column in columns))
            starts.add(key[0].start)
    return starts


def _sorted_star(key: Nodes) -> Nodes:
    """Returns the star of a sort key that is `t.*` or DuckDB's `row(*COLUMNS(t.*))`. Any other key gives nothing."""
    if len(key) == 2 and key[0].word == "ROW" and [node.word for node in key[1].inner] == ["*", "COLUMNS", "("]:
        key = key[1].inner[2].inner
    return key if key and _star_length(key) == len(key) else []


def _refuse_other_uses(
    text: StatementText, select: Select, hidden: Hidden, closed: Callable[[str], str], sort_keys: set[int]
) -> None:
    """Refuses a SELECT that takes all of a followed table's columns in any way but a star or one of `sort_keys`."""
    if len(hidden) > 1 and any(item.is_natural for item in select.tables):
        raise CannotFollowError("it has a NATURAL JOIN of two tables whose rows are followed")
    names = {node.name for item in hidden for node in name_of(item)}
    parts = [item[_star_length(item) :] for item in select.items]
    parts += [clause for word, clause in select.clauses.items() if word not in ("SELECT", "FROM")]
    parts += [item.body for item in select.tables if item.is_call]
    parts += [item.condition for item in select.tables]
    bare = set[str]()
    for level in (level for part in parts for level in levels_of(part, subqueries=True)):
        for n, node in enumerate(level):
            if node.start in sort_keys:
                continue
            before, after = word_at(level, n - 1), word_at(level, n + 1)
            is_star = node.name in names and after == "." and word_at(level, n + 2) == "*"
            is_call_on_all = node.word not in ("COUNT", "IN") and after == "(" and word_at(level[n + 1].inner, 0) == "*"
            if is_star or is_call_on_all or node.word == "#" or (node.word == "COLUMNS" and after == "("):
                raise CannotFollowError("it uses all of a table's columns at once, as COLUMNS(...) does")
            is_alias = before in (".", "AS", "FROM", "JOIN", "(") or word_at(level, n - 4) in ("FROM", "JOIN")
            if node.name in names and after not in (".", "(") and not is_alias:
                bare.add(node.name)
    all_columns = f"SELECT * {text.of(select.clauses['FROM'])}"
    if bare and bare.difference(map(str.lower, text.columns(closed(all_columns)) or ())):
        raise CannotFollowError("it uses a table's whole row as one value")
