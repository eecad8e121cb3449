"""A failure as a page, or under /api as JSON, that names its cause."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tokenbook.model.errors import InputError, TokenbookError
from tokenbook.web.rendering import frame, templates

_HEADINGS = {400: "This cannot be shown", 404: "Not found", 503: "The books cannot be opened"}


def explain_failures(app: FastAPI) -> None:
    for kind in (TokenbookError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _respond)


def _respond(request: Request, error: Exception) -> Response:
    status, message, headers = 400 if isinstance(error, InputError) else 503, str(error), None
    if isinstance(error, RequestValidationError):
        status, message = 400, _first_fault(error)
    elif isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    if request.url.path.startswith("/api/"):
        return JSONResponse({"error": message}, status, headers)
    context = {"heading": _HEADINGS.get(status, "Refused"), "message": message, "status": status}
    return templates.TemplateResponse(
        request, "failure.html", frame(request) | context, status, headers
    )


def _first_fault(error: RequestValidationError) -> str:
    fault = error.errors()[0]
    name = fault["loc"][-1]
    if fault["type"] == "extra_forbidden":
        return f"There is no parameter {name!r} here. A filter is written like where=feature=chat."
    return f"{name}: {fault['msg']}."
