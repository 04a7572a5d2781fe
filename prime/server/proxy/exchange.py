"""One request of another agent: recall for it, pass it on, stream the reply, and record both."""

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
from prime.models.model import MOST_MENDED
from prime.server import metrics
from prime.server.errors import status_of
from prime.server.proxy import responses
from prime.server.proxy.conversation import ProxiedConversation, with_note
from prime.server.proxy.dialect import Dialect, own_headers
from prime.server.proxy.proxy import VIA, Proxy
from prime.server.proxy.recorder import LogPosition
from prime.server.proxy.replies import ProxyReply, passed_on
from prime.server.proxy.upstream import Upstream

_MISSHAPEN = TypeError, AttributeError, LookupError, ValueError
_PING_SECONDS = 15
_log = logging.getLogger(__name__)


class Exchange(Response):
    """It sends nothing before the model has, so that the model's refusal is the client's."""

    def __init__(
        self, proxy: Proxy, dialect: Dialect, body: Json, headers: Mapping[str, str], person: str
    ) -> None:
        super().__init__()
        self._proxy, self._dialect, self._body = proxy, dialect, body
        self._given, self._person = headers, person
        self._arrived, self._has_begun = time.perf_counter(), False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        self._send = send
        tasks = work, _ = asyncio.create_task(self._serve()), asyncio.create_task(hang_up())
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
        with contextlib.suppress(*_MISSHAPEN):  # the model may yet make sense of it
            conversation = ProxiedConversation.read(
                self._dialect, self._body, self._given, self._person
            )
        try:
            async with contextlib.AsyncExitStack() as stack:
                admission = self._proxy.admit(self._person, self._body, conversation)
                upstream, place = await stack.enter_async_context(admission)
                held = stack.enter_context(contextlib.ExitStack())
                body, asked = self._prepare(upstream, conversation, place)
                model, meter = upstream.model, self._proxy.meter(self._person)
                request = await meter.admit(model, model.fitted(asked), held)
                if request.sampling != asked.sampling:  # to fit the window or the budget
                    limits = self._dialect.REPLY_LIMITS
                    names = [name for name in limits if body.get(name)] or limits[:1]
                    body |= dict.fromkeys(names, request.sampling["max_tokens"])
                reply = ProxyReply(self._dialect, body, upstream, request)
                try:
                    last = await self._pass_on_mending(reply)
                finally:
                    # Before the reply's end, so that the client's next request finds it in the log.
                    await self._proxy.record(conversation, place, reply)
        except PrimeError as error:
            last = await self._refuse(error, relayed=bool(reply and reply.is_relayed))
        await self._send({"type": "http.response.body", "body": last})

    def _prepare(
        self, upstream: Upstream, conversation: ProxiedConversation | None, place: LogPosition
    ) -> tuple[Json, ModelRequest]:
        dialect, messages = self._dialect, list(self._body[self._dialect.MESSAGES])
        for note in place.all_notes if conversation else ():
            assert conversation
            with contextlib.suppress(*_MISSHAPEN):
                at = conversation.sources[note.at]
                messages[at] = with_note(messages[at], note.text)
        body = self._body | {dialect.MESSAGES: messages}
        parts: tuple[list[Json], list[Json], Json] = [], [], {}
        with contextlib.suppress(*_MISSHAPEN):
            said = [message for _, message in dialect.messages(body)]
            parts = said, dialect.tools(body), dialect.sampling(body)
        is_main = bool(conversation and not conversation.is_side)
        headers = own_headers(dialect, self._given)
        via = self._given.get(VIA, "").encode("ascii", "ignore").decode()
        headers[VIA] = f"{via} {self._proxy.name}".strip()
        return body, ModelRequest(
            *parts,
            place.session,
            "main" if is_main else "side",
            wants_ids=is_main and upstream.learns,
            more_fields=dialect.more_fields(body),
            more_headers=headers,
        )

    async def _pass_on_mending(self, reply: ProxyReply) -> bytes:
        for _ in range(MOST_MENDED):
            try:
                return await self._pass_on(reply)
            except ModelError as error:
                if self._has_begun or not await reply.recovers(error):
                    raise
        return await self._pass_on(reply)

    async def _pass_on(self, reply: ProxyReply) -> bytes:
        """Returns the end of the response, which is yet to be sent."""
        request, streams, last = reply.request, self._body.get("stream"), self._dialect.END
        own = {"content-type": "text/event-stream" if streams else "application/json"}
        own |= {"cache-control": "no-store", "x-accel-buffering": "no"}
        own |= {"x-prime-session": request.session} if request.turn_type == "main" else {}
        async with contextlib.aclosing(reply.events()) as events:
            async for event in events:
                await self._begin(200, reply.headers | own)
                if event is None:
                    continue
                if streams and event.get("type") in self._dialect.LAST_EVENTS:
                    last = self._dialect.frame(event)
                elif streams:
                    await self._stream(self._dialect.frame(event))
                    last = b"" if event.get("error") else last
                else:
                    last = json.dumps(event).encode()
        await self._begin(200, own)
        return last

    async def _stream(self, part: bytes) -> None:
        await self._send({"type": "http.response.body", "body": part, "more_body": True})

    async def _refuse(self, error: PrimeError, *, relayed: bool) -> bytes:
        refusal = error.refusal if isinstance(error, ModelError) else None
        status = status_of(error)
        said = self._dialect.error(status, str(error), isinstance(error, Overflow))
        _log.info("A request for the model ended with status %d.", status)
        streams_responses = self._dialect is responses and self._body.get("stream")
        if streams_responses and isinstance(error, Overflow):  # Codex compacts only on an event
            await self._begin(200, {"content-type": "text/event-stream"})
        if self._has_begun:
            return self._dialect.frame(said)
        given = refusal.headers if refusal else {}
        kind = (
            given.get("content-type", "text/plain") if refusal and relayed else "application/json"
        )
        await self._begin(status, passed_on(given) | {"content-type": kind})
        return (refusal.body if refusal and relayed else json.dumps(said)).encode()

    async def _begin(self, status: int, headers: Mapping[str, str]) -> None:
        if not self._has_begun:
            self._has_begun = True
            metrics.FIRST_BYTE.observe(time.perf_counter() - self._arrived)
            raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
            await self._send({"type": "http.response.start", "status": status, "headers": raw})
