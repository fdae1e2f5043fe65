"""The text editor. Its text lives in the browser, and is opened and saved by plain HTTP requests.

So a save needs no live connection to the page, is answered only once the file is written, and can be large.
"""

import asyncio
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from nicegui import ui
from nicegui.elements import codemirror  # noqa: F401 - importing it serves the library that editor.js imports

from suture.web.actions.files import ChangedOnDiskError, EditedFile, open_file, save_file
from suture.web.parts import plain_prose, problems_in

_LANGUAGES = {".sql": "SQL", ".py": "Python", ".json": "JSON", ".md": "Markdown"}


class Editor(ui.element, component="editor.js"):
    """Its events are `preview`, `cancel`, `validate` and `resume`. Its children are shown below the text."""

    def __init__(self, folder: Path, file: str, *, marked_line: int = 0, can_resume: bool = False) -> None:
        super().__init__()
        self.props.update(
            file=file,
            language=_LANGUAGES.get(Path(file).suffix.lower(), "YAML"),
            # Another pipeline's workbench may have had the same port, and so the same storage in the browser.
            folder=sha256(bytes(folder)).hexdigest()[:16],
            line=marked_line,
            resumable=can_resume,
        )

    def offer(self, completions: list[dict[str, str]]) -> None:
        self.props["completions"] = completions

    def show_previewing(self, is_previewing: bool) -> None:
        self.props["previewing"] = is_previewing


def file_routes(folder: Callable[[], Path]) -> APIRouter:
    """The requests with which the editor opens and saves a file. `folder` gives the pipeline's folder."""
    routes = APIRouter()

    @routes.get("/file")
    async def read(file: str) -> dict[str, Any]:
        return await _answer(lambda: open_file(folder(), file)._asdict())

    @routes.put("/file")
    async def write(request: Request, file: str, fingerprint: str = "", overwrite: bool = False) -> dict[str, Any]:
        content, opened = await request.body(), EditedFile(file, "", fingerprint or None)
        return await _answer(
            lambda: {"fingerprint": save_file(folder(), opened, content.decode(), overwrite=overwrite).fingerprint}
        )

    return routes


async def _answer(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return await asyncio.to_thread(work)
    except Exception as error:
        words = " ".join(plain_prose(problem._replace(file=None)) for problem in problems_in(error))
        return {"error": words, "isConflict": isinstance(error, ChangedOnDiskError)}
