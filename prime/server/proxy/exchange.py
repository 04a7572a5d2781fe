"""This module handles one proxied request: it recalls, forwards, streams and records."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from prime.core.errors import PrimeError
from prime.core.events import Json
from prime.models.base import ModelError, ModelRequest, Overflow
from prime.models.model import MOST_RECOVERIES
from prime.server import metrics
from prime.server.errors import status_of
from prime.server.proxy import responses
from prime.server.proxy.conversation import ProxiedConversation, with_note
from prime.server.proxy.dialect import Dialect, own_headers
from prime.server.proxy.proxy import VIA, Proxy
from prime.server.proxy.recorder import LogPosition
from prime.server.proxy.replies import ProxyReply, headers_for_client
from prime.server.proxy.upstream import Upstream

_MALFORMED = TypeError, AttributeError, LookupError, ValueError
_PING_SECONDS = 15
_log = logging.getLogger(__name__)


class Exchange(Response):
    """An exchange is the response to one proxied request.

    It sends nothing before the model does, so that the model's refusal can become the client's.
    """

    def __init__(
        self, proxy: Proxy, dialect: Dialect, body: Json, headers: Mapping[str, str], person: str
    ) -> None:
        super().__init__()
        self._proxy = proxy
        self._dialect = dialect
        self._body = body
        self._request_headers = headers
        self._person = person
        self._arrived = time.perf_counter()
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        self._send = send
        work = asyncio.create_task(self._serve())
        tasks = work, asyncio.create_task(wait_for_disconnect())
        try:
            ended = asyncio.FIRST_COMPLETED
            while not (await asyncio.wait(tasks, timeout=_PING_SECONDS, return_when=ended))[0]:
                if self._has_begun and self._body.get("stream"):
                    await self._stream(b":\n\n")  # clients give up on a silent stream
        finally:
            for task in tasks:
                task.cancel()  # which closes the connection to the model
            await asyncio.wait(tasks)
        if not work.cancelled():
            work.result()

    async def _serve(self) -> None:
        reply = conversation = None
        with contextlib.suppress(*_MALFORMED):  # the model may yet make sense of it
            conversation = ProxiedConversation.read(
                self._dialect, self._body, self._request_headers, self._person
            )
        try:
            async with contextlib.AsyncExitStack() as stack:
                admission = self._proxy.admit(self._person, self._body, conversation)
                upstream, position = await stack.enter_async_context(admission)
                held = stack.enter_context(contextlib.ExitStack())
                body, asked = self._prepare(upstream, conversation, position)
                model = upstream.model
                meter = self._proxy.meter(self._person)
                request = await meter.admit(model, model.fitted(asked), held)
                if request.sampling != asked.sampling:  # to fit the window or the budget
                    limits = self._dialect.REPLY_LIMITS
                    names = [name for name in limits if body.get(name)] or limits[:1]
                    body |= dict.fromkeys(names, request.sampling["max_tokens"])
                reply = ProxyReply(self._dialect, body, upstream, request)
                try:
                    last = await self._forward_with_retries(reply)
                finally:
                    # Before the reply's end, so that the client's next request finds it in the log.
                    await self._proxy.record(conversation, position, reply)
        except PrimeError as error:
            last = await self._refuse(error, relayed=bool(reply and reply.is_relayed))
        await self._send({"type": "http.response.body", "body": last})

    def _prepare(
        self, upstream: Upstream, conversation: ProxiedConversation | None, position: LogPosition
    ) -> tuple[Json, ModelRequest]:
        """Add the recalled notes, and return the body with the same request as a `ModelRequest`."""
        dialect = self._dialect
        messages = list(self._body[self._dialect.MESSAGES])
        if conversation:
            for note in position.all_notes:
                with contextlib.suppress(*_MALFORMED):
                    at = conversation.sources[note.at]
                    messages[at] = with_note(messages[at], note.text)
        body = self._body | {dialect.MESSAGES: messages}
        parts: tuple[list[Json], list[Json], Json] = [], [], {}
        with contextlib.suppress(*_MALFORMED):
            converted = [message for _, message in dialect.messages(body)]
            parts = converted, dialect.tools(body), dialect.sampling(body)
        is_main = bool(conversation and not conversation.is_side)
        headers = own_headers(dialect, self._request_headers)
        via = self._request_headers.get(VIA, "").encode("ascii", "ignore").decode()
        headers[VIA] = f"{via} {self._proxy.name}".strip()
        return body, ModelRequest(
            *parts,
            position.session,
            "main" if is_main else "side",
            wants_ids=is_main and upstream.learns,
            more_fields=dialect.more_fields(body),
            more_headers=headers,
        )

    async def _forward_with_retries(self, reply: ProxyReply) -> bytes:
        for _ in range(MOST_RECOVERIES):
            try:
                return await self._forward(reply)
            except ModelError as error:
                if self._has_begun or not await reply.recovers(error):
                    raise
        return await self._forward(reply)

    async def _forward(self, reply: ProxyReply) -> bytes:
        """Send the reply to the client, except for its last bytes, which are returned."""
        request = reply.request
        streams = self._body.get("stream")
        last = self._dialect.END
        proxy_headers = {"content-type": "text/event-stream" if streams else "application/json"}
        proxy_headers |= {"cache-control": "no-store", "x-accel-buffering": "no"}
        if request.turn_type == "main":
            proxy_headers["x-prime-session"] = request.session
        async with contextlib.aclosing(reply.events()) as events:
            async for event in events:
                await self._begin(200, reply.headers | proxy_headers)
                if event is None:
                    continue
                if streams and event.get("type") in self._dialect.LAST_EVENTS:
                    last = self._dialect.frame(event)
                elif streams:
                    await self._stream(self._dialect.frame(event))
                    last = b"" if event.get("error") else last
                else:
                    last = json.dumps(event).encode()
        await self._begin(200, proxy_headers)
        return last

    async def _stream(self, part: bytes) -> None:
        await self._send({"type": "http.response.body", "body": part, "more_body": True})

    async def _refuse(self, error: PrimeError, *, relayed: bool) -> bytes:
        """Start an error response unless a response has begun, and return its last bytes."""
        refusal = error.refusal if isinstance(error, ModelError) else None
        status = status_of(error)
        error_body = self._dialect.error(status, str(error), isinstance(error, Overflow))
        _log.info("A request for the model ended with status %d.", status)
        streams_responses = self._dialect is responses and self._body.get("stream")
        if streams_responses and isinstance(error, Overflow):  # Codex compacts only on an event
            await self._begin(200, {"content-type": "text/event-stream"})
        if self._has_begun:
            return self._dialect.frame(error_body)
        given = refusal.headers if refusal else {}
        kind = (
            given.get("content-type", "text/plain") if refusal and relayed else "application/json"
        )
        await self._begin(status, headers_for_client(given) | {"content-type": kind})
        return (refusal.body if refusal and relayed else json.dumps(error_body)).encode()

    async def _begin(self, status: int, headers: Mapping[str, str]) -> None:
        if not self._has_begun:
            self._has_begun = True
            metrics.FIRST_BYTE.observe(time.perf_counter() - self._arrived)
            raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
            await self._send({"type": "http.response.start", "status": status, "headers": raw})
