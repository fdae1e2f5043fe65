"""Computes the same statistics for the source and the target, reading each through its schema mapping."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from suture.core.errors import InputError, PipelineError, Problem, did_you_mean
from suture.core.plan import Row, Stage
from suture.core.schema import Column, Role, Source, bare, fold
from suture.core.sql import case, dates, numbers
from suture.pipeline.schema_mapping import PRESETS, Patients, SchemaMapping, Stays
from suture.pipeline.session import Session
from suture.pipeline.viewing import ReadBindings
from suture.quality.reconcile.results import Figure, Statistics
from suture.readers.cells import Cells
from suture.readers.declared_types import header_of, is_padding
from suture.readers.formats import table_name
from suture.readers.row_filters import Ids, WithoutIds, WithSuccessors, distinct_cells
from suture.readers.staging import stage_sources
from suture.readers.table import linked_records_in

_FIGURES = {
    "patients": ("Patients", None),
    "female": ("Female", None),
    "male": ("Male", None),
    "other": ("Other or unknown gender", None),
    "deaths": ("Deaths", None),
    "visits": ("Visits and hospitalisations", None),
    "visit_patients": ("Patients with a visit", None),
    "visits_each": ("Visits for each of them, mean", "visit_patients"),
    "visit_days_mean": ("Length of stay, mean days", "visits"),
    "visit_days_median": ("Length of stay, median days", "visits"),
    "visit_days": ("Days of all visits", "visits"),
    "age_mean": ("Age at first visit, mean", "visit_patients"),
    "age_median": ("Age at first visit, median", "visit_patients"),
    "unit_stays": ("Unit stays", None),
    "unit_stay_days_mean": ("Length of unit stay, mean days", "unit_stays"),
    "unit_stay_days_median": ("Length of unit stay, median days", "unit_stays"),
    "unit_stay_days": ("Days of all unit stays", "unit_stays"),
}
_DAYS = {"Ends before it starts": 0, "Same day": 1, "1 day": 2, "2 to 3 days": 4, "4 to 7 days": 8, "8 to 30 days": 31}
_AGES = {"Under 18": 18, "18 to 34": 35, "35 to 49": 50, "50 to 64": 65, "65 to 79": 80}
_BANDS = {
    "visit_days": {**_DAYS, "Over 30 days": None},
    "unit_stay_days": {**_DAYS, "Over 30 days": None},
    "age": {**_AGES, "80 and over": None},
}
"""Each band's label and its exclusive upper limit."""
_OLDEST = 149
MEASURED = {"patients": "age at first visit", "visits": "days of stay", "unit_stays": "days of stay"}
"""What the column is called that shows the value behind a band, mean or median, for each kind of row."""


def compare(bound: ReadBindings, view: Session, source: SchemaMapping | None, target: SchemaMapping) -> Statistics:
    notes: list[str] = []
    has_source = "source" in bound.locations
    rows = _row_counts(bound, view, "source", notes) if has_source else {}
    if not has_source:
        notes.append("The source is not bound, so only the target is counted. Give --source.")
    elif source is None:
        notes.append(_why_only_rows(set(rows)))
    mappings: dict[Role, SchemaMapping] = {"source": (has_source and source) or SchemaMapping(), "target": target}
    left, right = sides = [_Side(view, role, mapping) for role, mapping in mappings.items()]
    for side in sides:
        side.measure()
        notes += side.notes
        notes += [f"The {side.role} has no table '{name}', which its schema mapping names." for name in side.absent]
    figures = [
        Figure(key, label, left.figures.get(key), right.figures.get(key), over, _fewest_patients(key, sides))
        for key, (label, over) in _FIGURES.items()
        if key in left.figures or right.figures.get(key)
    ]
    bands = {
        key: [Figure(key, label, left.band(key, n), right.band(key, n)) for n, label in enumerate(labels)]
        for key, labels in _BANDS.items()
        if key in left.bands | right.bands
    }
    tables = {key: (left.tables.get(key), right.tables.get(key)) for key in left.tables | right.tables}
    return Statistics(figures, bands, rows, _row_counts(bound, view, "target", notes), tables, notes)


class FigureRows(NamedTuple):
    query: str
    columns: Sequence[Column]
    """The table's columns. A source's come after the row's line, and all come after any value that was measured."""


class _Counted(NamedTuple):
    """Where a figure's rows are."""

    rows: str
    """The text after FROM, in which the table is called `t`."""
    value: str | None = None
    """SQL for what is measured in each row."""


def rows_of(figure: Figure, view: Session, role: Role, mapping: SchemaMapping) -> FigureRows:
    """Selects the rows that a figure counts, or that a mean, median or sum covers. A patient is given their first row.

    It measures the figure's tables again, so that the rows come from the same SQL as the count.
    """
    unneeded = {"deaths", "visits", "unit_stays"} - {"visits" if figure.key.startswith("age") else figure.part}
    side = _Side(view, role, mapping.model_copy(update=dict.fromkeys(unneeded)), shown=figure.part)
    side.measure()
    if not (counted := side.counted.get((figure.key, figure.label)) or side.counted.get(figure.key)):
        raise PipelineError(Problem(f"the {role} no longer has these rows", advice="Compare source and target again."))
    columns, cells = side.shown_columns, [f"s{n}" for n in range(len(side.shown_columns))]
    values, order = list(cells), ", ".join(cells[:1] if role == "source" else cells)
    if counted.value:
        measured = Column(MEASURED[figure.part], "integer")
        columns, cells, values = [measured, *columns], ["v", *cells], [f"{counted.value} AS v", *values]
    nth = f"row_number() OVER (PARTITION BY t.patient ORDER BY {order})" if figure.is_of_patients else "1"
    rows = f"SELECT {', '.join(values)}, {nth} AS nth FROM {counted.rows}"
    return FigureRows(f"SELECT {', '.join(cells)} FROM ({rows}) r WHERE nth = 1", columns)


def _why_only_rows(tables: set[str]) -> str:
    fitting = [name for name, parts in PRESETS.items() if SchemaMapping.model_validate(parts).tables <= tables]
    how = f"It looks like the preset {' or '.join(fitting)}: give" if fitting else "Give"
    return (
        "Nothing says what a patient and a visit are in the source, so only its rows are counted. "
        f"{how} --source-schema, or write `reconcile: {{source: ...}}` in pipeline.yaml."
    )


def _row_counts(bound: ReadBindings, view: Session, role: Role, notes: list[str]) -> dict[str, int]:
    counts, engine, store = {}, view.engine, bound.store(role)
    for name in store.tables():
        try:
            if role == "target" and engine.columns(role, name):
                counts[name] = engine.count(name)
            elif table := view.roles.open_stored(role, name):
                counts[name] = engine.count_rows(table)
        except InputError as error:
            notes.append(f"{role}.{name} is not counted: {error.problems[0].what}.")
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def _fewest_patients(key: str, sides: "Sequence[_Side]") -> int | None:
    return min(filter(None, (side.patients_behind.get(key) for side in sides)), default=None)


class _Side:
    def __init__(self, view: Session, role: Role, mapping: SchemaMapping, shown: str | None = None) -> None:
        """For the part of the mapping that is `shown`, it reads all the table's columns too, as s0, s1 and so on."""
        self._shown, self.shown_columns = shown, list[Column]()
        self.counted: dict[str | tuple[str, str], _Counted] = {}
        """The rows of each figure by its key, and of each band by its key and label."""
        self._view, self.role, self._mapping, self._sql = view, role, mapping, view.engine.dialect
        self._fetch = view.engine.fetch
        self.figures: dict[str, float] = {}
        self.patients_behind: dict[str, int] = {}
        """For each mean and median, the number of patients that it covers."""
        self.bands: dict[str, list[int]] = {}
        self.tables: dict[str, str] = {}
        self.absent: list[str] = []
        self.notes: list[str] = []
        self._successors: Mapping[str, str] = {}

    def band(self, key: str, position: int) -> int | None:
        return self.bands[key][position] if key in self.bands else None

    def measure(self) -> None:
        mapping = self._mapping
        patients = mapping.patients and self._patients(mapping.patients)
        columns = mapping.deaths
        if deaths := columns and self._read("deaths", columns.table, {"patient": columns.patient}, died=columns.date):
            ((dead,),) = self._fetch(f"SELECT count(DISTINCT patient) FROM {deaths} WHERE died IS NOT NULL")
            self.figures["deaths"] = dead
            self.counted["deaths"] = _Counted(f"{deaths} WHERE died IS NOT NULL AND patient IS NOT NULL")
        if mapping.visits and (visits := self._stays("visit", mapping.visits)) and patients:
            self._ages(patients, visits)
        if mapping.unit_stays:
            self._stays("unit_stay", mapping.unit_stays)

    def _patients(self, columns: Patients) -> str | None:
        sql, texts = self._sql, {"patient": columns.id, "gender": columns.gender, "birth_year": columns.birth_year}
        if not (rows := self._read("patients", columns.table, texts, born=columns.birth_date)):
            return None
        female, male = (
            case((f"lower(gender) IN ({', '.join(sql.literal(word.lower()) for word in words) or 'NULL'})", 1))
            for words in (columns.female, columns.male)
        )
        # A patient may have several rows. One whose rows disagree has an unknown gender.
        marks = f"""
            SELECT patient, max({female}) AS f, max({male}) AS m
            FROM {rows} WHERE patient IS NOT NULL GROUP BY patient"""
        gender = case(("f = 1 AND m IS NULL", "'female'"), ("m = 1 AND f IS NULL", "'male'"), otherwise="'other'")
        counts = {row[0]: row[1] for row in self._fetch(f"SELECT {gender}, count(*) FROM ({marks}) p GROUP BY 1")}
        self.figures["patients"] = sum(counts.values())
        self.counted["patients"] = _Counted(f"{rows} WHERE patient IS NOT NULL")
        for key in ("female", "male", "other") if columns.gender else ():
            self.figures[key] = counts.get(key, 0)
            chosen = f"SELECT patient FROM ({marks}) p WHERE {gender} = '{key}'"
            self.counted[key] = _Counted(f"{rows} WHERE patient IN ({chosen})")
        return rows

    def _stays(self, key: str, columns: Stays) -> str | None:
        texts = {"patient": columns.patient}
        if not (rows := self._read(f"{key}s", columns.table, texts, began=columns.start, ended=columns.end)):
            return None
        ((stays, patients),) = self._fetch(f"SELECT count(*), count(DISTINCT patient) FROM {rows}")
        self.figures |= {f"{key}s": stays, f"{key}_patients": patients}
        self.figures |= {f"{key}s_each": round(stays / patients, 1)} if patients else {}
        self.counted[f"{key}s"] = self.counted[f"{key}s_each"] = _Counted(rows)
        self.counted[f"{key}_patients"] = _Counted(f"{rows} WHERE patient IS NOT NULL")
        days = self._sql.days_between("began", "ended")
        stayed = _Counted(f"{rows} WHERE {days} IS NOT NULL", value=days)
        if lengths := self._distribution(f"{key}_days", stayed, stayed):
            self.figures[f"{key}_days"] = sum(days * count for days, count in lengths)
            self.counted[f"{key}_days"] = stayed
        return rows

    def _ages(self, patients: str, visits: str) -> None:
        """Measures the age at first visit in calendar years, since the CDM may have only the year of birth."""
        year = f"coalesce({self._year('born')}, {numbers.integer(self._sql, 'birth_year')})"
        born = f"(SELECT patient, min({year}) AS birth_year FROM {patients} GROUP BY patient)"
        first = f"(SELECT patient, min(began) AS began FROM {visits} GROUP BY patient)"
        age = f"{self._year('began')} - birth_year"
        ages = f"(SELECT p.patient, {age} AS age FROM {born} p JOIN {first} v ON v.patient = p.patient)"
        is_possible = f"age BETWEEN 0 AND {_OLDEST}"
        with_rows = f"{patients} JOIN {ages} a ON a.patient = t.patient WHERE {is_possible}"
        self._distribution("age", _Counted(f"{ages} t WHERE {is_possible}", value="age"), _Counted(with_rows, "age"))

    def _year(self, day: str) -> str:
        return self._sql.cast(f"extract(YEAR FROM {day})", "integer")

    def _distribution(self, key: str, measured: _Counted, shown: _Counted) -> Sequence[Row]:
        """Records the mean, median and bands of an integer, and returns each of its values with its count.

        `measured` has each value once, and `shown` has them beside the rows of their table. Both end in a condition.
        """
        counts = self._fetch(f"SELECT {measured.value}, count(*) FROM {measured.rows} GROUP BY 1 ORDER BY 1")
        if counts:
            reached = list(accumulate(count for _, count in counts))
            middle = [counts[bisect_right(reached, n)][0] for n in ((reached[-1] - 1) // 2, reached[-1] // 2)]
            self.figures[f"{key}_mean"] = round(sum(v * count for v, count in counts) / reached[-1], 1)
            self.figures[f"{key}_median"] = sum(middle) / 2
            ((patients,),) = self._fetch(f"SELECT count(DISTINCT patient) FROM {measured.rows}")
            for name in (f"{key}_mean", f"{key}_median"):
                self.patients_behind[name], self.counted[name] = int(patients), shown
            limits = [limit for limit in _BANDS[key].values() if limit is not None]
            self.bands[key] = [0] * len(_BANDS[key])
            for v, count in counts:
                self.bands[key][bisect_right(limits, v)] += count
            band = case(*((f"{shown.value} < {limit}", n) for n, limit in enumerate(limits)), otherwise=len(limits))
            for n, label in enumerate(_BANDS[key]):
                self.counted[key, label] = shown._replace(rows=f"{shown.rows} AND {band} = {n}")
        return counts

    def _read(self, key: str, table: str, texts: Mapping[str, str | None], **days: str | None) -> str | None:
        """A relation of these columns, `texts` as text and `days` as dates. A column that is not mapped is null."""
        name, wanted = table_name(table), {alias: column for alias, column in {**texts, **days}.items() if column}
        unmapped = (alias for alias in (*texts, *days) if alias not in wanted)
        blanks = [f"{self._sql.null('date' if alias in days else 'text')} AS {alias}" for alias in unmapped]
        if self.role == "source":
            source = self._view.roles.source("source", name, wanted.values())
            rows = source and self._from_source(key, name, self._merged(key, name, source, wanted), wanted, set(days))
        else:
            rows = self._from_target(key, name, wanted, set(days))
        if not rows:
            # A CDM may leave out the tables that it has no rows for.
            is_optional = self._mapping.preset == "omop" and key != "patients"
            self.absent += [name] * (name not in self.absent and not is_optional)
            self.figures |= {key: 0} if is_optional and "patients" in self.figures else {}
            return None
        self.tables[key] = name
        return f"(SELECT {', '.join(['q.*', *blanks])} FROM ({rows}) q) t"

    def _merged(self, key: str, name: str, source: Source, wanted: Mapping[str, str]) -> Source:
        """Makes one patient of the records that the source has merged. The table of patients must be read first."""
        position = self._position(name, source.columns, wanted["patient"])
        if key == "patients":
            self._successors = linked_records_in(source).successors
        if not self._successors:
            return source
        if key != "patients":
            return WithSuccessors(source, position, self._successors)
        self.notes.append(f"A record of source.{name} that was merged into another does not count as a patient.")
        current = distinct_cells(source, position) - self._successors.keys()
        return WithoutIds(source, {position: Ids(self._successors, current)})

    def _from_source(self, key: str, name: str, source: Source, wanted: Mapping[str, str], days: set[str]) -> str:
        """Reads every row of a source table, including those that a run rejects. Dates are parsed as in a run."""
        sql, staged = self._sql, self._view.names("side")
        cells = Cells(sql, 0, name, source)
        places = {alias: self._position(name, source.columns, column) for alias, column in wanted.items()}
        for alias, place in places.items():
            cells.use(place, "date" if alias in days else "text")
        queries, shown = [], list[str]()
        if key == self._shown:
            cells.use_all_as_text()
            named = {n: Column(label) for n, label in enumerate(header_of(source)) if not is_padding(source, n)}
            shown = ["line", *(f"c{n}" for n in named)]
            self.shown_columns = [Column("line", "integer"), *named.values()]

        def then() -> list[Stage]:
            values = [
                f"{sql.cast(cells.moment(n).value, 'date') if alias in days else cells.text(n).value} AS {alias}"
                for alias, n in places.items()
            ]
            values += (f"{cell} AS s{n}" for n, cell in enumerate(shown))
            queries.append(f"SELECT {', '.join(values)} FROM {cells.relation} r")
            return []

        with self._view.prepared(stage_sources([cells], self._view.names, then)):
            self._view.engine.stage(staged, queries[0])
            for n in sorted({places[alias] for alias in days & places.keys()}):
                if problem := cells.moment(n).problem:
                    ((unread,),) = self._fetch(f"SELECT count({problem}) FROM {cells.relation} r")
                    column = f"source.{cells.name}.{cells.labels[n]}"
                    note = f"Cells of {column} that are not dates, and count as blank: {unread:,}."
                    self.notes += [note] * bool(unread)
        return f"SELECT * FROM {staged}"

    def _from_target(self, key: str, name: str, wanted: Mapping[str, str], days: set[str]) -> str | None:
        sql, engine, values = self._sql, self._view.engine, []
        if not (stored := engine.columns("target", name)):
            return None
        for alias, written in wanted.items():
            column = stored[self._position(name, [column.name for column in stored], written)]
            cell = sql.quote(column.name)
            text = f"nullif(trim({sql.cast(cell, 'text')}), '')"
            moment = cell if column.type in ("date", "datetime") else dates.iso(sql, text)
            values.append(f"{sql.cast(moment, 'date') if alias in days else text} AS {alias}")
        if key == self._shown:
            self.shown_columns = list(stored)
            values += (f"{sql.quote(column.name)} AS s{n}" for n, column in enumerate(stored))
        return f"SELECT {', '.join(values)} FROM {engine.table('target', name)}"

    def _position(self, table: str, columns: Sequence[str], name: str) -> int:
        for plain in (fold, bare):
            if plain(name) in (known := [plain(column) for column in columns]):
                return known.index(plain(name))
        advice = did_you_mean(name, columns) or "Fix the schema mapping."
        raise PipelineError(Problem(f"{self.role}.{table} has no column '{name}'", advice=advice))
