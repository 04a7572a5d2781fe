"""This module logs a browser in to an app.

The token is typed on the API's origin, where no app can see it.
"""

import contextlib
from urllib.parse import parse_qs, urlencode

import msgspec
from cryptography.fernet import InvalidToken
from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from prime.server.service import Service
from prime.store.team_secrets import cipher

COOKIE = "prime-pass"
ENTER = "/.prime/enter"
TICKET_SECONDS = 60
COOKIE_SECONDS = 12 * 3600
_LOGIN = "/login"
_FORM_BYTES = 4096
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"
_PAGE = """<!doctype html><meta charset=utf-8><meta name=viewport content="width=device-width">
<title>Log in to Prime</title>
<style>:root{{color-scheme:light dark}} body{{font:1rem system-ui;max-width:24rem;margin:20vh auto}}
input,button{{font:inherit;padding:.5rem;margin-top:.5rem;width:100%;box-sizing:border-box}}</style>
<h1>Prime</h1><p role=alert>{remark}</p>
<form method=post><label>Your token<input name=token type=password required autofocus></label>
<button>Open the app</button></form>"""


class LoginPasses:
    """A pass is a token encrypted for one place: an app, its ticket or the login page.

    It stops working when that token is revoked.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self._cipher = cipher(service.home)
        self._is_secure = str(service.settings.public_url).startswith("https:")

    def seal(self, token: str, place: str) -> str:
        return self._cipher.encrypt(msgspec.json.encode([place, token])).decode()

    def open(self, sealed: str, place: str, seconds: int = COOKIE_SECONDS) -> str:
        """Return the pass's token, or "" if the pass is invalid, expired or for another place."""
        with contextlib.suppress(InvalidToken, ValueError):
            made_for, token = msgspec.json.decode(self._cipher.decrypt(sealed, seconds))
            return token if made_for == place else ""
        return ""

    def set_cookie(self, response: Response, token: str, place: str, path: str = "/") -> Response:
        sealed = self.seal(token, place)
        response.set_cookie(
            COOKIE, sealed, COOKIE_SECONDS, path=path, secure=self._is_secure, httponly=True
        )
        return response

    def redirect_to_login(self, app: str, path: str) -> Response:
        query = urlencode({"app": app, "path": path})
        return RedirectResponse(
            f"{str(self._service.settings.public_url).rstrip('/')}{_LOGIN}?{query}", 303
        )


def routes(service: Service, passes: LoginPasses) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    def admit(token: str, app: str, path: str, remark: str) -> Response:
        if not (person := service.identify(token) if token else None):
            return _form(remark, 401)
        if not (found := service.store.apps.all(service.visible_audiences(person), id=app)):
            return _form("There is no such app, or it is not shared with you.", 404)
        service.audit(person, "open app", app)
        query = urlencode({"ticket": passes.seal(token, f"{app} ticket"), "path": path})
        onward = RedirectResponse(f"{found[0].url(service.settings)}{ENTER}?{query}", 303)
        return passes.set_cookie(onward, token, _LOGIN, _LOGIN)

    @router.get(_LOGIN)
    def page(request: Request, app: str = "", path: str = "/") -> Response:
        return admit(passes.open(request.cookies.get(COOKIE, ""), _LOGIN), app, path, "")

    @router.post(_LOGIN)
    async def log_in(request: Request, app: str = "", path: str = "/") -> Response:
        form = b""
        async for piece in request.stream():
            if len(form := form + piece) > _FORM_BYTES:
                break
        [token, *_] = parse_qs(form[:_FORM_BYTES].decode(errors="replace")).get("token", [""])
        return admit(token.strip(), app, path, "That token is wrong, or has been revoked.")

    return router


def _form(remark: str, status: int) -> Response:
    return HTMLResponse(_PAGE.format(remark=remark), status, {"content-security-policy": _POLICY})
