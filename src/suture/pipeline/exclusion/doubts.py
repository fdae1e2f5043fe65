"""Finds the rows of a target of which nobody can tell whether they are an excluded person's.

A row may lead to the list only through another table: by its visit, by its `person_id`, or by an id that the table of
persons translates. Once that other table has lost the row that it points at, the way to the list is gone.
"""

from collections.abc import Callable, Mapping
from functools import cached_property

from suture.core.display import counted
from suture.core.errors import PipelineError
from suture.pipeline.exclusion.persons import ExcludedPersons, LinkedIds
from suture.pipeline.exclusion.target import Link, Relation, TargetRows


class Doubts:
    def __init__(
        self,
        persons: ExcludedPersons,
        rows: TargetRows,
        staged: Mapping[str, Relation],
        earlier_persons: Callable[[], set[str]],
    ) -> None:
        """`earlier_persons` gives each `person_id` whose id in the source the table of ids remembers."""
        self._persons, self._rows, self._staged, self._earlier_persons = persons, rows, staged, earlier_persons

    @cached_property
    def _known_persons(self) -> set[str]:
        """Each `person_id` that can be compared with the list."""
        ids = self._persons.ids
        if isinstance(ids, LinkedIds):
            return self._rows.person_ids(self._staged, self._persons.known(ids))
        return self._rows.all_person_ids(self._staged) | self._earlier_persons()

    def _loose_values(self, relation: Relation, link: Link) -> set[str]:
        """Returns the values of a column that lead to nobody."""
        if link.ids is None:
            return self._rows.values(relation, link.column) - self._known_persons
        if isinstance(link.ids, LinkedIds):
            return self._rows.values(relation, link.column, but=self._persons.known(link.ids))
        return set()

    def about(self, table: str, relation: Relation, *, has_earlier_rows: bool = True) -> PipelineError | None:
        """Returns the refusal for a table that has such rows. One column that settles every row is enough."""
        persons, found = self._persons, []
        for link in self._rows.links(table, relation.columns):
            if has_earlier_rows:
                loose = self._loose_values(relation, link)
            else:
                # This run made these rows from source rows that were checked, but for those that could not be.
                strays = persons.strays if link.ids is persons.ids else set()
                loose = strays and strays & self._loose_values(relation, link)
            if not loose:
                return None
            found.append((link, len(loose)))
        return self._refusal(table, *found[0]) if found else None

    def _refusal(self, table: str, link: Link, count: int) -> PipelineError:
        persons, ids = self._persons, link.ids or self._persons.ids
        through = f"source.{ids.through[0][0]}" if isinstance(ids, LinkedIds) else "target.person"
        what = (
            f"target.{table} may have rows of excluded persons: its column {link.column.name} has "
            f"{counted(count, 'id')} that {through} does not have, so nothing says whether they are on the list"
        )
        if isinstance(ids, LinkedIds) and ids is persons.ids:
            way = "List the persons by the id that the steps use, and give that as the `column`. "
            way += f"Or put those who have left back in {through}"
        elif isinstance(ids, LinkedIds):
            way = f"Give target.{table} a column of persons' ids. Or put the rows that have gone back in {through}"
        else:
            way = f"If the column has other ids, name the right one as `person_columns: {{target.{table}: COLUMN}}`"
        return persons.refusal(what, f"{way}. Or delete those rows of target.{table}.")
