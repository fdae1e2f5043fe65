"""What test cases need to know about rules: which cells to fill in, and where the source's ids go."""

from collections.abc import Iterator

from suture.core.cdm import PERSON_IDS, Cdm
from suture.core.schema import TableName
from suture.core.separation.tables import NULL, MixesCasesError, Rows, Separation, Value, numbered
from suture.readers.formats import table_name
from suture.steps.base import CellKind
from suture.steps.cdm_tables import find_person
from suture.steps.rules.model import FROM_AGE, Field, RuleSet


def cells_needed(rules: RuleSet, cdm: Cdm) -> Iterator[tuple[str, str, CellKind]]:
    for rule in rules.rules:
        is_person, model = rule.table == "person", cdm.tables.get(rule.table)
        start = (
            ("birth_datetime", "year_of_birth")
            if is_person
            else model and (model.start_date, f"{model.start_date}time")
        )
        for name, field in rule.fields.items():
            if name in (start or ()) and FROM_AGE not in field.cell.operations:
                yield table_name(rule.source), field.cell.column, "birth date" if is_person else "date"


def follow_rules(rules: RuleSet, separation: Separation, *, keep_person_ids: bool) -> None:
    for rule in sorted(rules.rules, key=lambda rule: rule.table != "person"):
        rows = separation.read(TableName("source", table_name(rule.source)))
        values = {name: _value(field, rows, separation) for name, field in rule.fields.items()}
        if rule.trigger:
            separation.inspect(rows.first_of([rule.trigger.cell.column]))
        # Rules reject a row whose person is blank, so blanks are never merged.
        if not separation.choose_id([written := values.get("person_id", NULL)]):
            raise MixesCasesError("a rule's person id is not a plain column")
        if rule.table == "person":
            values["person_id"] = written if keep_person_ids else numbered("person")
            values.setdefault("person_source_value", written)
            pairs = {"source_subject": written, "target_subject": values["person_id"]}
            separation.insert(PERSON_IDS, Rows(pairs, is_per_case=True))
        else:
            values["person_id"] = find_person(separation, written, "person_id" if keep_person_ids else None)
        separation.insert(rule.table, Rows(values, is_per_case=True, has_other_columns=True))


def _value(field: Field, rows: Rows, separation: Separation) -> Value:
    cell = rows.first_of([field.cell.column])
    return separation.inspect(cell) if field.mapping is not None or field.cell.operations else cell
