"""The dashboard's pages and its JSON API."""

from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from tokenbook.web.books import Shelf
from tokenbook.web.failures import explain_failures
from tokenbook.web.pages import (
    bills,
    budgets,
    call,
    calls,
    explore,
    insights,
    overview,
    prices,
    sessions,
)
from tokenbook.web.schemas import Problem

_PAGES = (overview, explore, calls, sessions, call, bills, budgets, insights, prices)
_DESCRIPTION = "What the dashboard shows. Amounts are decimal strings, and null where not known."


def create_app(home: Path) -> FastAPI:
    app = FastAPI(
        title="tokenbook",
        version=version("tokenbook"),
        description=_DESCRIPTION,
        openapi_url="/api/openapi.json",
        # These viewers load their scripts from another site.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        responses={"default": {"model": Problem, "description": "What went wrong"}},
    )
    app.state.shelf = Shelf(home)
    explain_failures(app)
    for page in _PAGES:
        app.include_router(page.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    return app
