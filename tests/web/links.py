"""Follows each number of the workbench that opens onto rows, and notes how many rows it opened onto."""

from typing import NamedTuple

from playwright.sync_api import expect
from web.grids import total

from benchmarks.browser import visit


class Opened(NamedTuple):
    where: str
    number: float
    rows: int
    """The total of the grid that opened, or of all the tables' grids if the number is their sum."""
    says: str
    """The text above the grid."""


def number_in(text):
    return abs(float(text.split()[0].replace(",", "")))


def settle(page):
    page.wait_for_function("!document.querySelector('.loading, [aria-busy=true]')")


class Walk:
    def __init__(self, page, most_rows=50):
        """`most_rows` is how many rows of each grid to follow."""
        self._page, self._most_rows, self.opened = page, most_rows, []

    def everything(self):
        for part in (self.overview, self.steps, self.ledger, self.statistics, self.concepts, self.checks):
            part()
        return self.opened

    def overview(self):
        visit(self._page, "/")
        self._follow(".ledger a.choice, .published a.choice", "link => link")

    def steps(self):
        visit(self._page, "/pipeline")
        expect(self._page.locator(".step .figures .tag").first).to_be_visible()
        names = self._page.locator("[data-step]").evaluate_all("all => all.map((each) => each.dataset.step)")
        for step in names:
            visit(self._page, f"/pipeline?step={step}")
            expect(self._page.locator(".step-ledger h3")).to_be_visible()
            self._follow(".ledger-line .lines > a", "link => link.closest('.ledger-line')")

    def ledger(self):
        visit(self._page, "/quality")
        for card in self._page.locator(".counts .count").all():
            self._click(card, card.text_content(), is_sum=True)
        self._cells(".page")

    def statistics(self):
        self._tab("Statistics", "Compare source and target")
        self._cells(".comparison")

    def concepts(self):
        self._tab("Concepts", "Compare source and target")
        self._cells(".page")

    def checks(self):
        self._tab("Checks", "Run the checks")
        self._cells(".page")

    def _tab(self, tab, action):
        visit(self._page, f"/quality?tab={tab}")
        if self._page.get_by_text("There is no result").is_visible():
            self._page.get_by_role("button", name=action).click()
        expect(self._page.locator(".ag-cell.link").first).to_be_visible()
        settle(self._page)

    def _follow(self, links, line):
        """`line` is JavaScript for the element that has a link's number."""
        read = f"""all => all.map((link) => {{
            const line = ({line})(link);
            return [link.href, line.innerText, line.querySelector(".number").innerText];
        }})"""
        for address, words, number in self._page.locator(links).evaluate_all(read):
            visit(self._page, address)
            is_dialog = "/quality" in address
            place = self._page.get_by_role("dialog") if is_dialog else self._page.locator(".page")
            self._note(words, number, place, is_sum=is_dialog)

    def _cells(self, within):
        for grid in self._page.locator(f"{within} .data-grid").all():
            expect(grid.locator(".ag-cell").first).not_to_be_empty()
            for row in grid.locator(".ag-row").all()[: self._most_rows]:
                for cell in row.locator(".ag-cell.link").all():
                    column = grid.locator(f".ag-header-cell[col-id='{cell.get_attribute('col-id')}']").first
                    self._click(cell, f"{column.inner_text()}: {row.inner_text()}")

    def _click(self, element, words, is_sum=False):
        number, window = element.inner_text(), self._page.get_by_role("dialog")
        element.click()
        self._note(words, number, window, is_sum)
        window.get_by_role("button", name="Close").click()
        expect(self._page.locator(".dialog")).to_have_count(0)

    def _note(self, words, number, place, is_sum):
        def rows():
            expect(total(place).or_(place.get_by_role("alert")).first).to_be_visible()
            settle(self._page)
            assert not place.get_by_role("alert").all_inner_texts(), words
            return int(number_in(total(place).inner_text()))

        found = rows()
        says = " ".join(place.locator(".quiet, .note").all_inner_texts())
        for other in place.locator(".choices button").all()[1:] if is_sum else ():
            earlier = place.locator(".data-grid").element_handle()
            other.click()
            earlier.wait_for_element_state("hidden")
            found += rows()
        self.opened.append(Opened(" ".join(words.split()), number_in(number), found, says))
