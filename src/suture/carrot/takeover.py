"""Finds out what an output already has, and converts one that Carrot wrote, so that `suture etl` can add to it."""

import csv
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from suture.backends.engine import Workers
from suture.backends.registry import workers_in
from suture.carrot.folder import (
    BATCHES,
    ID_MAP,
    LEDGER_FILE,
    LISTS,
    OWNER,
    OutputFolder,
    checked_database,
    earlier_ledger,
)
from suture.carrot.options import MapOptions, cdm_of
from suture.core import limits
from suture.core.cdm import Cdm, Table
from suture.core.errors import OutputError, Problem
from suture.core.schema import ReadOptions, Source, fold
from suture.pipeline.state import TargetState
from suture.readers.inputs import open_table
from suture.steps.rules.model import PERSON_IDS


class EarlierOutput(NamedTuple):
    batches: Any
    """The record of loaded batches, as the last run stored it."""
    person_ids: Callable[[Workers], Source | None] | None
    """Opens the map of person ids, if there is one."""
    notes: list[str]


def earlier_output(output: Path, options: MapOptions) -> EarlierOutput:
    """Reads which batches and person ids an output already has.

    Except in a dry run, it first finishes any publishing that was cut short, and takes over Carrot's files.
    """
    notes = []
    if output.is_dir() and not options.dry_run:
        target = OutputFolder(output, replace(options, append=False, batches=None))
        with target.lock():
            notes = take_over(target, cdm_of(options), options)
    if options.database:
        store = checked_database(options, ())
        published = store.published()
        batches = TargetState.read(published.state, OWNER).memory.get(BATCHES)
        opener = partial(store.open_for, table=ID_MAP, options=ReadOptions())
        return EarlierOutput(batches, opener if ID_MAP in published.names else None, notes)
    ledger = earlier_ledger(output / LEDGER_FILE)
    file = next((output / name for name in ledger.get("files", ()) if name.startswith("person_ids.")), None)
    reading = ReadOptions(delimiter=ledger.get("output", {}).get("separator"))
    person_ids = file and open_table(file, reading, [c.name for c in PERSON_IDS])
    return EarlierOutput(ledger.get(BATCHES), (lambda _: person_ids) if person_ids else None, notes)


def forget_earlier_lists(output: Path) -> None:
    for run in (output / "earlier").glob("*Z"):
        for name in LISTS:
            (run / name).unlink(missing_ok=True)
        if not any(run.iterdir()):
            run.rmdir()


_CDM_SIGNS, _TRANSFORM_SIGN = (".meta.json", "summary.tsv"), "summary_mapstream.tsv"
# carrot-cdm splits a table as TABLE.RULE.ADDRESS.TIME.tsv.
_WHOLE_OR_PART = re.compile(r"\w+(?:(?:\..+)?\.(?:0x[0-9a-f]+|[0-9a-f]{6,})\..+)?\.[ct]sv")
_RENAMED = {("procedure_occurrence", "qualifier_source_value"): "modifier_source_value"}


def take_over(output: OutputFolder, cdm: Cdm, options: MapOptions) -> list[str]:
    """Rewrites Carrot's files as one change, and keeps a copy of each original. Returns notes on what was done."""
    folder, new, parts = output.path.absolute(), output.new.absolute(), defaultdict[str, list[Path]](list)
    for path in sorted(folder.glob("*.[ct]sv")):
        if (name := path.name.partition(".")[0]) == ID_MAP or name in cdm.tables:
            parts[name].append(path)
    signs = [name for name in (*_CDM_SIGNS, _TRANSFORM_SIGN) if (folder / name).is_file()]
    if earlier_ledger(folder / LEDGER_FILE) or not parts or not (signs or ID_MAP in parts):
        return []
    if options.output_format != "tsv" or options.database:
        what = "it has Carrot's text files, to which only text output can be added"
        raise OutputError(Problem(what, str(folder), advice="Choose another folder, or text output."))
    originals = [path for paths in parts.values() for path in paths]
    for path in (path for path in originals if not _WHOLE_OR_PART.fullmatch(path.name)):
        raise OutputError(Problem("it is named after a table, but not as Carrot would", str(path), advice="Move it."))
    kept = next(path for n in count(1) if not (path := folder / "replaced" / f"carrot-{n}").exists())
    names = [*(path.name for path in originals), *signs]

    def rewrite() -> tuple[dict[str, int], list[str]]:
        rewriting = _Rewriting(new, options, is_unquoted=signs == [_TRANSFORM_SIGN])
        targets = {name: rewriting.table(cdm.tables[name], paths) for name, paths in parts.items() if name != ID_MAP}
        rewriting.person_ids(parts.get(ID_MAP, ()), folder, signs)
        kept.mkdir(parents=True, exist_ok=True)
        for name in names:
            shutil.copy2(folder / name, kept / name)
        return targets, rewriting.notes

    with workers_in(output.scratch, options.spark) as workers:
        targets, notes = workers.call(rewrite)
    output.adopt(names)
    output.replace_result({"targets": targets})
    return [f"Took over Carrot's {sum(targets.values()):,} rows. Its own files are kept in {kept}.", *notes]


class _Rewriting:
    """Rewrites Carrot's files with every cell unchanged. It avoids Suture's reader, which would clean the cells."""

    def __init__(self, into: Path, options: MapOptions, *, is_unquoted: bool) -> None:
        self._into, self._options, self._is_unquoted = into, options, is_unquoted
        self._persons: set[str] = set()
        self.notes: list[str] = []

    def _rows(self, path: Path) -> Iterator[dict[str, str]]:
        separator = "\t" if path.suffix == ".tsv" else self._options.separator.replace("\t", ",")
        csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, delimiter=separator, quotechar=None if self._is_unquoted else '"', strict=True)
            try:
                header = [fold(name) for name in next(reader, ())]
                yield from (dict(zip(header, row, strict=True)) for row in reader if row)
            except (ValueError, csv.Error):
                what = "this row does not fit the header, or is not UTF-8"
                raise OutputError(Problem(what, str(path), reader.line_num, advice="Fix it.")) from None

    def _write(self, name: str, header: Sequence[str], rows: Iterator[Sequence[str]]) -> int:
        separator, written = self._options.separator, 0
        needs_quotes = re.compile(f'["\r\n{separator}]').search
        path = self._into / f"{name}.{'tsv' if separator == chr(9) else 'csv'}"
        with path.open("w", encoding="utf-8", newline="") as file:
            file.write(separator.join(header) + "\n")
            for row in rows:
                cells = ('"' + cell.replace('"', '""') + '"' if needs_quotes(cell) else cell for cell in row)
                file.write(separator.join(cells) + "\n")
                written += 1
        return written

    def table(self, table: Table, paths: Sequence[Path]) -> int:
        keys = self._persons if table.name == "person" else set[str]()

        def rows() -> Iterator[Sequence[str]]:
            for path in paths:
                for row in self._rows(path):
                    cells = self._in_columns(table, row, path)
                    keys.add(cells.get(table.key or "person_id", ""))
                    yield [cells.get(name, "") for name in table.columns]

        written = self._write(table.name, list(table.columns), rows())
        if table.key and written > len(keys):
            repeated = written - len(keys)
            self.notes.append(f"Carrot repeated {repeated:,} ids in {table.name}. They are left as they are.")
        return written

    def _in_columns(self, table: Table, row: Mapping[str, str], path: Path) -> dict[str, str]:
        cells = {}
        for written, cell in row.items():
            name = written if written in table.columns else _RENAMED.get((table.name, written), written)
            if name in table.columns:
                cells[name] = cell.removesuffix(".000000") if table.columns[name].type == "datetime" else cell
            elif cell:
                what = f"its column {written} has values, and the CDM's {table.name} has no such column"
                raise OutputError(Problem(what, str(path), advice="Give the `cdm` and `csv_separator` that made it."))
        return cells

    def person_ids(self, paths: Sequence[Path], folder: Path, signs: Sequence[str]) -> None:
        header = [column.name for column in PERSON_IDS]
        pairs = [pair for path in paths for pair in self._pairs(path, signs)]
        if not paths and self._options.keep_person_ids:
            pairs = [(person, person) for person in sorted(self._persons)]
        elif not paths:
            advice = "Restore it, or say `no_mask_person_id: true` if Carrot kept the source's ids."
            raise OutputError(Problem("it has Carrot's tables but no person_ids file", str(folder), advice=advice))
        unique = dict.fromkeys(pairs)
        if any(len({pair[n] for pair in unique}) < len(unique) for n in (0, 1)):
            what = "in its person_ids, a source id has two person ids, or a person id has two source ids"
            raise OutputError(Problem(what, str(folder), advice="Convert the batches again, into a new folder."))
        self._write(ID_MAP, header, iter(unique))

    def _pairs(self, path: Path, signs: Sequence[str]) -> list[tuple[str, ...]]:
        """Gives (source id, person id) pairs. The person table or the tool's other files show if they are swapped."""
        pairs = [tuple(row.values()) for row in self._rows(path)]
        if any(len(pair) != len(PERSON_IDS) for pair in pairs):
            raise OutputError(Problem("two columns are expected", str(path), advice="Give its `csv_separator`."))
        first, second = (sum(pair[n] in self._persons for pair in pairs) for n in (0, 1))
        by_cdm = path.name.count(".") > 1 or bool(set(signs).intersection(_CDM_SIGNS))
        if first == second and by_cdm == (_TRANSFORM_SIGN in signs) and any(a != b for a, b in pairs):
            advice = "Put the summary file of the tool that wrote it, and no other, beside it."
            raise OutputError(Problem("either column could hold the source ids", str(path), advice=advice))
        return [pair[::-1] for pair in pairs] if first > second or (first == second and by_cdm) else pairs
