"""Reads CSV, TSV and other delimited text, plain or gzipped.

Arrow's parser is fast but lenient: it would let a stray quote merge rows with no error. So the text is split into
blocks of whole rows, and checked for stray quotes, before Arrow parses it.
"""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from suture.core import limits
from suture.core.errors import InputError, Problem
from suture.core.reasons import Reason
from suture.core.schema import ReadOptions
from suture.readers.batches import in_parallel
from suture.readers.formats import footers
from suture.readers.formats.non_data import NonDataRows
from suture.readers.formats.text_layout import HeadRow, Layout, RowPattern, best_layout, find_layout
from suture.readers.table import FileTable, has_text, valid_rows, with_faults
from suture.readers.text import opened, unpacked_chunks, utf8_chunks, whole_lines


class Block(NamedTuple):
    text: bytes
    first_line: int
    continuations: frozenset[int] = frozenset()
    """The lines that continue a quoted cell from the line above."""
    stray_quotes: tuple[int, ...] = ()
    """Lines of rows that were emptied because text follows a closing quote."""


class Quoting:
    def __init__(self, delimiter: str, name: str) -> None:
        self._name = name
        self._delimiter = delimiter.encode()
        escaped = f"\\x{ord(delimiter):02x}"
        pad = "[\\t]" if delimiter == " " else "[ ]" if delimiter == "\t" else "[ \\t]"
        field = f'(?:"(?:[^"\\n]|"")*"|{pad}*(?:[^"\\n \\t{escaped}][^\\n{escaped}]*)?)'
        self._one_row_a_line = f"\\A(?:{field}[{escaped}\\n])*\\z"
        self._quotes_pair_up = f'\\A(?:(?:"(?:[^"]|"")*"|[^"\\n{escaped}]*)[{escaped}\\n])*\\z'
        self._quoted = re.compile(f'(?<![^\\n{escaped}]){pad}*+("(?:[^"]++|"")*+"?){pad}*+'.encode())

    def blocks(self, chunks: Iterable[bytes], first_line: int) -> Iterator[Block]:
        unfinished = b""
        for chunk in chunks:
            text = unfinished + chunk
            if b'"' not in text or pc.match_substring_regex(pa.scalar(text), self._one_row_a_line).as_py():
                block, unfinished = Block(text, first_line), b""
            else:
                block, unfinished = self._paired(text, first_line) or self._repaired(text, first_line)
            first_line += block.text.count(b"\n")
            if block.text:
                yield block
            if len(unfinished) > limits.ROW_BYTES:
                raise self._unclosed(first_line, f"within the limit of {limits.ROW_BYTES // limits.MEBIBYTE} MiB")
        if unfinished:
            raise self._unclosed(first_line, "before the file ends")

    def _paired(self, text: bytes, first_line: int) -> tuple[Block, bytes] | None:
        """A much faster `_repaired`, for text with quotes only around whole cells. Returns None for other text."""
        lines = pc.split_pattern(pa.array([text]), "\n").flatten()[:-1]
        left_open = pc.bit_wise_and(pc.cumulative_sum(pc.count_substring(lines, '"')), 1)
        closed = pc.indices_nonzero(pc.equal(left_open, 0))
        whole = closed[-1].as_py() + 1 if len(closed) else 0
        end = whole + pc.sum(pc.binary_length(lines[:whole]), min_count=0).as_py()
        # Check the unfinished row too: its open quote must start a cell, not be in the middle of one.
        finished = text + b'"\n' if end < len(text) else text
        if not pc.match_substring_regex(pa.scalar(finished), self._quotes_pair_up).as_py():
            return None
        continuations = frozenset(first_line + n + 1 for n in pc.indices_nonzero(left_open[:whole]).to_pylist())
        return Block(text[:end], first_line, continuations), text[end:]

    def _repaired(self, text: bytes, first_line: int) -> tuple[Block, bytes]:
        """Returns the text's whole rows, without any spaces outside quotes, and the unfinished row after them."""
        done: list[bytes] = []
        row: list[bytes] = []
        continuations: list[int] = []
        strays: list[int] = []
        position = row_start = 0
        line = row_line = first_line
        while True:
            match = self._quoted.search(text, position)
            between = text[position : match.start() if match else len(text)]
            if cut := between.rfind(b"\n") + 1:
                done += [*row, between[:cut]]
                row, row_start = [], position + cut
                line = row_line = line + between.count(b"\n")
            if not match or match.end() == len(text):
                return Block(b"".join(done), first_line, frozenset(continuations), tuple(strays)), text[row_start:]
            breaks = match[1].count(b"\n")
            position = match.end()
            if text[position : position + 1] in (self._delimiter, b"\n"):
                row += [between[cut:], match[1]]
                continuations += range(line + 1, line + 1 + breaks)
                line += breaks
            elif breaks or line != row_line:
                raise self._unclosed(line, "before the next one opens")
            else:
                strays.append(line)
                row, position = [], text.index(b"\n", position)

    def _unclosed(self, line: int, when: str) -> InputError:
        what = f"a quote opens here and is not closed {when}, so the rows after it cannot be told apart"
        return InputError(Problem(what, self._name, line, advice='Close or remove it; write a quote in a cell as "".'))


_THOUSANDS = re.compile(r"[0-9]{1,3},[0-9]{3}\b")


class MergedRows:
    """Refuses a file in which two stray quotes have merged several rows into one cell.

    Such text is valid CSV. It differs from a note of several lines only in that its lines look like the table's rows.
    """

    def __init__(self, name: str, delimiter: str, layout: Layout, *, is_padded: bool) -> None:
        """`is_padded` says that the file has a space after each separator. Otherwise such a space suggests prose."""
        self._name, self._delimiter, self._is_padded = name, delimiter, is_padded
        self._width, self._sample = layout.width, layout.sample

    @cached_property
    def _pattern(self) -> RowPattern:
        return RowPattern(self._sample, self._width)

    def check(self, block: Block) -> None:
        """Raises if any cell in the block contains merged rows."""
        if not block.continuations:
            return
        lines = pc.split_pattern(pa.array([block.text]), "\n").flatten()
        numbers = pa.array(sorted(block.continuations))
        inside = lines.take(pc.subtract(numbers, block.first_line))
        # This fast test rules out most lines of real notes, so that few rows need the slow check below.
        suspect = pc.greater_equal(pc.count_substring(inside, self._delimiter), self._width - 1)
        if not self._is_padded:
            escaped = f"\\x{ord(self._delimiter):02x}"
            suspect = pc.and_not(suspect, pc.match_substring_regex(inside, f"^[^{escaped}]*{escaped} "))
        last = 0
        for line in numbers.filter(suspect).to_pylist():
            if line <= last:
                continue
            first = last = line
            while first in block.continuations:
                first -= 1
            while last + 1 in block.continuations:
                last += 1
            text = b"\n".join(lines[first - block.first_line : last - block.first_line + 1].to_pylist())
            self.check_row(next(csv.reader([text.decode(errors="replace")], delimiter=self._delimiter)), first)

    def check_row(self, cells: Sequence[str], line: int) -> None:
        for column, cell in enumerate(cells):
            breaks = cell.count("\n")
            if breaks and self._contains_rows(cells, column):
                what = f"a quote opens here and closes on line {line + breaks}, which makes one cell of several rows"
                advice = (
                    'Remove the two quotes, or quote each of their cells and write the quote in it as "". '
                    "If these lines really are one cell, deliver the table as Parquet or a workbook."
                )
                raise InputError(Problem(what, self._name, line, advice=advice))
            line += breaks

    def _contains_rows(self, cells: Sequence[str], column: int) -> bool:
        """Whether the cell is the end of one row, any number of whole rows, and the start of another."""
        lines = cells[column].split("\n")
        end, *middle, start = (line.split(self._delimiter) for line in lines)
        after = len(cells) - column - 1
        if column + len(end) < self._width or len(start) + after < self._width:
            return False
        if self._width == 1 and not (lines[0].strip() and lines[-1].strip()):
            return False
        middle = [row for row in middle if any(cell.strip() for cell in row)]
        whole = [row for row in middle if len(row) == self._width]
        if 2 * len(whole) < len(middle):
            return False
        # The merged row may be the only one that there is to compare with.
        pattern = self._pattern
        if len(self._sample) <= 1:
            pattern = RowPattern([[*cells[:column], *end], *self._sample], self._width)
        # The two cells that have the quotes may hold anything.
        before = start[: max(self._width - after - 1, 0)]
        # A note's last line may start with a number such as 1,000. Do not take its first digits for an id.
        if len(before) == 1 and self._delimiter == "," and _THOUSANDS.match(lines[-1]):
            before = []
        votes = [pattern.votes(before), *map(pattern.votes, whole)]
        votes += [pattern.votes(end[1:], column + 1)] * (column + len(end) == self._width)
        like, unlike = map(sum, zip(*votes, strict=True))
        return like > max(2 * unlike, len(whole) // 2)


DELIMITERS = {",": "comma", ";": "semicolon", "\t": "tab", "|": "pipe"}
BLOCK_BYTES = 2 * limits.MEBIBYTE
_HEAD_BYTES = 64 * 1024
_HEAD_ROWS = 2 * limits.TITLE_ROWS
_SEPARATOR_LINE = re.compile(r'"?sep=(.)')


class DelimitedFile(FileTable):
    def __init__(self, path: Path, options: ReadOptions, wanted: Collection[str]) -> None:
        super().__init__(path, options)
        head = self._head()
        # Excel reads and writes a first line such as "sep=;".
        announced = _SEPARATOR_LINE.match(head)
        delimiter = options.delimiter or (announced and announced[1] in DELIMITERS and announced[1])
        if announced:
            head = head[head.index("\n") :]
        candidates = [delimiter] if delimiter else [each for each in DELIMITERS if each in head] or [","]
        rows = {each: _head_rows(head, each) for each in candidates}
        layouts = {each: find_layout(rows[each], wanted, options) for each in candidates}
        self.delimiter, *tied = best_layout(layouts, self.origin)
        layout = layouts[self.delimiter]
        assert layout
        if tied and layout.evenness:
            what = f"its fields may be separated by {DELIMITERS[self.delimiter]}s or by {DELIMITERS[tied[0]]}s"
            advice = f"Say which, as in {options.spell('delimiter', DELIMITERS[tied[0]])}."
            raise InputError(Problem(what, self.origin, advice=advice))
        self._non_data = NonDataRows(layout)
        self.layout = layout = layout._replace(sample=self._non_data.data)
        self.columns, self.sample = layout.columns, layout.sample
        header = next(row for row in rows[self.delimiter] if row.last_line == layout.lines_before_rows)
        is_padded = f"{self.delimiter} " in head.split("\n")[header.line - 1]
        self._merged_rows = MergedRows(self.origin, self.delimiter, layout, is_padded=is_padded)
        self._merged_rows.check_row(header.cells, header.line)

    def _lines(self, size: int) -> Iterator[bytes]:
        return _whole_lines(self, size)

    def check_text(self) -> None:
        """Reads the whole file, and raises if any of it cannot be decompressed, decoded or split into rows."""
        for _ in self._blocks(BLOCK_BYTES):
            pass

    def _blocks(self, size: int) -> Iterator[Block]:
        quoting = Quoting(self.delimiter, self.origin)
        for block in quoting.blocks(self._row_lines(size), self.layout.lines_before_rows + 1):
            self._merged_rows.check(block)
            yield block

    def _head(self) -> str:
        head = b""
        for chunk in self._lines(_HEAD_BYTES):
            head += chunk
            lines = head.count(b"\n") - (self.options.header_line or 0)
            if (lines > _HEAD_ROWS and head.strip()) or (len(head) > limits.MEBIBYTE and lines > 0):
                break
        self.position = 0
        return head.decode()

    def _row_lines(self, size: int) -> Iterator[bytes]:
        skip = self.layout.lines_before_rows
        for chunk in self._lines(size):
            if skip:
                *skipped, chunk = chunk.split(b"\n", skip)
                skip -= len(skipped)
            yield chunk

    def _batches(self, columns: Sequence[int], threads: int) -> Iterator[pa.RecordBatch]:
        # Larger blocks make the threads wait for each other less.
        blocks = self._blocks(BLOCK_BYTES * (4 if threads > 1 else 1))
        return in_parallel(lambda part: self._batch(*part, columns), self._with_footer(blocks), threads)

    def _with_footer(self, blocks: Iterable[Block]) -> Iterator[tuple[Block, list[int]]]:
        # A spreadsheet can save a million empty rows below the footer.
        content = re.compile(f"[^\\s\\x{ord(self.delimiter):02x}]".encode())
        filled = (block for block in blocks if block.stray_quotes or content.search(block.text))
        return self._non_data.with_footer(filled, self._last_rows)

    def _last_rows(self, block: Block) -> list[HeadRow]:
        text = block.text.rstrip(f"{self.delimiter} \t\n".encode())
        end = block.text.index(b"\n", len(text))
        line = last_line = block.first_line + text.count(b"\n")
        rows: list[HeadRow] = []
        start = end
        while start >= 0 and len(rows) < footers.MOST_ROWS:
            start = block.text.rfind(b"\n", 0, start)
            if line not in block.continuations:
                parsed = _head_rows(block.text[start + 1 : end].decode(errors="replace"), self.delimiter)
                rows += [HeadRow(line, last_line, row.cells) for row in parsed if any(map(str.strip, row.cells))]
                end, last_line = start, line - 1
            line -= 1
        return rows[::-1]

    def _batch(self, block: Block, footer: Collection[int], columns: Sequence[int]) -> pa.RecordBatch:
        surplus = range(len(self.columns), self.layout.width)
        witnesses = self._non_data.witnesses
        parsed = [*columns, *surplus, *(n for n in witnesses if n not in columns)]
        cells, ragged = self._parse(block, parsed)
        lines = _row_starts(block, len(cells[0]) + len(ragged))
        faults = dict.fromkeys(block.stray_quotes, Reason.STRAY_QUOTE)
        if ragged:
            ragged_lines = lines.take([row.number - 1 for row in ragged])
            lines = lines.filter(pc.invert(pc.is_in(lines, ragged_lines)))
            for line, row in zip(ragged_lines.to_pylist(), ragged, strict=True):
                if not self._is_empty(row.text):
                    too_few = row.actual_columns < row.expected_columns
                    faults[line] = Reason.TOO_FEW_FIELDS if too_few else Reason.TOO_MANY_FIELDS
        suspects = lines.take(self._non_data.suspects([cells[parsed.index(n)] for n in witnesses]))
        faults |= self._non_data_rows(block, suspects) | dict.fromkeys(footer, Reason.FOOTER)
        batch = valid_rows(columns, lines, cells[: len(columns)])
        if all(column.null_count for column in cells) and has_text(cells).false_count:
            batch = batch.filter(has_text(self._parse(block, range(self.layout.width))[0]))
        if surplus:
            overflowing = lines.filter(has_text(cells[len(columns) : len(columns) + len(surplus)]))
            faults |= dict.fromkeys(overflowing.to_pylist(), Reason.TOO_MANY_FIELDS)
        return with_faults(batch, faults)

    def _non_data_rows(self, block: Block, suspects: pa.Array) -> dict[int, Reason]:
        """Returns the reason for each of the rows that start on these lines, if it is not data."""
        if not len(suspects):
            return {}
        texts, found = pc.split_pattern(pa.array([block.text]), "\n").flatten(), dict[int, Reason]()
        first_lines = texts.take(pc.subtract(suspects, block.first_line)).cast(pa.string())
        for line in suspects.take(pa.array(self._non_data.closer_suspects(first_lines), pa.int64())).to_pylist():
            end = next(n for n in count(line + 1) if n not in block.continuations)
            text = b"\n".join(texts[line - block.first_line : end - block.first_line].to_pylist())
            for row in _head_rows(text.decode(), self.delimiter):
                found |= {line: reason} if (reason := self._non_data.reason_at(row.cells, self.origin, line)) else {}
        return found

    def _is_empty(self, row: str) -> bool:
        if row.replace(self.delimiter, "").replace('"', "").strip():
            return False
        return not any(cell.strip() for cells in csv.reader([row], delimiter=self.delimiter) for cell in cells)

    def _parse(self, block: Block, columns: Sequence[int]) -> tuple[list[pa.Array], list[arrow_csv.InvalidRow]]:
        """Returns the cleaned columns of the rows with the right number of fields, and a list of the other rows."""
        ragged: list[arrow_csv.InvalidRow] = []

        def set_aside(row: arrow_csv.InvalidRow) -> str:
            ragged.append(row)
            return "skip"

        names = [str(n) for n in columns]
        table = arrow_csv.read_csv(
            pa.py_buffer(block.text),
            arrow_csv.ReadOptions(
                use_threads=False,
                block_size=len(block.text) + 1,
                column_names=list(map(str, range(self.layout.width))),
            ),
            arrow_csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=names,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        return [self._cleaned(column.combine_chunks()) for column in table.columns], ragged


class TextLines(FileTable):
    """Gives each line of a delimited file as one cell, to show the rows that cannot be split into their cells."""

    columns = ("text",)

    def __init__(self, file: DelimitedFile) -> None:
        super().__init__(file.path, file.options)

    def _batches(self, columns: Sequence[int], threads: int) -> Iterator[pa.RecordBatch]:
        line = 1
        for chunk in _whole_lines(self, BLOCK_BYTES):
            lines = pc.split_pattern(pa.array([chunk]), "\n").flatten()[:-1].cast(pa.string())
            yield valid_rows(columns, pa.arange(line, line + len(lines)), [lines])
            line += len(lines)


def _whole_lines(table: FileTable, size: int) -> Iterator[bytes]:
    """Yields a file's text as UTF-8, in pieces of about this size that end with a line."""
    with opened(table.path) as file:
        text = utf8_chunks(unpacked_chunks(file, table.origin, size), table.origin, table.options)
        for chunk in whole_lines(text, table.origin):
            table.position = file.tell()
            yield chunk


def _row_starts(block: Block, rows: int) -> pa.Array:
    """Returns the line number on which each of the block's rows starts."""
    lines = pa.arange(block.first_line, block.first_line + rows + len(block.continuations))
    if block.continuations:
        lines = lines.filter(pc.invert(pc.is_in(lines, pa.array(block.continuations))))
    return lines.slice(0, rows)


def _head_rows(head: str, delimiter: str) -> list[HeadRow]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.ROW_BYTES))
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=delimiter != " ")
    rows, line = [], 1
    for cells in reader:
        rows += [HeadRow(line, reader.line_num, cells[: limits.COLUMNS + 1])] * bool(cells)
        line = reader.line_num + 1
        if len(rows) == 10 * _HEAD_ROWS:
            break
    return rows
