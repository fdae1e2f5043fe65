"""A table's profile: a row for each column, which opens onto its chart and its commonest and rarest values."""

from collections.abc import Sequence

from suture.core.display import counted
from suture.quality.full_profiles import BINS, MOST_VALUES, FullProfile
from suture.quality.profiling import ColumnProfile, Frequency
from suture.web.grid import Cells, Grid
from suture.web.parts import box, dialog, message, sentence, text
from suture.web.rows.memory import MemoryRows

_HEADER = ("column", "chart", "minimum", "maximum", "distinct", "empty", "type", "commonest", "rarest", "position")
_BARS, _IN_A_CELL = " ▁▂▃▄▅▆▇█", 3


def draw_profile(profile: FullProfile, name: str) -> None:
    def row(position: int, column: ColumnProfile) -> tuple[object, ...]:
        sizes = profile.histograms[position] or [rows for _, rows in column.values[:BINS]]
        figures = column.minimum, column.maximum, column.distinct, column.empty, column.type
        values = _listed(column.values), _listed(profile.rarest[position])
        return column.name, _small_chart(sizes), *figures, *values, position

    def classes(row: Cells) -> dict[str, str]:
        return {"chart": "spark", "column": "" if row["distinct"] else "quiet"}

    table = profile.table
    unreadable = f", and {table.unreadable:,} that do not fit the header" * bool(table.unreadable)
    text(f"The table has {counted(table.rows, 'row')}{unreadable}. Click a column for its values.", "quiet small")
    Grid(
        MemoryRows.of(_HEADER, (row(*each) for each in enumerate(table.columns))),
        name=name,
        title=f"{table.name}_profile",
        noun="column",
        height=None,
        hidden=["position"],
        counts=["distinct", "empty"],
        cell_classes=classes,
        on_open=lambda row: _open_column(profile, row["position"]),
    )


def _listed(values: Sequence[Frequency]) -> str:
    return ", ".join(f"{value} ({rows:,})" for value, rows in values[:_IN_A_CELL])


def _small_chart(sizes: Sequence[int]) -> str:
    """Draws bars as characters. Any size above zero gets a bar, so that an outlier can be seen."""
    return "".join(_BARS[-(-size * (len(_BARS) - 1) // max(sizes))] for size in sizes)


def _open_column(profile: FullProfile, position: int) -> None:
    column, histogram = profile.table.columns[position], profile.histograms[position]
    with dialog(f"{profile.table.name}.{column.name}", "wide")[1]:
        facts = f"{column.type} · {column.distinct:,} distinct · {column.empty:,} empty of {profile.table.rows:,}"
        text(facts, "quiet")
        if column.note:
            message(f"{sentence(column.note)}.", "quiet small")
        if histogram:
            _histogram(column, histogram)
        both = {"Commonest values": column.values, "Rarest values": profile.rarest[position]}
        with box("split" if column.distinct > MOST_VALUES else "stack"):
            for title, values in both.items() if column.distinct > MOST_VALUES else [("Values", column.values)]:
                with box():
                    text(title, tag="h4")
                    rows = MemoryRows.of(["value", "rows"], values)
                    Grid(rows, title=column.name, noun="value", height=7, counts=["rows"])


def _histogram(column: ColumnProfile, sizes: Sequence[int]) -> None:
    with box():
        with box("histogram").props("role=img aria-label=Histogram"):
            for size in sizes:
                with box():
                    text(f"{size:,}", "quiet small")
                    box("bar").style(f"height: {max(64 * size / max(sizes), 2 * bool(size)):.0f}px")
        with box("line small"):
            text(column.minimum or "", "grow")
            text(column.maximum or "")
