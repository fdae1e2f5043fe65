"""Works out what a column's values are codes of, if anything, and where their labels are."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from suture.drafting import hints
from suture.drafting.choices import Choice, either, percent
from suture.drafting.code_shapes import SYSTEM, icd_edition, may_name, shape_of
from suture.drafting.columns import SourceColumn, SourceTable
from suture.drafting.dictionaries import Dictionary, find_dictionary, find_label
from suture.drafting.evidence import COMMON_VALUES, Evidence
from suture.drafting.links import Links
from suture.drafting.vocabularies import Codes, Match, Vocabularies


@dataclass(eq=False)
class Coding(Choice):
    column: SourceColumn
    label: SourceColumn | None = None
    dictionary: Dictionary | None = None
    standard: SourceColumn | None = None
    """A column that has the same code in a vocabulary, where there is one. It may be in the dictionary."""
    vocabularies: list[str] = field(default_factory=list)
    system: SourceColumn | None = None
    """The column that says which vocabulary a row's code is in. `systems` has the vocabulary for each of its values."""
    systems: dict[str, str | None] = field(default_factory=dict)
    tables: Counter[str] = field(default_factory=Counter)
    """The CDM tables that the codes' concepts or their shape point to, each with its rows in the sample."""
    has_local_codes: bool = True
    labels: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def is_recognised(self) -> bool:
        return bool(self.tables)

    @property
    def main_table(self) -> str:
        """Observation takes what fits nowhere else, so a list of problems may have more of those than conditions."""
        others = [
            table
            for table, rows in self.tables.most_common()
            if table != "observation" and rows >= 0.1 * self.tables.total()
        ]
        is_drug_allergy = others[:1] == ["drug_exposure"] and self.tables["observation"] > self.tables["drug_exposure"]
        return others[0] if others and not is_drug_allergy else "observation"

    def is_like(self, other: "Coding") -> bool:
        """Whether two columns have codes of one kind."""
        if self.dictionary and other.dictionary:
            return self.dictionary.table is other.dictionary.table
        return self.is_recognised and other.is_recognised and self.vocabularies[:1] == other.vocabularies[:1]


def hinted_table(*things: hints.Named) -> str | None:
    """Returns the CDM table that the first of these names to say anything points to, if it points to only one."""
    for thing in things:
        if len(tables := [table for table, hint in hints.TABLES.items() if hint.fits(thing)]) == 1:
            return tables[0]
    return None


class Codings:
    def __init__(self, evidence: Evidence, links: Links, dictionaries: Collection[SourceTable]) -> None:
        self._evidence, self._links, self._dictionaries = evidence, links, dictionaries
        self.vocabularies = Vocabularies(evidence)

    def of(self, columns: Collection[SourceColumn]) -> list[Coding]:
        """Returns a coding for each of a table's columns that has known codes, or codes with labels."""
        codes = [c for c in columns if c.may_identify and c.wordy < 0.5]
        self.vocabularies.look_up(value for column in codes for value in column.common)
        codings = [self._coding(column, columns) for column in codes]
        codings = [
            c for c in codings if c.is_recognised or (c.label and c.column.distinct > 1 and not _is_an_id(c.column))
        ]
        parts = [part for coding in codings if coding.is_recognised for part in (coding.label, coding.system)]
        return [coding for coding in codings if coding.column not in parts]

    def _coding(self, column: SourceColumn, others: Collection[SourceColumn]) -> Coding:
        coding = Coding(column, find_label(self._evidence, column, others))
        is_own_key = column.is_key and column.table.rows >= 20
        dictionary = None if is_own_key else find_dictionary(self._evidence, self._links, column, self._dictionaries)
        if dictionary and dictionary.label and not coding.label:
            coding.dictionary, coding.label = dictionary, dictionary.label
        systems = [c for c in others if c is not column and 0 < c.distinct <= 8 and c.share(SYSTEM.fullmatch) >= 0.9]
        system = next((c for c in systems if c.filled >= column.filled and (c.distinct > 1 or not c.whole)), None)
        if not (system and system.distinct > 1 and self._match_by_system(coding, system)):
            self._match(coding, system)
        if dictionary and not coding.vocabularies:
            self._match_in_dictionary(coding, dictionary)
        if coding.dictionary:
            link = coding.dictionary.links[0]
            coding.evidence.append(f"{link.key.table} is the dictionary of {column}: {link.in_words}.")
            if rivals := coding.dictionary.rivals:
                what = f"Is the dictionary of {column.full_name} in {either([link.key.table, *rivals])}?"
                coding.questions.append(f"{what} Their ids fit it alike. The step has {link.key.table}.")
            elif link.may_be_chance and not (link.is_named_alike or coding.dictionary.label):
                what = f"Is {link.key.table} the dictionary of {column.full_name}?"
                coding.questions.append(f"{what} It has no labels, and its numbers may fit by chance.")
        elif coding.label:
            coding.evidence.append(f"{coding.label} is the label: it goes with the code.")
        return coding

    def _codes(self, coding: Coding, code: str, name: str, system: str = "''") -> dict[str, Codes]:
        """Fetches the commonest codes of each system, with their labels. `code` and `system` are SQL."""
        table, dictionary, label = coding.column.table, coding.dictionary, coding.label
        rows = dictionary.joined_to(table.sample) if dictionary else f"{table.sample} e"
        text = f"min({'e' if label.table is table else 'd'}.{label.cell})" if label else "NULL"
        counts: dict[str, dict[str, int]] = defaultdict(dict)
        labels: dict[str, dict[str, str]] = defaultdict(dict)
        for group, value, cells, words in self._evidence.fetch(f"""
            SELECT {system}, {code}, count(*), {text} FROM {rows} WHERE {code} IS NOT NULL AND {system} IS NOT NULL
            GROUP BY 1, 2
            QUALIFY row_number() OVER (PARTITION BY {system} ORDER BY count(*) DESC, {code}) <= {COMMON_VALUES}
            ORDER BY 1, 3 DESC, 2"""):
            counts[group][value], labels[group][value] = cells, words or ""
        hinted = hinted_table(coding.column, table)
        return {group: Codes(counts[group], labels[group], f"{name} {group}", hinted) for group in counts}

    def _match(self, coding: Coding, system: SourceColumn | None) -> None:
        column = coding.column
        name = " ".join([column.name, *(system.common if system else ())])
        codes = Codes(column.common, {}, name, hinted_table(column, column.table))
        if coding.label:
            codes = self._codes(coding, f"e.{column.cell}", name)[""]
        coding.labels = codes.labels
        if (match := self.vocabularies.match(codes)).vocabularies:
            _adopt(coding, match, f"{column} is the code. Of its rows,")
            coding.has_local_codes = not match.is_complete or column.distinct > COMMON_VALUES
        elif (shape := shape_of(codes.rows)) and shape.table:
            coding.tables[codes.hinted_table or shape.table] = column.filled
            coding.evidence.append(
                f"{column} is the code: it is shaped like {shape.name}, though the vocabulary does not know it."
            )

    def _match_by_system(self, coding: Coding, system: SourceColumn) -> bool:
        column = coding.column
        groups = self._codes(coding, f"e.{column.cell}", column.name, f"e.{system.cell}")
        # A value of the column is written into the pipeline, so it must be the name of a system and nothing else.
        if not all(SYSTEM.fullmatch(group.lower()) for group in groups):
            return False
        matches = {group: self.vocabularies.match(codes) for group, codes in groups.items()}
        tables = sum((match.tables for match in matches.values()), Counter[str]())
        shapes = [shape for codes in groups.values() if (shape := shape_of(codes.rows))]
        if not (tables or shapes) or not all(
            may_name(group, *match.vocabularies[:1]) for group, match in matches.items()
        ):
            return False
        table = hinted_table(column, column.table) or (
            max(tables, key=tables.__getitem__) if tables else shapes[0].table
        )
        for group, match in matches.items():
            first = next(iter(match.vocabularies), None)
            coding.systems[group] = (first if first != "ICD10" else None) or icd_edition(group, table) or first
            coding.questions += [f"Some codes of {column.full_name} {question}" for question in match.questions]
        coding.system, coding.tables = system, tables or Counter({str(table): column.filled})
        coding.vocabularies = list(dict.fromkeys(filter(None, coding.systems.values())))
        coding.has_local_codes = None in coding.systems.values()
        share = percent(tables.total() / sum(sum(codes.rows.values()) for codes in groups.values()))
        coding.evidence.append(
            f"{column} is the code, and {system} names its system. The vocabulary knows {share} of the rows' codes."
        )
        return True

    def _match_in_dictionary(self, coding: Coding, dictionary: Dictionary) -> None:
        """Where events have the ids of a dictionary's entries, the standard codes may be in the dictionary."""
        through = Coding(coding.column, coding.label, dictionary)
        for column in dictionary.table.columns:
            if column.may_identify and column.wordy < 0.5 and column not in (link.key for link in dictionary.links):
                codes = self._codes(through, f"d.{column.cell}", column.name).get("")
                if codes and (match := self.vocabularies.match(codes)).vocabularies:
                    coding.dictionary, coding.standard, coding.tables = dictionary, column, Counter()
                    _adopt(coding, match, f"{column.full_name} has the standard codes. Of the rows that have one,")
                    coding.vocabularies = coding.vocabularies[:1]
                    return


def _adopt(coding: Coding, match: Match, opening: str) -> None:
    coding.vocabularies, coding.tables = match.vocabularies, match.tables
    coding.evidence = [f"{opening} {either(match.evidence, 'and')}."]
    coding.questions += [f"The codes of {coding.column.full_name} {question}" for question in match.questions]


def _is_an_id(column: SourceColumn) -> bool:
    """Codes are short enough for people to type, and repeat."""
    return column.length > 30 or (column.is_key and column.table.rows >= 20)
