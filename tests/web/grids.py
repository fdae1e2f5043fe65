"""Finds the parts of a data grid. `place` is a page, or a locator that has one grid in it."""

from suture.web.rows import View


def rows(place, text=None):
    return place.locator(".data-grid .ag-row", has_text=text)


def cells(place, row=0):
    """The cells of the row at this position. The grid may keep its rows in the page in another order."""
    return place.locator(f".data-grid .ag-row[row-index='{row}'] .ag-cell")


def total(place):
    return place.locator(".grid-total")


def header(place, column):
    return place.locator(".ag-header-cell-text").get_by_text(column, exact=True)


def filter_on(place, column):
    return place.get_by_label(f"{column} Filter Input", exact=True)


def marked(place):
    return place.locator(".ag-cell.marked")


def first_page(rows, **view):
    """Reads the rows that a grid would be given, without a browser."""
    try:
        return rows.page(View(**view), 0, 100)
    finally:
        rows.close()
