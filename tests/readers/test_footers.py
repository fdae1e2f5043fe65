"""Totals, notes, units and repeated headers are not rows of a table."""

import csv
import io

import duckdb
import pytest
from openpyxl import Workbook

from suture import Pipeline, ReadOptions, SutureError
from suture.core.reasons import Reason
from suture.readers.formats import delimited
from suture.readers.inputs import open_table
from suture.readers.pieces import cut

STAYS = "mrn,ward,at,days\nA1,North,2020-01-03,3\nA2,South,2020-01-04,4\nA3,North,2020-02-01,10\n"
BEDS = "ward,beds\nNorth,12\nSouth,8\n"
LIPIDS = "part,value\nHDL,1.2\nLDL,3.1\n"


def faults(batches):
    return {row["line"]: row["fault"] for batch in batches for row in batch.to_pylist() if row["fault"]}


@pytest.fixture(params=["csv", "xlsx"])
def rejected(request, tmp_path):
    """The reason for each line that is rejected."""

    def rejected(text):
        path = tmp_path / f"m.{request.param}"
        if request.param == "csv":
            path.write_text(text)
        else:
            book = Workbook()
            for row in csv.reader(io.StringIO(text)):
                book.active.append([int(cell) if cell.isdigit() else cell or None for cell in row])
            book.save(path)
        return faults(open_table(path, ReadOptions()).read([0]))

    return rejected


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (STAYS + "Total,,,17\n", [5]),
        (STAYS + ",,GRAND TOTAL:,17\n,,,\n\n", [5]),
        (STAYS + ",,,\nSumme,,,17\nMean,,,5.7\nPrinted on 2021-03-01 by the ward clerk,,,\n", [6, 7, 8]),
        (STAYS + ",,,17\n", [5]),
        (STAYS + "3 rows selected,,,\n", [5]),
        (STAYS + "Total: 3,,,\n*** End of report ***,,,\n", [5, 6]),
        (STAYS + "Exported:,2021-03-01,,\n", [5]),
        (STAYS + '"Confidential.\nDo not copy this list.",,,\n', [5]),
        (BEDS + "Total,20\n", [4]),
        (BEDS + "Ward,1\n" * 20_000 + "Total,20020\n", [20_004]),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_a_footer_is_rejected(rejected, text, lines):
    assert rejected(text) == dict.fromkeys(lines, Reason.FOOTER)


@pytest.mark.parametrize(
    "text",
    [
        STAYS + "A4,,,\n",
        STAYS + ",,,2\n",
        STAYS + "A4,Total,2020-03-01,17\n",
        LIPIDS + "Total,5.2\n",
        "part,value,unit\nHDL,1,mmol/L\nLDL,3,mmol/L\nTotal,4,mmol/L\n",
        "operation,days\nKnee arthroscopy,1\nHip pinning,4\nTotal hip replacement,\n",
        "answer\nPartial\nNone\nTotal\n",
        "kind,n\nTotal,1\nFree,1\nTotal,2\n",
    ],
    ids=lambda text: text[-24:],
)
def test_a_last_row_of_data_is_kept(rejected, text):
    assert rejected(text) == {}


MORE = "A4,North,2020-03-01,1\n"
LONG = STAYS + MORE * 2100
LABS = "mrn,test,at,value\nA1,Albumin,2020-01-03,4\nA1,Globulin,2020-01-03,3\n"
BY_WARD = "ward,beds\nNorth,12\nNorth,8\n{}North{},20\nSouth,5\n{}South{},5\nEast,1\n"


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (STAYS + "Total,,,17\n" + MORE, [5]),
        (STAYS + ",North Total,,13\n" + MORE + ",Subtotal,,1\n" + MORE, [5, 7]),
        (STAYS + "Total for January,,,7\n" + MORE, [5]),
        (STAYS + ",,2020-02 Summe,10\n" + MORE, [5]),
        (STAYS + ",,,17\n" + MORE * 2100 + ",,,2100\n" + MORE, [5, 2106]),
        (STAYS + "A3,Subtotal,,10\n" + MORE, [5]),
        (LONG + ",East Total,,99\nMean,,,3\n" + MORE, [2105, 2106]),
        (BEDS + "Subtotal,20\nEast,2\nWest,3\nSubtotal,5\nTotal,25\nAnnex,1\n", [4, 7, 8]),
        (BY_WARD.format("", " Total", "", " Total"), [4, 6]),
        (BY_WARD.format("", " Total", "", " Total").replace("20", "23"), [4, 6]),
        (BEDS + "Zwischensumme,23\nEast,2\nGrand Total,26\nAnnex,1\n", [4, 6]),
        ("icd,cases\nI10,3\nI10,4\nI10 Total,9\nE11,1\n", [4]),
        ("patient_id,kg\nABC,70\nDEF,80\nTotal,151\nGHI,60\n", [4]),
        (STAYS + "Subtotal,All,2020-02-01,18\n" + MORE * 2100 + "A4 Total,North,2020-03-01,9\n" + MORE, [5, 2106]),
        ("day,mrn,days\n2020-01-03,A1,3\n2020-01-03,A2,4\n2020-01-03,Total,8\n2020-01-04,A1,1\n", [4]),
        (BY_WARD.format("Total ", "", "Total ", "") + "Total care unit,3\nWest,1\n", [4, 6]),
    ],
    ids=lambda value: value[-48:] if isinstance(value, str) else "",
)
def test_a_subtotal_is_rejected(rejected, text, lines):
    assert rejected(text) == dict.fromkeys(lines, Reason.SUBTOTAL)


@pytest.mark.parametrize(
    "text",
    [
        LABS + "A1,Total protein,2020-01-03,7\nA1,Total protein,,7\n,Total protein,,7\nA2,Albumin,2020-01-03,4\n",
        LABS + "A1,Albumin,2020-01-04,4\n" * 2100 + ",Total protein,,7\nA1,Total,,7\nA2,Albumin,2020-01-03,4\n",
        "mrn,item,score,answer\nA1,Q1,1,Some\nA1,Q2,3,Most\nA1,Total,4,\nA2,Q1,0,None\n",
        "item,mrn,score\nMood,2,1\nPain,2,3\nTotal,2,4\nSleep,3,0\n",
        "item,mrn,score\nQ1,2,1\nQ2,2,3\nTotal,2,4\nQ1,3,0\n",
        "test,price\nBilirubin,3\nBilirubin Total,4\nCalcium,2\nCalcium Total,5\nUrea,1\n",
        "test,value\nDirect bilirubin,1\nIndirect bilirubin,2\nTotal bilirubin,3\nUrea,5\n",
        "operation,at,days\nHip pinning,2020-01-03,4\nSubtotal colectomy,,4\nBiopsy,2020-01-03,1\n",
        "extent,cases\nPartial,3\nSubtotal,5\nTotal,9\nUnknown,1\n",
        "code,label,rows\nA1,Aspirin,5\nB2,Bisoprolol,6\nSUM,,12\nC3,Codeine,1\n",
        STAYS + ",,,2\n" + MORE,
        "mrn,sex,kg\nA1,M,unknown\nA2,F,70\n",
        "name,value\nweight unit,kg\nage,54\n",
        "mrn,dose,unit\n,,mg\nA1,5,mg\n",
        "Asthma,Diabetes\nAsthma,\nAsthma,Diabetes\n,Diabetes\n",
        "id\nWA\nID\nOR\n",
    ],
    ids=lambda text: text[-48:],
)
def test_data_that_looks_like_a_total_or_a_heading_is_kept(rejected, text):
    assert rejected(text) == {}


@pytest.mark.parametrize("units", [",,,d", "-,-,yyyy-mm-dd,[days]", "Units,,,mmol/L", "Record,,Day,Stay (days)"])
def test_units_and_repeated_headers_are_rejected(rejected, units):
    top = f"Larkfield Clinic,,,\nmrn,ward,at,days\n{units}\n"
    found = rejected(top + MORE * 3 + top + MORE * 2100 + top.replace("mrn", "MRN") + MORE)
    assert found == dict.fromkeys([3, 9, 2112], Reason.UNITS) | dict.fromkeys(
        [7, 8, 2110, 2111], Reason.REPEATED_HEADER
    )


@pytest.mark.parametrize("above", [STAYS, LONG], ids=["short", "long"])
@pytest.mark.parametrize("header", ["mrn,ward,at,beds", "days,ward,at,mrn", "MRN,at,ward,days", "ward,days,,"])
def test_a_second_header_with_other_columns_is_refused(rejected, above, header):
    with pytest.raises(SutureError, match=f"line {above.count(chr(10)) + 1}: a second header starts here"):
        rejected(f"{above}{header}\n{MORE}")


def test_labels_just_below_the_header_are_no_second_header(rejected):
    assert rejected(STAYS.replace("\n", "\nMRN,Ward,Day of admission,Length of stay\n", 1)) == {}


def test_files_joined_end_to_end_give_their_rows_wherever_they_are_split(tmp_path, monkeypatch):
    part = '\ufeff"mrn",ward,at,"length of\nstay"\n' + MORE * 10 + ",North Total,,10\n"
    (path := tmp_path / "m.csv").write_text(part * 3)
    expected = {13: Reason.SUBTOTAL, 14: Reason.REPEATED_HEADER, 26: Reason.SUBTOTAL, 27: Reason.REPEATED_HEADER}
    for size in range(40, 300, 37):
        monkeypatch.setattr(delimited, "BLOCK_BYTES", size)
        pieces = cut(open_table(path, ReadOptions()), 3 * size, lambda count, ranges: list(map(count, ranges)))
        assert faults(batch for piece in pieces for batch in piece.read([size % 4])) == expected | {39: Reason.FOOTER}


def test_a_footer_is_found_wherever_the_file_is_split(tmp_path, monkeypatch):
    path = tmp_path / "m.csv"
    path.write_text(STAYS + "A4,North,2020-03-01,1\n" * 40 + "Total,,,57\n(43 rows)\nPage 1 of 1,,,\n" + ",,,\n" * 90)
    expected = {45: Reason.FOOTER, 46: Reason.TOO_FEW_FIELDS, 47: Reason.FOOTER}
    for size in range(40, 90):
        monkeypatch.setattr(delimited, "BLOCK_BYTES", size)
        assert faults(open_table(path, ReadOptions()).read([0], 1)) == expected
    pieces = cut(open_table(path, ReadOptions()), 800, lambda count, ranges: list(map(count, ranges)))
    assert len(pieces) == 2
    assert faults(batch for piece in pieces for batch in piece.read([0])) == expected


def test_a_very_long_name_is_known_when_it_is_repeated(tmp_path):
    header = f"mrn,{'é' * 400_000}\n"
    (path := tmp_path / "m.csv").write_text(f"{header}A1,x\n{header}A2,y\n", "utf-8")
    assert faults(open_table(path, ReadOptions()).read([0])) == {3: Reason.REPEATED_HEADER}


def loading(folder, text, settings="", *, by_script=False):
    (folder / "in").mkdir()
    (folder / "in" / "wards.csv").write_text(text)
    step = "steps:\n  - {name: wards, load: {from: source.wards, into: target.wards}}\n"
    if by_script:
        (folder / "wards.sql").write_text("CREATE TABLE target.wards AS SELECT * FROM source.wards")
        step = "steps:\n  - {name: wards, sql: wards.sql}\n"
    (folder / "pipeline.yaml").write_text(f"format: 1\nname: wards\n{settings}{step}")
    return Pipeline(folder, source=folder / "in", target=folder / "out.duckdb")


def loaded(folder):
    with duckdb.connect(folder / "out.duckdb", read_only=True) as target:
        return target.execute("FROM wards").fetchall()


@pytest.mark.parametrize("by_script", [False, True])
def test_a_step_reads_only_the_data_and_accounts_for_the_rest(tmp_path, by_script):
    text = "ward,area\n,m2\nNorth,12\nSouth,8\nSubtotal,20\nward,area\nEast,1\nTotal,21\n"
    pipeline = loading(tmp_path, text, "max_rejected: 0\n", by_script=by_script)
    pipeline.run()
    assert loaded(tmp_path) == [("North", "12"), ("South", "8"), ("East", "1")]
    fates = pipeline.ledger().sources["wards"].fates
    assert (fates["loaded"], fates["rejected"]) == (3, 4)


def test_a_first_row_of_lower_case_words_is_not_taken_for_the_header(tmp_path):
    with pytest.raises(SutureError, match=r"could be a row of data.*header_line"):
        loading(tmp_path, "north,surgery\nsouth,oncology\neast,urology\nwest,medicine\n").run()


def test_lower_case_names_above_other_kinds_of_value_are_a_header(tmp_path):
    loading(tmp_path, "station,fachgebiet\n" + "Nord,Chirurgie\n" * 3).run()
    assert loaded(tmp_path) == [("Nord", "Chirurgie")] * 3


@pytest.mark.parametrize("label", ["Total", "H7 TOTAL", "Summe"])
def test_a_dated_total_is_no_patient_however_late_the_first_one_comes(rejected, label):
    rows = "H7,2020-01-03,a note of some length,3\n"
    text = f"mrn,at,note,days\n{rows * 2000}{label},2020-01-03,,6000\n{rows * 30}"
    assert rejected(text) == {2002: Reason.SUBTOTAL}


@pytest.mark.parametrize("rows", [3, 2000])
@pytest.mark.parametrize(
    ("first", "row", "second"),
    [
        ("mrn,days,ward", "A1,3,The ward on the north side of the yard", "ward,mrn,days"),
        ("mrn,days,ward", "A1,3,The ward on the north side of the yard", "days,mrn,unit"),
        ("mrn,at,days,ward", "A1,2020-01-03,3,The ward on the north side", "days,seen,mrn,ward"),
        ("site,ward", "Larkfield,The ward on the north side of the yard", "ward,site"),
    ],
)
def test_a_second_header_is_refused_with_or_without_a_column_of_dates(rejected, rows, first, row, second):
    with pytest.raises(SutureError, match=f"line {rows + 2}: a second header starts here"):
        rejected("\n".join([first, *[row] * rows, second, *[row] * 30]))


def test_a_lone_total_far_down_is_known_by_its_size_and_a_late_category_is_data(rejected):
    beds = [n * 7 % 90 for n in range(2500)]
    above = "ward,beds\n" + "".join(f"{'North' if n % 3 else 'South'},{n}\n" for n in beds)
    assert rejected(f"{above}Total,{sum(beds)}\nWest,4\nWest,9\n") == {2502: Reason.SUBTOTAL}
    assert rejected(above + "".join(f"Total,{100 + n}\n" for n in range(30))) == {}
