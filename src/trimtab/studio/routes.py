"""The studio's web application: which URL shows which page."""

from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import FileResponse, RedirectResponse, Response
from nicegui import app, ui

from trimtab.core.errors import InputError
from trimtab.studio.auth import STORE_TOKEN_SCRIPT
from trimtab.studio.pages.before_after import show_before_after
from trimtab.studio.pages.chat import show_chat
from trimtab.studio.pages.compare import show_comparison
from trimtab.studio.pages.export import show_export
from trimtab.studio.pages.machine import MachinePage
from trimtab.studio.pages.new import NewRecipePage
from trimtab.studio.pages.recipe import RecipePage
from trimtab.studio.pages.run import show_run
from trimtab.studio.pages.runs import RunsPage
from trimtab.studio.pages.samples import show_samples
from trimtab.studio.pages.sweep import show_sweep
from trimtab.studio.state import Studio
from trimtab.studio.views.frame import LOGO
from trimtab.studio.worker import kill_task_workers

_IMAGE_TYPES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp", ".gif": "gif"}


def create_app(studio: Studio) -> FastAPI:
    _add_routes(studio)
    app.on_shutdown(kill_task_workers)
    ui.add_css(Path(__file__).with_name("studio.css"), shared=True)
    ui.add_head_html(STORE_TOKEN_SCRIPT, shared=True)
    outer = FastAPI(openapi_url=None)
    ui.run_with(
        outer,
        favicon=LOGO,
        dark=None,
        language="en-US",
        tailwind=False,
        binding_refresh_interval=None,
        reconnect_timeout=20,
        gzip_middleware_factory=None,
        show_welcome_message=False,
    )
    return outer


def _add_routes(studio: Studio) -> None:
    @ui.page("/")
    def _runs(request: Request) -> Response | None:
        is_by_link = "token" in request.query_params
        if is_by_link and studio.opens_on_new_page and not studio.runs.names():
            studio.opens_on_new_page = False
            return RedirectResponse(f"{request.scope['root_path']}/new")
        RunsPage(studio)
        return None

    @ui.page("/machine")
    def _machine() -> None:
        MachinePage(studio)

    @ui.page("/new")
    def _new() -> None:
        NewRecipePage(studio)

    @ui.page("/recipe")
    def _recipe() -> None:
        RecipePage(studio)

    @ui.page("/run")
    def _run(run: str = "") -> None:
        show_run(studio, run)

    @ui.page("/compare")
    def _compare(run: Annotated[list[str] | None, Query()] = None) -> None:
        show_comparison(studio.runs, run or [])

    @ui.page("/sweep")
    def _sweep(sweep: str = "") -> None:
        show_sweep(studio.runs, sweep)

    @ui.page("/samples")
    def _samples(request: Request) -> None:
        show_samples(studio, request.query_params)

    @ui.page("/before-after")
    def _before_after(request: Request) -> None:
        show_before_after(studio, request.query_params)

    @ui.page("/export")
    def _export(run: str = "") -> None:
        show_export(studio, run)

    @ui.page("/chat")
    def _chat(run: str = "") -> None:
        show_chat(studio, run)

    @app.get("/image")
    def _image(run: str, path: str) -> FileResponse:
        try:
            file = studio.runs.file(run, path)
        except InputError:
            raise HTTPException(404) from None
        if file.suffix not in _IMAGE_TYPES or not file.is_file():
            raise HTTPException(404)
        return FileResponse(file, media_type=f"image/{_IMAGE_TYPES[file.suffix]}")
