"""The dashboard's pages and its JSON API."""

from pathlib import Path

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles


def create_app(home: Path) -> FastAPI:
    app = FastAPI(title="tokenbook", openapi_url="/api/openapi.json", docs_url=None, redoc_url=None)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    return app
