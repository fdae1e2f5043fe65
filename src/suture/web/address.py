"""The page's address, which holds its tab, filters and selection, so that reload, Back and links work.

A page draws itself from `address()`, and records there each choice that the user makes. Back loads the page again.

    table = address().get("table", "person")
    ui.select(tables, value=table, on_change=lambda event: address().go(table=event.value))
"""

from collections.abc import Mapping, Sized
from urllib.parse import urlencode

from nicegui import ui


class Address(ui.element, component="address.js"):
    def __init__(self, query: Mapping[str, str]) -> None:
        super().__init__()
        self._values = dict(query)
        self.props.update(query=urlencode(self._values), visits=0)
        self.client.storage["address"] = self

    def get(self, name: str, default: str = "") -> str:
        return self._values.get(name, default)

    def position(self, name: str, items: Sized) -> int | None:
        """Returns the position that the address holds under this name, if the items have it."""
        return next((position for position in range(len(items)) if str(position) == self.get(name)), None)

    def here(self, **changes: object) -> str:
        """Returns a link to this page with these changes."""
        return link_to(self.client.request.url.path, **self._values | changes)

    def link(self, path: str, **values: object) -> str:
        """Returns a link to a page that shows the same target as this one, which may be a sample's."""
        return link_to(path, **values, sample=self._values.get("sample"))

    def set(self, **changes: object) -> None:
        """Changes the address in place, as for a filter. None or empty text removes a name."""
        values = self._values | {name: "" if value is None else str(value) for name, value in changes.items()}
        self._values = {name: value for name, value in values.items() if value}
        if not self.is_deleted:
            self.props["query"] = urlencode(self._values)

    def go(self, **changes: object) -> None:
        """Changes the address as a step that Back undoes, as for a tab or a selection."""
        before = self._values
        self.set(**changes)
        if self._values != before:
            self.props["visits"] += 1


def address() -> Address:
    """Returns the address of the page that is being drawn, or whose event is being handled."""
    found: Address = ui.context.client.storage["address"]
    return found


def link_to(path: str, **values: object) -> str:
    """Returns the address of a page with these choices, leaving out those that are None."""
    query = urlencode({name: value for name, value in values.items() if value is not None})
    return f"{path}?{query}" if query else path
