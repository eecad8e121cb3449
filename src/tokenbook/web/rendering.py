"""The templates, in which everything is escaped, and what every page is given."""

from pathlib import Path
from typing import Any

from fastapi import Request, Response
from fastapi.templating import Jinja2Templates
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tokenbook.config.home import DEFAULT_PROXY_URL
from tokenbook.config.settings import Settings
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.errors import InputError, suggest
from tokenbook.providers.registry import setup_lines
from tokenbook.render.money import DisplayCurrency, display_currencies
from tokenbook.render.tables import printable
from tokenbook.web import charts, wording
from tokenbook.web.scope import address, call_address, errors_address, field_name

_CURRENCY_COOKIE = "tokenbook_currency"
_YEAR_SECONDS = 365 * 86_400

_environment = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    extensions=["jinja2.ext.do"],
)
_environment.globals |= {
    "words": wording,
    "charts": charts,
    "periods": PERIOD_DIMENSIONS,
    "exact": wording.exact,
    "call_address": call_address,
    "field_name": field_name,
    "errors_address": errors_address,
}
_environment.filters |= {"printable": printable, "with_code": wording.with_code}
templates = Jinja2Templates(env=_environment)


class Here:
    """The address of the page that is shown, and others like it."""

    def __init__(self, request: Request) -> None:
        self.path, self.parameters = request.url.path, request.query_params.multi_items()

    def kept(self, *dropped: str) -> list[tuple[str, str]]:
        # A place in the log means nothing once the question has changed.
        return [pair for pair in self.parameters if pair[0] not in (*dropped, "before")]

    def changed(self, path: str | None = None, **values: object) -> str:
        return address(path or self.path, [*self.kept(*values), *values.items()])

    def conditions(self) -> dict[str, list[str]]:
        """The values that `where` gives for each field, or for each field and `!`."""
        found: dict[str, list[str]] = {}
        for name, _, value in (text.partition("=") for key, text in self.kept() if key == "where"):
            found.setdefault(name, []).append(value)
        return found

    def without(self, name: str) -> str:
        """With none of the conditions that begin so."""
        kept = [(k, v) for k, v in self.kept() if not (k == "where" and v.startswith(f"{name}="))]
        return address(self.path, kept)


def _offered(request: Request) -> dict[str, DisplayCurrency]:
    prices = request.app.state.shelf.prices
    return display_currencies((prices.settings if prices else Settings()).dashboard)


def currency_of(request: Request) -> DisplayCurrency:
    """The one in the address, or else the last one that this browser chose."""
    offered, named = _offered(request), request.query_params.get("currency")
    if named and named not in offered:
        raise InputError(f"[dashboard] has no rate for {named!r}. {suggest(named, offered)}")
    return offered.get(named or request.cookies.get(_CURRENCY_COOKIE, ""), DisplayCurrency())


def frame(request: Request) -> dict[str, Any]:
    """What base.html needs."""
    return {
        "here": Here(request),
        "section": None,
        "api": None,
        "money": DisplayCurrency(),
        "currencies": _offered(request),
        "settings_fault": request.app.state.shelf.fault,
    }


def render(request: Request, name: str, /, **values: Any) -> Response:
    money, here = currency_of(request), Here(request)
    twin = "/api/overview" if here.path == "/" else f"/api{here.path}"
    page = {"section": name, "money": money, "api": address(twin, here.parameters)}
    context = frame(request) | page | _setup(request) | values
    response = templates.TemplateResponse(request, f"{name}.html", context)
    if request.query_params.get("currency"):
        response.set_cookie(_CURRENCY_COOKIE, money.code, _YEAR_SECONDS, httponly=True)
    return response


def _setup(request: Request) -> dict[str, Any]:
    proxy_url = getattr(request.app.state, "proxy_url", DEFAULT_PROXY_URL)
    return {
        "proxy_settings": setup_lines(proxy_url),
        "track_line": "import tokenbook; tokenbook.track()",
    }
