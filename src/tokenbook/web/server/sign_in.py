"""Asks for a dashboard key: people give it to a form, and programs as a bearer token."""

import asyncio
import math
import re
import secrets
from time import monotonic
from typing import TypeVar
from urllib.parse import parse_qsl

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenbook.keys.key import VirtualKey
from tokenbook.keys.store import Keyring
from tokenbook.model.errors import Rejection
from tokenbook.web.rendering import templates
from tokenbook.web.server.guards import STATIC
from tokenbook.web.server.site import Site

SESSION_SECONDS = 24 * 3600
GUESSES, GUESS_SECONDS = 10, 60
MOST_REMEMBERED = 10_000

V = TypeVar("V")


def _remember(table: dict[str, V], name: str, value: V) -> None:
    table.pop(name, None)
    table[name] = value
    if len(table) > MOST_REMEMBERED:
        del table[next(iter(table))]


class SignInSessions:
    def __init__(self) -> None:
        self._by_token: dict[str, tuple[str, float]] = {}

    def begin(self, key_hash: str) -> str:
        token = secrets.token_urlsafe(32)
        _remember(self._by_token, token, (key_hash, monotonic() + SESSION_SECONDS))
        return token

    def key_hash(self, token: str) -> str | None:
        key_hash, ends = self._by_token.get(token, (None, 0))
        return key_hash if key_hash and monotonic() < ends else None

    def end(self, token: str) -> None:
        self._by_token.pop(token, None)


class GuessLimiter:
    def __init__(self) -> None:
        self._wrong_at: dict[str, list[float]] = {}

    def check(self, address: str) -> None:
        """Comes before the key is looked at, or the answer would still tell a right guess."""
        times = self._wrong_at.get(address, [])
        if (
            len(times) == GUESSES
            and (wait := math.ceil(times[0] + GUESS_SECONDS - monotonic())) > 0
        ):
            message = f"too many wrong keys. Try again in {wait} seconds."
            raise Rejection(429, "too_many_guesses", message, wait)

    def note_wrong(self, address: str) -> None:
        times = [*self._wrong_at.get(address, []), monotonic()]
        _remember(self._wrong_at, address, times[-GUESSES:])


SIGN_IN, SIGN_OUT, HEALTH = "/sign-in", "/sign-out", "/healthz"
MAX_FORM_BYTES = 16 * 1024
FORM_SECONDS = 10
_PROXY_HEADERS = (
    "forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip",
)  # fmt: skip
_NO_KEY = "key_required"
# Browsers read //host and /\host as another site, and drop tabs and newlines first.
_is_own_path = re.compile(r"/(?![/\\])[!-~]*").fullmatch


class SignIn:
    def __init__(self, app: ASGIApp, site: Site) -> None:
        self._app, self._keyring = app, Keyring(site.home)
        self._is_always_needed, self._port = site.needs_sign_in, site.port
        self._public_url = site.public_url or ""
        self._sessions, self._guesses = SignInSessions(), GuessLimiter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = await self._answer(Request(scope, receive))
        await answer(scope, receive, send)

    async def _answer(self, request: Request) -> ASGIApp:
        path = request.scope["path"]
        # What a reverse proxy brings to a loopback port can be from anywhere.
        is_needed = self._is_always_needed or any(h in request.headers for h in _PROXY_HEADERS)
        if not is_needed or path == HEALTH or path.startswith(STATIC):
            return self._app
        if (request.method, path) == ("POST", SIGN_IN):
            return await self._sign_in(request)
        if (request.method, path) == ("POST", SIGN_OUT):
            return self._sign_out(request)
        try:
            self._admit(request)
        except Rejection as denial:
            if path.startswith("/api/") or "text/html" not in request.headers.get("accept", ""):
                return JSONResponse({"error": _sentence(denial)}, denial.status, _advice(denial))
            wanted = request.scope["raw_path"] + b"?" + request.scope["query_string"]
            return _form(request, denial, wanted.decode("latin-1").removesuffix("?"))
        return RedirectResponse("/", 303) if path == SIGN_IN else self._app

    def _admit(self, request: Request) -> None:
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if key_hash := self._sessions.key_hash(self._token(request)):
            self._keyring.authenticate_hash(key_hash, "dashboard")
            request.state.signed_in = True
        elif scheme.lower() == "bearer":
            self._check(request, secret)
        else:
            raise Rejection(
                401,
                _NO_KEY,
                "this needs the header `Authorization: Bearer KEY`. "
                "Make a key with `tokenbook keys create NAME --dashboard`.",
            )

    def _check(self, request: Request, secret: str) -> VirtualKey:
        address = request.client.host if request.client else ""
        self._guesses.check(address)
        try:
            return self._keyring.check(secret.strip(), "dashboard")
        except Rejection as denial:
            if denial.status == 401:
                self._guesses.note_wrong(address)
            raise

    async def _sign_in(self, request: Request) -> Response:
        wanted = "/"
        try:
            fields = await _read_form(request)
            wanted = fields.get("next", wanted)
            key = self._check(request, fields.get("key", ""))
        except Rejection as denial:
            return _form(request, denial, wanted)
        self._sessions.end(self._token(request))
        response = RedirectResponse(wanted if _is_own_path(wanted) else "/", 303)
        return self._with_cookie(request, response, self._sessions.begin(key.hash))

    def _sign_out(self, request: Request) -> Response:
        self._sessions.end(self._token(request))
        return self._with_cookie(request, RedirectResponse("/", 303), "")

    def _is_secure(self, request: Request) -> bool:
        return request.scope["scheme"] == "https" or self._public_url.startswith("https:")

    def _cookie_name(self, request: Request) -> str:
        # Every port of a host shares its cookies.
        return f"{'__Host-' * self._is_secure(request)}tokenbook-{self._port}"

    def _token(self, request: Request) -> str:
        return request.cookies.get(self._cookie_name(request), "")

    def _with_cookie(self, request: Request, response: Response, token: str) -> Response:
        response.set_cookie(
            self._cookie_name(request),
            token,
            max_age=SESSION_SECONDS if token else 0,
            secure=self._is_secure(request),
            httponly=True,
            samesite="lax",
        )
        return response


async def _read_form(request: Request) -> dict[str, str]:
    too_large = Rejection(413, "form_too_large", f"the form is over {MAX_FORM_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_FORM_BYTES:
        raise too_large
    body = b""
    try:
        async with asyncio.timeout(FORM_SECONDS):
            async for chunk in request.stream():
                if len(body := body + chunk) > MAX_FORM_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Rejection(408, "form_unfinished", "the form did not arrive whole.") from None
    return dict(parse_qsl(body.decode("latin-1")))


def _form(request: Request, denial: Rejection, wanted: str) -> Response:
    context = {"next": wanted, "problem": None if denial.code == _NO_KEY else _sentence(denial)}
    return templates.TemplateResponse(
        request, "sign_in.html", context, denial.status, _advice(denial)
    )


def _sentence(denial: Rejection) -> str:
    return str(denial)[:1].upper() + str(denial)[1:]


def _advice(denial: Rejection) -> dict[str, str]:
    if denial.retry_seconds:
        return {"retry-after": str(denial.retry_seconds)}
    return {"www-authenticate": 'Bearer realm="tokenbook"'} if denial.status == 401 else {}
