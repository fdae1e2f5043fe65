"""Delimited text as people save it."""

import csv
import gzip
import io
from random import Random

import pytest

from suture import ReadOptions, SutureError
from suture.core import limits
from suture.core.reasons import Reason
from suture.readers.formats import delimited
from suture.readers.inputs import open_table

CLEAN = "id,name,kg\n007,Zoë Müller,70.5\nP2,André,\n"
ROWS = [["007", "Zoë Müller", "70.5"], ["P2", "André", None]]


@pytest.fixture
def read(tmp_path):
    """The header, and each row as its line and either its cells or its fault."""

    def read(content, name="table.csv", wanted=(), **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        table = open_table(tmp_path / name, ReadOptions(**options), wanted)
        rows = [list(row.values()) for batch in table.read(range(len(table.columns))) for row in batch.to_pylist()]
        return list(table.columns), [(line, fault or cells) for line, fault, *cells in rows]

    return read


SAVED = {
    **{f"separator {mark!r}": CLEAN.replace(",", mark) for mark in ";\t|"},
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")},
    "utf-16 with tabs and crlf": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("kg\n", "kg\r\n").replace("5\n", "5\r"),
    "no last line end": CLEAN.rstrip(),
    "decomposed": CLEAN.replace("é", "e\u0301"),
    "padded": CLEAN.replace(",", " ,\u00a0"),
    "padded outside quotes": '"id", "name", "kg"\n "007" , "Zoë Müller" , "70.5" \n"P2",\t"André", ""\n',
    "padded inside quotes": '" id ",name,kg\n" 007"," Zoë Müller ",70.5\nP2,André," "\n',
    "empty rows": "\n,,\n" + CLEAN.replace("\n", "\n\n , ,\n  \n"),
    "title": "Ward 4 export\n\n" + CLEAN,
    "title with a comma": "Ward 4, North wing\n\n" + CLEAN,
    "captions": "Weights,,\nExported,2022-02-01,\nWard:,North,\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "rows end in a separator": CLEAN.replace("5\n", "5,\n").replace("é,\n", "é,,\n"),
    "header ends in a separator": CLEAN.replace("kg", "kg,"),
    "padded with nul": CLEAN.replace("André", "André\0\0"),
    "dos end of file": CLEAN + "\x1a",
}


@pytest.mark.parametrize("wanted", [(), ("ID", "kg")], ids=["unnamed", "named"])
@pytest.mark.parametrize("saved", SAVED)
def test_a_file_reads_as_the_clean_one_however_it_is_saved(read, saved, wanted):
    columns, rows = read(SAVED[saved], wanted=wanted)
    assert (columns, [cells for _, cells in rows]) == (["id", "name", "kg"], ROWS)


def test_gzip(read):
    packed = gzip.compress(CLEAN.encode("utf-16"))
    assert read(packed, "table.CSV.GZ")[1] == list(enumerate(ROWS, 2))
    with pytest.raises(SutureError, match="damaged or cut short"):
        read(packed[:-9], "table.csv.gz")


def test_an_accent_far_into_the_file_is_decoded(read, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1000)
    assert read(("id,name\n" + "1,a\n" * 30_000 + "2,André\n").encode("cp1252"))[1][-1] == (30_002, ["2", "André"])


def test_options_settle_what_the_file_does_not(read):
    assert read("a,b;c\n1,2;3\n", delimiter=";") == (["a,b", "c"], [(2, ["1,2", "3"])])
    assert read("x,y\na,b\n1,2\n", header_line=2) == (["a", "b"], [(3, ["1", "2"])])
    assert read("a\nЖ\n".encode("cp1251"), encoding="cp1251")[1] == [(2, ["Ж"])]
    assert read("a,b\n 1 ,  \n", keep_spaces=True)[1] == [(2, [" 1 ", None])]


def test_a_header_alone_and_a_single_column(read):
    assert read("a,b") == (["a", "b"], [])
    assert read("a\n1\n\n2\n") == (["a"], [(2, ["1"]), (4, ["2"])])


def test_a_stray_quote_costs_only_its_own_row(read):
    rows = read('a,b\n1,"big" one\n2,5" nail\n3,"two\nlines"\n4,6" nail\n')[1]
    assert rows == [(2, Reason.STRAY_QUOTE), (3, ["2", '5" nail']), (4, ["3", "two\nlines"]), (6, ["4", '6" nail'])]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no header"),
        ("\n , \n", "no header"),
        ("a,b;c\n1,2;3\n", "--delimiter semicolon"),
        ('a,b\n1,2\n3,"open\n4,5\n', "line 3: a quote opens here"),
        ('a,b\n1,"open\n2,"shut"\n', "line 2: a quote opens here"),
        (bytes(range(256)) * 20, "not UTF-8"),
        (",".join(f"c{n}" for n in range(limits.COLUMNS + 1)), "limit of 20,000 columns"),
    ],
    ids=lambda value: repr(value[:16]),
)
def test_refusals(read, content, words):
    with pytest.raises(SutureError, match=words):
        read(content)


def test_a_long_line_is_read_up_to_the_limit(read):
    cell = "x" * (limits.ROW_BYTES - 10)
    assert read(f"a,b\n1,{cell}\n2,y\n")[1] == [(2, ["1", cell]), (3, ["2", "y"])]
    with pytest.raises(SutureError, match="longer than the limit of 16 MiB"):
        read(f"a,b\n1,{cell}{'x' * 20}\n")


def test_an_archive_bomb_is_refused(read):
    row = b"1," + b"0" * 100_000 + b"\n"
    with pytest.raises(SutureError, match="unpacks to over 250 times"):
        read(gzip.compress(b"a,b\n" + row * 700, 6), "table.csv.gz")


@pytest.mark.parametrize("seed", range(150))
def test_rows_and_lines_equal_pythons_at_any_block_size(read, monkeypatch, seed):
    chance = Random(seed)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", chance.choice([1, 2, 3, 7, 30, 200, 10_000]))
    mark, width = chance.choice(",;\t|"), chance.randint(1, 4)
    pieces = ["a", "7", "é", "字", " ", '"', '""', "\n", "\r\n", *",;\t|"]
    text = io.StringIO(newline="")
    text.write(mark.join("bcde"[:width]) + "\n")
    for n in range(chance.randrange(25)):
        fields = width if n == 0 or chance.random() < 0.8 else chance.randrange(6)
        cells = ["".join(chance.choices(pieces, k=chance.randrange(4))) for _ in range(fields)]
        quoting, end = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), chance.choice(["\n", "\r\n"])
        if chance.random() < 0.05:
            text.write(mark.join(['5" nail'] * width) + end)
        csv.writer(text, delimiter=mark, quoting=quoting, lineterminator=end).writerow(cells if n else ["x"] * width)

    reader = csv.reader(io.StringIO(text.getvalue(), newline=None), delimiter=mark)
    next(reader)
    expected, line = [], 2
    for cells in reader:
        if any(cell.strip() for cell in cells):
            fault = Reason.TOO_FEW_FIELDS if len(cells) < width else Reason.TOO_MANY_FIELDS
            expected.append((line, [cell.strip() or None for cell in cells] if len(cells) == width else fault))
        line = reader.line_num + 1
    content = text.getvalue().encode(chance.choice(["utf-8", "utf-8-sig"]))
    assert read(content, delimiter=mark, header_line=1)[1] == expected


@pytest.mark.parametrize("between", [0, 30_000])
@pytest.mark.parametrize("encodings", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_two_exports_joined_in_different_encodings_are_refused(read, monkeypatch, encodings, between):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 10_000)
    content = "id,name\n1,Zoë\n".encode(encodings[0]) + b"2,a\n" * between + "3,André\n".encode(encodings[1])
    with pytest.raises(SutureError, match=r"mixes UTF-8 and Windows-1252|is not utf-8"):
        read(content)
    assert len(read(content, encoding="cp1252")[1]) == between + 2
