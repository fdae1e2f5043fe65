"""One mistyped cell must not decide the order of day and month, or the decimal mark, for a large column."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl import Workbook
from rules.harness import MEASUREMENTS, measurement, rules

MONTHS = [(year, month) for year in range(1990, 2021) for month in range(1, 13)]
FIRSTS = [f"{month:02}/01/{year}" for year, month in MONTHS]
GRAMS = [f"3,{n}" for n in range(100, 401)]
THOUSANDTHS = [f"1.{n}" for n in range(100, 401)]
TWO_NUMBERS = rules(measurement=[measurement(range_high="other")])


def labs(separator=";", **columns):
    rows = max(map(len, columns.values()))
    columns = {"id": ["P1"] * rows, "seen": ["2021-01-01"] * rows, "kg": ["1"] * rows} | columns
    lines = zip(*([name, *cells, *[""] * (rows - len(cells))] for name, cells in columns.items()), strict=True)
    return "".join(separator.join(f'"{cell}"' for cell in line) + "\n" for line in lines)


@pytest.mark.parametrize("slips", [1, 3, 40])
def test_stray_dates_settle_nothing_and_the_option_rejects_them(convert, slips):
    table = labs(seen=[*FIRSTS, *["21/01/2020"] * slips])
    said = convert.refused(MEASUREMENTS, labs=table)
    assert "line 374, column seen" in said and "--date-order mdy" in said and "21/01" not in said
    output = convert(MEASUREMENTS, "--date-order", "mdy", labs=table)
    assert output.pick("measurement", "measurement_date") == [f"{year}-{month:02}-01" for year, month in MONTHS]
    assert output.rejects == [("labs", 374 + n, "seen", "not a valid date") for n in range(slips)]


@pytest.mark.parametrize("other", [[*FIRSTS[:-1], "21/01/2020"], [*[""] * 371, "21/01/2020"]], ids=["full", "sparse"])
def test_a_stray_date_in_another_column_settles_nothing(convert, other):
    ruleset = rules(measurement=[measurement(), measurement(measurement_datetime="other")])
    said = convert.refused(ruleset, labs=labs(seen=FIRSTS, other=other))
    assert "line 373, column seen" in said and "of column other" in said


def test_a_stray_date_in_an_unused_column_does_not_settle_a_short_one(convert):
    table = labs(seen=["02/01/2020"], other=[*FIRSTS, "21/01/2020"])
    assert "day first or month first" in convert.refused(MEASUREMENTS, labs=table)


def test_a_stray_date_does_not_settle_two_digit_years(convert):
    table = labs(seen=[*(day[:6] + day[8:] for day in FIRSTS), "21/01/2020"])
    assert "--date-order" in convert.refused(MEASUREMENTS, "--two-digit-years-from", "1930", labs=table)
    output = convert(MEASUREMENTS, "--two-digit-years-from", "1930", "--date-order", "mdy", labs=table)
    assert output.pick("measurement", "measurement_date")[1] == "1990-02-01"


def test_honest_columns_settle_themselves_and_their_neighbours(convert):
    days = [f"{day:02}/03/2021" for day in range(1, 14)]
    output = convert(MEASUREMENTS, labs=labs(seen=days))
    assert output.pick("measurement", "measurement_date") == [f"2021-03-{day:02}" for day in range(1, 14)]
    output = convert(MEASUREMENTS, labs=labs(seen=FIRSTS, other=[f"03/{n % 28 + 1}/2021" for n in range(372)]))
    assert output.pick("measurement", "measurement_date")[1] == "1990-02-01"


def test_one_date_in_a_short_column_does_not_overrule_the_option(convert):
    table = labs(seen=[*FIRSTS[:12], "21/01/2020"])
    said = convert.refused(MEASUREMENTS, "--date-order", "mdy", labs=table)
    assert "line 14, column seen" in said and "contradict the order given (mdy)" in said
    assert (
        convert(MEASUREMENTS, "--date-order", "labs.seen=mdy").pick("measurement", "measurement_date")[1]
        == "1990-02-01"
    )


def test_a_sheets_number_is_not_made_thousands_by_text_with_a_decimal_comma(convert):
    convert.inputs.mkdir()
    book = Workbook()
    for row in (["id", "seen", "kg", "other"], ["P1", "2021-01-01", 1.234, "2,5"]):
        book.active.append(row)
    book.save(convert.inputs / "labs.xlsx")
    assert "column kg: its points may mark decimals or thousands" in convert.refused(TWO_NUMBERS)


def test_mixed_orders_name_the_first_line_of_the_rarer(convert):
    said = convert.refused(MEASUREMENTS, labs=labs(seen=["01/21/2020", "01/22/2020", "23/01/2020"]))
    assert "line 4, column seen" in said and "labs.seen=mdy" in said


@pytest.mark.parametrize(
    ("cells", "slip", "separator"),
    [(GRAMS, "3,45", ","), (GRAMS, "3.45", ","), (THOUSANDTHS, "1,45", ","), (THOUSANDTHS, "1.45", ";")],
    ids=["comma", "point", "comma among points", "point among points"],
)
def test_a_stray_number_settles_nothing(convert, cells, slip, separator):
    said = convert.refused(MEASUREMENTS, labs=labs(separator, kg=[*cells, slip]))
    assert "line 303, column kg" in said and "--decimal-mark point" in said
    output = convert(MEASUREMENTS, "--decimal-mark", "point")
    assert output.pick("measurement", "value_as_number")[:301] == [cell.replace(",", "") for cell in cells]


@pytest.mark.parametrize(("mark", "slip"), [(",", "3,45"), (",", "3.45"), (".", "3,45")])
def test_a_stray_number_settles_nothing_on_however_many_rows_it_is(convert, mark, slip):
    cells = [f"3{mark}{n}" for n in range(100, 300)]
    said = convert.refused(MEASUREMENTS, labs=labs(kg=cells + [slip] * 250))
    assert "line 202, column kg" in said and "Only 250 cells show which" in said


@pytest.mark.parametrize(("mark", "first"), [(",", "3.100"), (".", "3100")])
def test_enough_different_numbers_settle_the_mark(convert, mark, first):
    cells = [f"3,{n}" for n in range(100, 300)] + [f"{n}{mark}5" for n in range(10)]
    assert convert(MEASUREMENTS, labs=labs(kg=cells)).pick("measurement", "value_as_number")[0] == first


def test_another_column_lends_its_decimal_mark_only_if_enough_cells_show_it(convert):
    said = convert.refused(TWO_NUMBERS, labs=labs(kg=GRAMS, other=["4", "3,45"]))
    assert "line 3, column kg" in said and "of column other" in said
    output = convert(TWO_NUMBERS, labs=labs(kg=GRAMS, other=["3,45"] * 301))
    assert output.pick("measurement", "value_as_number")[0] == "3.100"


@pytest.mark.parametrize(
    ("separator", "other"), [(",", []), (",", ["1,2"] * 301), ("\t", []), ("|", []), (";", ["70.5"] * 301)]
)
def test_three_decimals_read(convert, separator, other):
    output = convert(MEASUREMENTS, labs=labs(separator, kg=THOUSANDTHS, other=other))
    assert output.pick("measurement", "value_as_number") == THOUSANDTHS


@pytest.mark.parametrize(("separator", "other"), [(";", []), ("\t", ["70,5"] * 301)])
def test_three_digits_after_a_point_are_refused_where_commas_may_be_decimal(convert, separator, other):
    said = convert.refused(MEASUREMENTS, labs=labs(separator, kg=THOUSANDTHS, other=other))
    assert "its points may mark decimals or thousands" in said
    assert convert(MEASUREMENTS, "--decimal-mark", "comma").pick("measurement", "value_as_number")[0] == "1100"


def test_a_typed_number_keeps_its_point_beside_text_with_decimal_commas(convert):
    convert.inputs.mkdir()
    table = pa.table({"id": ["P1"], "seen": ["2021-01-01"], "kg": [1.234], "other": ["2,5"]})
    pq.write_table(table, convert.inputs / "labs.parquet")
    assert convert(TWO_NUMBERS).pick("measurement", "value_as_number", "range_high") == [("1.234", "2.5")]


@pytest.mark.parametrize("kind", ["xlsx", "parquet"])
def test_a_stored_number_keeps_its_value_when_the_decimal_mark_is_a_comma(convert, kind):
    convert.inputs.mkdir()
    if kind == "xlsx":
        book = Workbook()
        book.active.append(["id", "seen", "kg"])
        for kg in (1.234, 1.2, 1234.5, 1234, "2,5", "1.234"):
            book.active.append(["P1", "2021-01-01", kg])
        for address, shown_as in {"C3": "0.000", "C4": "#,##0.000", "C5": "#,##0"}.items():
            book.active[address].number_format = shown_as
        book.save(convert.inputs / "labs.xlsx")
    else:
        pq.write_table(pa.table({"id": ["P1"], "seen": ["2021-01-01"], "kg": [1.234]}), convert.inputs / "labs.parquet")
    numbers = convert(MEASUREMENTS, "--decimal-mark", "comma").pick("measurement", "value_as_number")
    assert list(map(float, numbers)) == ([1.234, 1.2, 1234.5, 1234, 2.5, 1234] if kind == "xlsx" else [1.234])
