"""Sets up the templates, which escape all text, and the values that every page receives."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from fastapi.templating import Jinja2Templates
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tokenbook.config.settings import Settings, load_zone
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.errors import InputError, count_text, suggest
from tokenbook.providers.registry import setup_lines
from tokenbook.render.money import DisplayCurrency, display_currencies
from tokenbook.render.tables import printable
from tokenbook.services.dashboard.selection import build_url, condition_value, quote_field
from tokenbook.tables.currencies import USD
from tokenbook.web import charts, formatting
from tokenbook.web.access import principal, shown_fault
from tokenbook.web.glossary import CAUSE_TITLES
from tokenbook.web.links import PageUrl, with_currency
from tokenbook.web.measures import MEASURES
from tokenbook.web.parameters import MAX_ROWS
from tokenbook.web.time_plot import time_plot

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
    "fmt": formatting,
    "cause_titles": CAUSE_TITLES,
    "charts": charts,
    "periods": PERIOD_DIMENSIONS,
    "count_text": count_text,
    "condition_value": condition_value,
    "measures": MEASURES,
    "time_plot": time_plot,
    "quote_field": quote_field,
}
_environment.filters |= {"printable": printable, "with_code": formatting.with_code}
templates = Jinja2Templates(env=_environment)


def _settings(request: Request) -> Settings:
    prices = request.app.state.settings_cache.prices
    return prices.settings if prices else Settings()


def page_url(request: Request) -> PageUrl:
    """Return the request's URL. It gains the currency that this browser last chose, if any."""
    # `request.url` would decode the path, which can hold an id with any character.
    url = PageUrl(quote(request.scope["path"]), request.query_params.multi_items())
    remembered = request.cookies.get(_CURRENCY_COOKIE, USD)
    is_offered = remembered in display_currencies(_settings(request).dashboard)
    if url.get("currency") is None and remembered != USD and is_offered:
        url.parameters.append(("currency", remembered))
    return url


def base_values(request: Request) -> dict[str, Any]:
    """Return the values that base.html needs, even for an error page."""
    settings_error, url = request.app.state.settings_cache.error, page_url(request)
    currencies = display_currencies(_settings(request).dashboard)
    return {
        "principal": principal(request),
        "url": url,
        "section": None,
        "api": None,
        "money": currencies.get(url.get("currency") or USD, DisplayCurrency()),
        "currencies": currencies,
        "settings_error": settings_error and shown_fault(request, settings_error),
    }


def render(request: Request, name: str, result: object, **extra: Any) -> Response:
    """Render a page's template with its use case's result."""
    request.app.state.on_page()
    values = base_values(request) | extra
    url, currencies = values["url"], values["currencies"]
    if (code := url.get("currency")) and code not in currencies:
        raise InputError(f"[dashboard] has no rate for {code!r}. {suggest(code, currencies)}")
    api_path = "/api/overview" if url.path == "/" else f"/api{url.path}"
    values |= {
        "result": result,
        "section": name,
        "zone": load_zone(getattr(result, "timezone", _settings(request).timezone)),
        "api": build_url(api_path, url.parameters),
        "max_rows": MAX_ROWS,
        "proxy_settings": setup_lines(request.app.state.proxy_url),
    }
    html = _environment.get_template(f"{name}.html").render(values | extra, request=request)
    response = HTMLResponse(with_currency(html, code) if code else html)
    if code:
        response.set_cookie(_CURRENCY_COOKIE, code, _YEAR_SECONDS, httponly=True)
    return response
