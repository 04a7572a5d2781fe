"""This module checks each request's Host, Origin, token and rate."""

import contextlib
import math
import time
from collections.abc import Collection
from typing import Annotated
from urllib.parse import urlsplit

import limits
from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from prime.core.errors import PrimeError
from prime.models.http import LOOPBACK
from prime.server import metrics
from prime.server.errors import LOG_IS_DOWN, failure
from prime.server.service import Service

_WITHOUT_TOKEN = {"/healthz", "/login"}


async def _person(request: Request) -> str:
    return str(request.state.person)


Person = Annotated[str, Depends(_person)]


def tokens_in(headers: Headers) -> list[str]:
    """Return the tokens in both headers, as a client may send a stale key in one of them."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [each.strip() for each in given if each.strip()]


def host_in(headers: Headers) -> str:
    with contextlib.suppress(ValueError):
        return urlsplit(f"//{headers.get('host', '')}").hostname or ""
    return ""


class RequestGuard:
    """This middleware refuses the requests that fail a check, and identifies the sender."""

    def __init__(self, app: ASGIApp, service: Service, hosts: Collection[str], rate: int) -> None:
        self._app = app
        self._service = service
        self._hosts = {*LOOPBACK, *(host.lower() for host in hosts)}
        self._rate = limits.RateLimitItemPerMinute(rate)
        self._limiter = limits.strategies.FixedWindowRateLimiter(limits.storage.MemoryStorage())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "name", "none")
                metrics.REQUESTS.labels(route, message["status"]).inc()
            await send(message)

        try:
            refusal = self._refusal(scope)
        except PrimeError:  # whose message names the database, and this may be a stranger
            refusal = failure(503, LOG_IS_DOWN)
        return await (refusal or self._app)(scope, receive, counted)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if host_in(headers) not in self._hosts:
            return failure(403, "Prime does not answer to that Host. Add it to serve_hosts.")
        if "origin" in headers and headers["origin"].partition("://")[2] != headers["host"]:
            return failure(403, "A page of another origin cannot call Prime.")
        if scope["path"] in _WITHOUT_TOKEN:
            return None
        person = next(filter(None, map(self._service.identify, tokens_in(headers))), None)
        if not self._limiter.hit(self._rate, person or ""):
            wait = self._limiter.get_window_stats(self._rate, person or "").reset_time - time.time()
            reason = (
                f"That is over {self._rate.amount:,} requests a minute. Wait, or raise serve_rate."
            )
            return failure(429, reason, retry_after=str(max(math.ceil(wait), 1)))
        if not person:
            reason = (
                "The token is missing or wrong. Send it as `Authorization: Bearer` or x-api-key."
            )
            return failure(401, reason, www_authenticate="Bearer")
        scope.setdefault("state", {})["person"] = person
        return None
