"""Assembles the FastAPI app: its routes, its error responses and its OpenAPI document."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from tokenbook.config.home import DEFAULT_PROXY_URL
from tokenbook.keys.roles import Principal
from tokenbook.model.errors import Conflict, InputError, NotFound, TokenbookError
from tokenbook.services.context import SettingsCache
from tokenbook.web import actions, admin, admin_pages, api, month_pages, pages  # noqa: F401 (routes)
from tokenbook.web.access import authorize, find_principal, shown_fault
from tokenbook.web.rendering import base_values, templates

_DESCRIPTION = "Pages' data and the admin API. Amounts are decimal strings, or null if unknown."
_HEADINGS = {
    400: "Invalid request",
    403: "Not allowed",
    404: "Not found",
    503: "The ledger cannot be opened",
}
_ERRORS = {
    "400": "A parameter or the body is invalid. Nothing was changed.",
    "401": "The key is missing, unknown, expired or revoked.",
    "403": "The key's role does not allow this.",
    "404": "There is no such object.",
    "409": "tokenbook.toml defines the object, or its state does not allow this change.",
    "413": "The body is too large.",
    "503": "The ledger or the settings cannot be used now. The request can be sent again.",
}
_SEND = ("put", "post")
_BEARER = {"type": "http", "scheme": "bearer", "description": "From `keys create NAME --role`."}


class ApiError(msgspec.Struct):
    """Why a request failed."""

    error: str


class _DashboardApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add the schemas of the result types, which FastAPI cannot generate from msgspec."""
        document = super().openapi()
        types = [ApiError, *api.RESULT_TYPES]
        _, schemas = msgspec.json.schema_components(types, ref_template=api.SCHEMA_REF)
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        document["components"]["securitySchemes"] = {"bearer": _BEARER}
        document["security"] = [{"bearer": []}]
        for path, operations in document["paths"].items():
            for method, operation in operations.items():
                conditional = {"404": "{" in path, "409": method != "get", "413": method in _SEND}
                operation["responses"] |= {
                    status: {"description": meaning, **api.json_content(ApiError)}
                    for status, meaning in _ERRORS.items()
                    if conditional.get(status, True)
                }
        return document


def create_app(
    home: Path, proxy_url: str = DEFAULT_PROXY_URL, anonymous: Principal | None = None
) -> FastAPI:
    """A request that has not signed in acts as `anonymous`, or by default is rejected."""
    app = _DashboardApp(
        title="tokenbook",
        version=version("tokenbook"),
        description=_DESCRIPTION,
        openapi_url="/api/openapi.json",
        # These viewers load their scripts from another site.
        docs_url=None,
        redoc_url=None,
        dependencies=[Depends(authorize)],
        generate_unique_id_function=lambda route: route.name,
        responses={"default": {"description": "An error", **api.json_content(ApiError)}},
    )
    app.state.settings_cache, app.state.proxy_url = SettingsCache(home), proxy_url
    app.state.anonymous, app.state.on_page = anonymous, lambda: None
    for error_type in (TokenbookError, RequestValidationError, HTTPException):
        app.add_exception_handler(error_type, _error_response)
    app.include_router(api.router)
    app.include_router(pages.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    return app


def _error_response(request: Request, error: Exception) -> Response:
    """Name the cause of an error, as JSON under /api and as a page elsewhere."""
    status, message, headers = 503, str(error), None
    if isinstance(error, InputError):
        status = 404 if isinstance(error, NotFound) else 409 if isinstance(error, Conflict) else 400
    elif isinstance(error, RequestValidationError):
        status, message = 400, _validation_message(error)
    elif isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif status == 503:
        message = shown_fault(request, error)
    if request.url.path.startswith("/api/") or not find_principal(request):
        return api.json_response(ApiError(message), status, headers)
    values = {"heading": _HEADINGS.get(status, "Rejected"), "message": message, "status": status}
    values |= base_values(request)
    return templates.TemplateResponse(request, "failure.html", values, status, headers)


def _validation_message(error: RequestValidationError) -> str:
    first = error.errors()[0]
    name = first["loc"][-1]
    if first["type"] == "extra_forbidden":
        return f"There is no parameter {name!r} here. A filter is written like where=feature=chat."
    return f"{name}: {first['msg']}."
