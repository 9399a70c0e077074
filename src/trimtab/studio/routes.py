"""Which address shows what."""

from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, HTTPException, Query
from fastapi.responses import FileResponse
from nicegui import app, ui

from trimtab.core.errors import InputError
from trimtab.studio.draft import Draft
from trimtab.studio.pages import chat, compare, export, machine, recipe, run, runs, samples
from trimtab.studio.run_index import Shelf
from trimtab.studio.state import Studio
from trimtab.studio.views.frame import LOGO
from trimtab.studio.worker import end_workers

_IMAGE_TYPES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp", ".gif": "gif"}


def application(shelf: Shelf, draft: Draft) -> FastAPI:
    studio = Studio(shelf, draft)
    _add_pages(studio)

    @app.get("/image")
    def image(run: str, path: str) -> FileResponse:
        try:
            file = shelf.inside(shelf.folder(run) / path)
        except InputError:
            raise HTTPException(404) from None
        if file.suffix not in _IMAGE_TYPES or not file.is_file():
            raise HTTPException(404)
        return FileResponse(file, media_type=f"image/{_IMAGE_TYPES[file.suffix]}")

    app.on_shutdown(end_workers)
    ui.add_css(Path(__file__).with_name("studio.css"), shared=True)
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


def _add_pages(studio: Studio) -> None:
    @ui.page("/")
    def _runs() -> None:
        runs.RunsPage(studio)

    @ui.page("/machine")
    def _machine() -> None:
        machine.MachinePage(studio)

    @ui.page("/recipe")
    def _recipe() -> None:
        recipe.RecipePage(studio)

    @ui.page("/run")
    def _run(name: Annotated[str, Query(alias="run")] = "") -> None:
        run.show(studio, name)

    @ui.page("/compare")
    def _compare(run: Annotated[list[str] | None, Query()] = None) -> None:
        compare.show(studio, run or [])

    @ui.page("/samples")
    def _samples(run: str = "") -> None:
        samples.show(studio, run)

    @ui.page("/export")
    def _export(run: str = "") -> None:
        export.show(studio, run)

    @ui.page("/chat")
    def _chat(run: str = "") -> None:
        chat.show(studio, run)
