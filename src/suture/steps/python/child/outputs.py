"""Writes a model's outputs to Parquet files, in types that a target can store."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from . import Refusal
from .returned import named_parts, pieces

GROUP_ROWS, GROUP_BYTES = 100_000, 16 * 2**20


def stored_type(kind: pa.DataType) -> tuple[str, pa.DataType] | None:
    if pa.types.is_dictionary(kind):
        return stored_type(kind.value_type)
    if pa.types.is_decimal(kind) and kind.scale >= 0 and max(kind.precision, kind.scale) <= 38:
        return "decimal", pa.decimal128(max(kind.precision, kind.scale), kind.scale)
    tests = (
        (pa.types.is_integer(kind), "integer", pa.int64()),
        (pa.types.is_floating(kind), "float", pa.float64()),
        (pa.types.is_boolean(kind), "boolean", kind),
        (pa.types.is_date(kind), "date", pa.date32()),
        (pa.types.is_timestamp(kind), "datetime", pa.timestamp("us")),
        (str(kind) in ("string", "large_string", "string_view") or pa.types.is_time(kind), "text", pa.string()),
        (pa.types.is_null(kind), "text", kind),
    )
    return next(((name, stored) for fits, name, stored in tests if fits), None)


class Output:
    """Writes one output table to a Parquet file of `line`, `v0`, `v1`, ... Types may widen as batches arrive."""

    def __init__(self, name: str, stem: Path) -> None:
        self._name, self._stem = name, stem
        self._types: dict[str, pa.DataType] = {}
        self._filled: set[str] = set()
        self._files: list[Path] = []
        self._writer: Any = None
        self._waiting: list[pa.Table] = []
        self._rows = self._written = self._bytes = 0

    def _refusal(self, column: str, fault: str, advice: str) -> Refusal:
        return Refusal(f"column '{column}' of the output '{self._name}' {fault}", advice)

    def add(self, piece: pa.Table) -> None:
        names, seen = piece.schema.names, dict[str, str]()
        for name in (*self._types, *names):
            if not name.strip() or seen.setdefault(name.lower(), name) != name or names.count(name) > 1:
                raise self._refusal(name, "has a blank or repeated name", "Rename it; letter case does not count.")
        columns = {name: self._stored(name, piece[name]) for name in names}
        cells = [columns.get(name, pa.nulls(len(piece))) for name in self._types]
        self._waiting.append(pa.table(cells, list(self._types)))
        self._rows += len(piece)
        self._bytes += piece.nbytes
        if self._rows - self._written >= GROUP_ROWS // 2 or self._bytes >= GROUP_BYTES:
            self._flush()

    def _stored(self, name: str, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        stored, has_values = stored_type(cells.type), cells.null_count < len(cells)
        if stored is None:
            raise self._refusal(name, "is of a type that a table cannot store", "Convert it to text or numbers.")
        cells, old = self._cast(name, cells, stored[1]), self._types.get(name)
        if name not in self._filled and (has_values or old is None or pa.types.is_null(old)):
            self._types[name] = cells.type
        elif has_values and old != cells.type:
            try:
                both = [pa.schema([(name, kind)]) for kind in (old, cells.type)]
                self._types[name] = pa.unify_schemas(both, promote_options="permissive").types[0]
            except pa.ArrowException:
                raise self._refusal(name, f"is {old} in some rows and {cells.type} in others", "Convert it.") from None
        self._filled.update([name] * has_values)
        return cells

    def _cast(self, name: str, cells: pa.ChunkedArray, kind: pa.DataType) -> Any:
        if cells.type == kind:
            return cells
        if cells.null_count == len(cells):
            return pa.nulls(len(cells), kind)
        try:
            # The only loss that is allowed is cutting nanoseconds to microseconds.
            return cells.cast(kind, safe=getattr(cells.type, "unit", None) != "ns")
        except pa.ArrowException as error:
            raise self._refusal(name, f"has a value that does not fit {kind}", "Convert it to text.") from error

    def _conformed(self, piece: pa.Table) -> pa.Table:
        present = set(piece.schema.names)
        columns = [
            self._cast(name, piece[name], kind) if name in present else pa.nulls(len(piece), kind)
            for name, kind in self._types.items()
        ]
        return pa.table(columns, list(self._types))

    def _flush(self) -> None:
        empty = pa.schema(self._types.items()).empty_table()
        self._write(pa.concat_tables([empty, *map(self._conformed, self._waiting)]))
        self._waiting, self._bytes = [], 0

    def _write(self, rows: pa.Table) -> None:
        rows = rows.rename_columns([f"v{n}" for n in range(rows.num_columns)])
        first, self._written = self._written + 1, self._written + len(rows)
        lines = pa.arange(first, first + len(rows)) if hasattr(pa, "arange") else range(first, first + len(rows))
        rows = rows.append_column("line", pa.array(lines, pa.int64()))
        if self._writer is None or rows.schema != self._schema:
            self._start_file(rows.schema)
        self._writer.write_table(rows, row_group_size=GROUP_ROWS)

    def _start_file(self, schema: pa.Schema) -> None:
        if self._writer:
            self._writer.close()
        self._files.append(self._stem.with_suffix(f".{len(self._files)}.parquet"))
        self._schema: pa.Schema = schema
        self._writer = parquet.ParquetWriter(
            self._files[-1], schema, compression="none", use_dictionary=False, write_statistics=False
        )

    def close(self) -> dict[str, Any]:
        self._types = {name: pa.string() if pa.types.is_null(kind) else kind for name, kind in self._types.items()}
        self._flush()
        if len(self._files) > 1:
            self._rewrite()
        self._writer.close()
        columns = []
        for name, kind in self._types.items():
            if (stored := stored_type(kind)) is None:
                raise self._refusal(name, "needs more than 38 digits", "Round it, or convert it to text.")
            columns.append([name, stored[0], getattr(kind, "precision", None), False, getattr(kind, "scale", 0)])
        blank = [name for name in self._types if name not in self._filled]
        return {"file": str(self._files[-1]), "columns": columns, "blank": blank, "rows": self._written}

    def _rewrite(self) -> None:
        """Merges the files into one with the final types. A new file was started each time that a type widened."""
        self._writer.close()
        self._writer, self._written, names = None, 0, list(self._types)
        for file in list(self._files):
            with parquet.ParquetFile(file) as part:
                for number in range(part.num_row_groups):
                    rows = part.read_row_group(number).drop_columns("line")
                    self._write(self._conformed(rows.rename_columns(names[: rows.num_columns])))


def write_outputs(result: Any, kinds: Mapping[str, str], folder: Path) -> dict[str, Any]:
    outputs = {name: Output(name, folder / f"output-{number}") for number, name in enumerate(kinds)}
    returned: dict[str, None] = {}
    for part in named_parts(result, list(kinds)):
        returned.update(dict.fromkeys(part))
        for name in (name for name in part if name in outputs):
            value = json.dumps(part[name], default=str) if kinds[name] == "json" else part[name]
            for piece in pieces(value if kinds[name] == "table" else [{name: value}], name):
                outputs[name].add(piece)
    unused = [name for name in returned if name not in kinds]
    if missing := [name for name in kinds if name not in returned]:
        # The returned keys could be patient data, so they go in the cause, which only a terminal shows.
        raise Refusal(f"the model returned no '{missing[0]}'", "Return it, or take it out of `outputs`.") from (
            KeyError(f"it returned {unused}") if unused else None
        )
    return {"tables": {name: output.close() for name, output in outputs.items()}, "unused": len(unused)}
