"""Requests for an app's host: admit its audience alone, and pass them into its sandbox."""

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
from prime.server.request_guard import host_in, token_in
from prime.server.service import Service
from prime.store.apps import App
from prime_kernels.errors import KernelError

_ONE_HOP = {"connection", "keep-alive", "transfer-encoding", "upgrade", "te", "trailer", "date"}
_NOT_FOR_THE_APP = {*_ONE_HOP, "authorization", "x-api-key", "x-prime-user", "cookie"}
_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.I)
_APART = [
    (b"content-security-policy", b"frame-ancestors 'self'"),
    (b"cross-origin-resource-policy", b"same-origin"),
]
_RECHECK_SECONDS = 5  # of a socket that stays open


class AppGateway:
    def __init__(self, api: ASGIApp, service: Service, passes: LoginPasses, pool: AppPool) -> None:
        self._api, self._service, self._passes, self._pool = api, service, passes, pool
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
        """None until they log in. Apps share a site, so cookies alone would not keep them apart."""
        headers = connection.headers
        foreign = (
            headers.get("origin", f"://{headers['host']}").partition("://")[2] != headers["host"]
        )
        embedded = headers.get("sec-fetch-site") in ("same-site", "cross-site")
        if foreign or (embedded and headers.get("sec-fetch-dest") != "document"):
            raise Forbidden("A page of another origin cannot use this app.")
        given = [*token_in(headers), self._passes.open(connection.cookies.get(COOKIE, ""), key)]
        if not (
            person := next(filter(None, map(self._service.identify, filter(None, given))), None)
        ):
            return None
        return person, self._service.store.apps.get(key, self._service.visible_audiences(person))

    async def _respond(self, request: Request, key: str) -> Response:
        if request.url.path == ENTER:
            ticket, path = (request.query_params.get(name, "") for name in ("ticket", "path"))
            if not (token := self._passes.open(ticket, f"{key} ticket", TICKET_SECONDS)):
                raise Forbidden("This link has expired. Open the app again.")
            onward = RedirectResponse("/" + re.sub(r"^[/\\\s]*", "", path), 303)
            return self._passes.keep(onward, token, key)
        if not (visitor := self._visitor(request, key)):
            return self._passes.way_in(key, _target(request).decode())
        person, app = visitor
        try:
            running = await self._pool.visit(app)
        except KernelError as error:  # what it printed is for its maker
            raise (
                error if person == app.owner else KernelError("The app did not start.")
            ) from None
        has_body = {"content-length", "transfer-encoding"} & {*request.headers}
        url = httpx2.URL("http://app", raw_path=_target(request))
        headers = _for_the_app(request, person)
        content = request.stream() if has_body else None
        answer = await running.transport.handle_async_request(
            httpx2.Request(request.method, url, headers=headers, content=content)
        )
        response = StreamingResponse(
            answer.aiter_raw(), answer.status_code, background=BackgroundTask(answer.aclose)
        )
        response.raw_headers = _from_the_app(answer)
        return response

    async def _socket(self, theirs: WebSocket, key: str) -> None:
        with contextlib.suppress(
            PrimeError, KernelError, OSError, WebSocketException, WebSocketDisconnect
        ):
            if not (visitor := self._visitor(theirs, key)):
                return await theirs.close()
            running = await self._pool.visit(visitor[1])
            passed = _for_the_app(theirs, visitor[0])
            async with unix_connect(
                str(running.process.socket),
                f"ws://{theirs.headers['host']}{_target(theirs).decode()}",
                subprotocols=theirs.scope["subprotocols"] or None,
                additional_headers=[
                    (k.decode(), v.decode("latin-1"))
                    for k, v in passed
                    if k in (b"cookie", b"origin", b"x-prime-user")
                ],
            ) as ours:
                await theirs.accept(ours.subprotocol)

                async def inward() -> None:
                    while (message := await theirs.receive())["type"] == "websocket.receive":
                        text = message.get("text")
                        await ours.send(message["bytes"] if text is None else text)

                async def outward() -> None:
                    async for message in ours:
                        form = "text" if isinstance(message, str) else "bytes"
                        await theirs.send({"type": "websocket.send", form: message})

                async def watch() -> None:
                    while (still := self._visitor(theirs, key)) and await self._pool.visit(
                        still[1]
                    ):
                        await asyncio.sleep(_RECHECK_SECONDS)

                tasks = [asyncio.create_task(each()) for each in (inward, outward, watch)]
                try:
                    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    for task in tasks:
                        task.cancel()
                    await asyncio.gather(*tasks, return_exceptions=True)
        with contextlib.suppress(RuntimeError, WebSocketDisconnect):  # they have closed it
            return await theirs.close()


def _target(connection: HTTPConnection) -> bytes:
    path, query = connection.scope["raw_path"], connection.scope["query_string"]
    return quote(path + b"?" * bool(query) + query, safe="/?&=%:@!$'()*+,;[]").encode()


def _for_the_app(connection: HTTPConnection, person: str) -> list[tuple[bytes, bytes]]:
    cookies = [each.strip() for each in connection.headers.get("cookie", "").split(";")]
    own = "; ".join(each for each in cookies if each and not each.startswith(f"{COOKIE}="))
    kept = [(k, v) for k, v in connection.headers.raw if k.decode() not in _NOT_FOR_THE_APP]
    kept += [(b"cookie", own.encode("latin-1"))] if own else []
    return [*kept, (b"x-prime-user", person.encode())]


def _from_the_app(answer: httpx2.Response) -> list[tuple[bytes, bytes]]:
    """Its cookies stay with its own host, and no shared cache keeps its pages."""
    headers = [*_APART, (b"cache-control", b"private")]
    for name, value in ((name.lower(), value) for name, value in answer.headers.raw):
        if name == b"set-cookie" and not value.lstrip().startswith(COOKIE.encode()):
            headers.append((name, _DOMAIN.sub(b"", value)))
        elif name.decode() not in {*_ONE_HOP, "set-cookie"}:
            headers.append((name, value))
    return headers
