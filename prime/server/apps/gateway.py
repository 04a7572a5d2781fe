"""This module passes requests into an app's sandbox, for the app's audience only."""

import asyncio
import contextlib
import re
from urllib.parse import quote

import httpx2
from starlette.background import BackgroundTask
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets.asyncio.client import unix_connect
from websockets.exceptions import WebSocketException

from prime.core.errors import Forbidden, PrimeError, StoreError
from prime.server.apps.login import COOKIE, ENTER, TICKET_SECONDS, LoginPasses
from prime.server.apps.pool import AppPool
from prime.server.errors import LOG_IS_DOWN, status_of
from prime.server.request_guard import host_in, tokens_in
from prime.server.service import Service
from prime.store.apps import App
from prime_kernels.errors import KernelError

_HOP_BY_HOP = {"connection", "keep-alive", "transfer-encoding", "upgrade", "te", "trailer", "date"}
_NOT_FOR_THE_APP = {*_HOP_BY_HOP, "authorization", "x-api-key", "x-prime-user", "cookie"}
_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.I)
_ISOLATION_HEADERS = [
    (b"content-security-policy", b"frame-ancestors 'self'"),
    (b"cross-origin-resource-policy", b"same-origin"),
]
_RECHECK_SECONDS = 5  # between checks of access while a WebSocket stays open


class AppGateway:
    """The gateway forwards requests for an app's host to that app, and all others to the API."""

    def __init__(self, api: ASGIApp, service: Service, passes: LoginPasses, pool: AppPool) -> None:
        self._api = api
        self._service = service
        self._passes = passes
        self._pool = pool
        domain = re.escape(service.settings.apps_domain)
        self._host = re.compile(rf"([a-z0-9-]+-[0-9a-f]{{8}})\.{domain}")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (host := self._host.fullmatch(host_in(Headers(scope=scope)))):
            return await self._api(scope, receive, send)
        if scope["type"] == "websocket":
            return await self._socket(WebSocket(scope, receive, send), host[1])
        try:
            response = await self._respond(Request(scope, receive), host[1])
        except StoreError:
            response = PlainTextResponse(LOG_IS_DOWN, 503)
        except (PrimeError, KernelError) as error:
            response = PlainTextResponse(str(error), status_of(error))
        except (httpx2.TransportError, ClientDisconnect, OSError):
            response = PlainTextResponse("The app did not answer.", 502)
        with contextlib.suppress(httpx2.TransportError):  # the client sees it break off
            return await response(scope, receive, send)

    def _visitor(self, connection: HTTPConnection, key: str) -> tuple[str, App] | None:
        """Return the person and the app, or None if they have not logged in.

        Browsers treat all apps as same-site, so cookies alone would not keep them apart.
        """
        headers = connection.headers
        origin = headers.get("origin", f"://{headers['host']}")
        foreign = origin.partition("://")[2] != headers["host"]
        embedded = headers.get("sec-fetch-site") in ("same-site", "cross-site")
        if foreign or (embedded and headers.get("sec-fetch-dest") != "document"):
            raise Forbidden("A page of another origin cannot use this app.")
        tokens = [*tokens_in(headers), self._passes.open(connection.cookies.get(COOKIE, ""), key)]
        people = (self._service.identify(token) for token in tokens if token)
        if not (person := next(filter(None, people), None)):
            return None
        return person, self._service.store.apps.get(key, self._service.visible_audiences(person))

    async def _respond(self, request: Request, key: str) -> Response:
        if request.url.path == ENTER:
            ticket, path = (request.query_params.get(name, "") for name in ("ticket", "path"))
            if not (token := self._passes.open(ticket, f"{key} ticket", TICKET_SECONDS)):
                raise Forbidden("This link has expired. Open the app again.")
            onward = RedirectResponse("/" + re.sub(r"^[/\\\s]*", "", path), 303)
            return self._passes.set_cookie(onward, token, key)
        if not (visitor := self._visitor(request, key)):
            return self._passes.redirect_to_login(key, _target(request).decode())
        person, app = visitor
        try:
            running = await self._pool.visit(app)
        except KernelError as error:  # its output is only for the app's owner
            raise (
                error if person == app.owner else KernelError("The app did not start.")
            ) from None
        has_body = {"content-length", "transfer-encoding"} & {*request.headers}
        url = httpx2.URL("http://app", raw_path=_target(request))
        headers = _request_headers(request, person)
        content = request.stream() if has_body else None
        answer = await running.transport.handle_async_request(
            httpx2.Request(request.method, url, headers=headers, content=content)
        )
        response = StreamingResponse(
            answer.aiter_raw(), answer.status_code, background=BackgroundTask(answer.aclose)
        )
        response.raw_headers = _response_headers(answer)
        return response

    async def _socket(self, browser: WebSocket, key: str) -> None:
        """Relay a WebSocket until either side closes it or the visitor loses access."""
        with contextlib.suppress(
            PrimeError, KernelError, OSError, WebSocketException, WebSocketDisconnect
        ):
            if not (visitor := self._visitor(browser, key)):
                return await browser.close()
            person, app = visitor
            running = await self._pool.visit(app)
            passed = _request_headers(browser, person)
            async with unix_connect(
                str(running.process.socket),
                f"ws://{browser.headers['host']}{_target(browser).decode()}",
                subprotocols=browser.scope["subprotocols"] or None,
                additional_headers=[
                    (k.decode(), v.decode("latin-1"))
                    for k, v in passed
                    if k in (b"cookie", b"origin", b"x-prime-user")
                ],
            ) as app_socket:
                await browser.accept(app_socket.subprotocol)

                async def to_app() -> None:
                    while (message := await browser.receive())["type"] == "websocket.receive":
                        text = message.get("text")
                        await app_socket.send(message["bytes"] if text is None else text)

                async def to_browser() -> None:
                    async for message in app_socket:
                        form = "text" if isinstance(message, str) else "bytes"
                        await browser.send({"type": "websocket.send", form: message})

                async def recheck_access() -> None:
                    while (current := self._visitor(browser, key)) and await self._pool.visit(
                        current[1]
                    ):
                        await asyncio.sleep(_RECHECK_SECONDS)

                tasks = [
                    asyncio.create_task(each()) for each in (to_app, to_browser, recheck_access)
                ]
                try:
                    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    for task in tasks:
                        task.cancel()
                    await asyncio.gather(*tasks, return_exceptions=True)
        with contextlib.suppress(RuntimeError, WebSocketDisconnect):  # the client has closed it
            return await browser.close()


def _target(connection: HTTPConnection) -> bytes:
    """Return the request's path with its query, escaped."""
    target = connection.scope["raw_path"]
    if query := connection.scope["query_string"]:
        target += b"?" + query
    return quote(target, safe="/?&=%:@!$'()*+,;[]").encode()


def _request_headers(connection: HTTPConnection, person: str) -> list[tuple[bytes, bytes]]:
    """Return the request's headers without Prime's credentials, and with the person's name."""
    cookies = [each.strip() for each in connection.headers.get("cookie", "").split(";")]
    own = "; ".join(each for each in cookies if each and not each.startswith(f"{COOKIE}="))
    kept = [(k, v) for k, v in connection.headers.raw if k.decode() not in _NOT_FOR_THE_APP]
    if own:
        kept.append((b"cookie", own.encode("latin-1")))
    return [*kept, (b"x-prime-user", person.encode())]


def _response_headers(answer: httpx2.Response) -> list[tuple[bytes, bytes]]:
    """Return the app's headers, keeping cookies to its host and pages out of shared caches."""
    headers = [*_ISOLATION_HEADERS, (b"cache-control", b"private")]
    for name, value in ((name.lower(), value) for name, value in answer.headers.raw):
        if name == b"set-cookie" and not value.lstrip().startswith(COOKIE.encode()):
            headers.append((name, _DOMAIN.sub(b"", value)))
        elif name.decode() not in {*_HOP_BY_HOP, "set-cookie"}:
            headers.append((name, value))
    return headers
