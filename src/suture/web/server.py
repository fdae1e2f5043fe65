"""Serves the workbench for one pipeline's folder, on 127.0.0.1 only."""

import os
import secrets
import signal
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from threading import current_thread, main_thread

import pyarrow as pa
import uvicorn
from fastapi import FastAPI, Request
from nicegui import app, ui

import suture.core.pages
from suture.core.errors import Problem, SutureError
from suture.core.limits import memory_for_children
from suture.pipeline.bindings import Binding
from suture.pipeline.folder import PIPELINE_FILE
from suture.web import concepts, lineage, overview, pipeline, quality, results, schemas, scripts, share
from suture.web.address import Address
from suture.web.editor import file_routes
from suture.web.guard import RequestGuard
from suture.web.parts import Panel, box, empty, text
from suture.web.rows.query import close_all
from suture.web.starting import StartScreen

Page = Callable[[Path, Mapping[str, str]], object]
PAGES: dict[str, tuple[str, Page]] = {
    "Overview": ("home", overview.page),
    "Pipeline": ("account_tree", pipeline.PipelinePage),
    "Scripts": ("code", scripts.page),
    "Schemas": ("table_chart", schemas.page),
    "Concepts": ("translate", concepts.ConceptsPage),
    "Quality": ("fact_check", quality.page),
    "Lineage": ("share", lineage.page),
    "Results": ("dataset", results.page),
    "Share": ("send", share.page),
}
_ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16"><path d="M0 1h7v14H0z" fill="#1f6fb2"/>'
    '<path d="M9 1h7v14H9z" fill="#0f7b6c"/><path d="M4 5h8M4 8h8M4 11h8" stroke="#fff"/></svg>'
)


def _address(title: str) -> str:
    return "/" if title == "Overview" else f"/{title.lower()}"


@dataclass
class _Served:
    """The pipeline's folder. Only the start screen changes it, so no page is then open on a pipeline."""

    folder: Path

    def move_to(self, folder: Path) -> None:
        self.folder = folder


def _add_page(served: _Served, title: str, page: Page) -> None:
    @ui.page(_address(title), title=f"{title} · Suture")
    def show(request: Request) -> None:
        here, folder = Address(request.query_params), served.folder
        ui.link("Skip to the page", "#page").classes("skip")
        with ui.element("nav"):
            text("Suture", "brand")
            text(folder.name, "quiet folder").props["title"] = str(folder)
            for name, (icon, _) in PAGES.items():
                with ui.link(target=here.link(_address(name))).props("aria-current=page" * (name == title)):
                    ui.icon(f"o_{icon}")
                    text(name)
        with box("page"):
            ui.link_target("page").props("tabindex=-1")
            text(title, tag="h1")
            with Panel().showing_errors():
                if (folder / PIPELINE_FILE).is_file():
                    page(folder, request.query_params)
                elif title == "Overview":
                    StartScreen(folder, served.move_to)
                else:
                    empty("There is no pipeline in this folder yet.", "Start one", "/")


def _application(folder: Path) -> FastAPI:
    # The shared sheet comes first, so that a page's own sheet can override it.
    sheets = sorted(Path(__file__).parent.rglob("*.css"), key=lambda sheet: (sheet.name != "style.css", sheet))
    for sheet in (Path(suture.core.pages.__file__).with_name("style.css"), *sheets):
        ui.add_head_html(f"<style>{sheet.read_text('utf-8')}</style>", shared=True)
    app.colors(primary="var(--source)", secondary="var(--target)", negative="var(--bad)", positive="var(--good)")
    ui.button.default_props("unelevated no-caps")
    for field in (ui.input, ui.select):
        field.default_props("outlined dense")
    served = _Served(folder)
    for title, (_, page) in PAGES.items():
        _add_page(served, title, page)
    app.on_shutdown(close_all)
    outer = FastAPI(openapi_url=None)
    outer.include_router(file_routes(lambda: served.folder))
    # Keep a page's state for a while after its browser disconnects, so that a short break does not reload it.
    ui.run_with(outer, favicon=_ICON, language="en-US", tailwind=False, show_welcome_message=False,
                reconnect_timeout=30, gzip_middleware_factory=None)  # fmt: skip
    return outer


def _stop_cleanly_on_hang_up() -> None:
    """Makes a closed terminal shut the server down, which deletes its scratch files, where it would just kill it."""
    hang_up = getattr(signal, "SIGHUP", None)
    if hang_up and current_thread() is main_thread() and signal.getsignal(hang_up) == signal.SIG_DFL:
        signal.signal(hang_up, lambda *_: signal.raise_signal(signal.SIGTERM))


def serve_workbench(
    folder: str | PathLike[str] = ".",
    port: int = 0,
    announce: Callable[[str], None] = print,
    *,
    source: Binding = None,
    target: Binding = None,
    vocab: Binding = None,
    spark: str | None = None,
) -> None:
    """Serves until interrupted, and passes `announce` the address with its token. Call it only once per process."""
    path = Path(folder).absolute()
    path = (path.parent if path.name == PIPELINE_FILE else path).resolve()
    if not path.is_dir():
        advice = "Give a pipeline's folder, or an empty one."
        raise SutureError(Problem("there is no such folder", str(path), advice=advice))
    # Every page finds its bindings in the environment, and so does each run that the workbench starts.
    for name, binding in {"source": source, "target": target, "vocab": vocab, "spark": spark}.items():
        if binding:
            os.environ[f"SUTURE_{name.upper()}"] = os.fspath(binding)
    os.environ.update(memory_for_children())
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError:
        advice = "Choose another, or leave out --port to take any that is free."
        raise SutureError(Problem(f"port {port} cannot be used", advice=advice)) from None
    with listener, suppress(KeyboardInterrupt):
        token, port = secrets.token_urlsafe(32), listener.getsockname()[1]
        guarded = RequestGuard(_application(path), token, port)
        # No access log, because it would contain the token.
        config = uvicorn.Config(
            guarded, log_level="error", access_log=False, proxy_headers=False, timeout_graceful_shutdown=2
        )
        # Arrow imports pandas, if it is installed, when it first makes an array. No page should wait for that.
        pa.array([])
        _stop_cleanly_on_hang_up()
        announce(f"http://127.0.0.1:{port}/?token={token}")
        uvicorn.Server(config).run([listener])
