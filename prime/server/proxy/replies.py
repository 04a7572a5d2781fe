"""This module gets the model's reply for the client, relayed as it is or else translated."""

import contextlib
import json
import re
from collections.abc import AsyncGenerator, Mapping

import httpx2

from prime.core.errors import UsageError
from prime.core.events import Json
from prime.models.base import FieldRefused, ModelError, ModelRequest, Outage
from prime.models.chunks import MAX_CHARACTERS, Completion
from prime.models.http import Relay
from prime.models.model import parsed
from prime.server.proxy import openai, translation
from prime.server.proxy.dialect import Dialect
from prime.server.proxy.held_text import CallReader
from prime.server.proxy.upstream import Upstream, log_notice

_FOR_THE_CLIENT = re.compile(r"retry-after.*|x-should-retry|(x-)?request-id|.*ratelimit.*")
# What each field of a request for token ids adds to a reply.
_ADDED = {"logprobs": ["logprobs"], "return_token_ids": ["token_ids", "prompt_token_ids"]}
_ADDED |= {"return_output_ids_in_sglext": ["sglext"]}
_CUT_SHORT = "The model's stream ended before its reply did"


def headers_for_client(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the model's response headers that the client needs, such as its rate limits."""
    return {
        name: value for name, value in headers.items() if _FOR_THE_CLIENT.fullmatch(name.lower())
    }


class ProxyReply:
    """A reply yields events in the client's protocol, and collects a completion for the log."""

    def __init__(
        self, dialect: Dialect, body: Json, upstream: Upstream, request: ModelRequest
    ) -> None:
        self._dialect = dialect
        self._body = body
        self.upstream = upstream
        self.request = request
        self.completion = Completion()
        self.headers: dict[str, str] = {}
        self.is_relayed = False
        self.is_read = True  # False if it was passed on in a shape that Prime cannot follow

    async def recovers(self, error: ModelError) -> bool:
        """Return whether the request can be corrected after this error, and so tried again."""
        if isinstance(error, FieldRefused) and self.is_relayed and self._dialect is not openai:
            return False  # the names that are mended are those of chat completions
        return await self.upstream.model.recovers(error, log_notice)

    async def events(self) -> AsyncGenerator[Json | None]:
        """Yield a stream's events without its end marker, or one whole reply if not streaming.

        None signals that the model has accepted the request.
        """
        relay = await self.upstream.model.relay()
        if relay and self._dialect.PATH in relay.paths:
            self.is_relayed = True
            source = self._relayed(relay)
        else:
            source = self._translated()
        async with contextlib.aclosing(source):
            async for event in source:
                yield event
        self.completion.close()

    async def _relayed(self, relay: Relay) -> AsyncGenerator[Json | None]:
        body: Json = self._body | {"model": relay.name}
        ids = relay.ids_request if self.request.wants_ids else {}
        unasked = {each for name in ids if not body.get(name) for each in _ADDED.get(name, [])}
        streams = body.get("stream")
        is_chat = self._dialect is openai
        if streams and is_chat and not openai.wants_usage(body):
            given = body["stream_options"] if isinstance(body.get("stream_options"), dict) else {}
            body["stream_options"] = given | {"include_usage": True}
            unasked.add("usage")
        body = self.upstream.model.adapted(self.request).adapted(body) if is_chat else body
        calls = CallReader(self.request if is_chat and body.get("n") in (None, 1) else None)
        async with relay.endpoint.post(self._dialect.PATH, body | ids, self.request) as response:
            self.headers = headers_for_client(response.headers)
            if not streams:
                yield _without(unasked, self._read(await response.aread(), calls))
                return
            ended = False
            yield None
            async for raw in httpx2.EventSource(response, 8 * MAX_CHARACTERS):
                if raw.data.strip() == "[DONE]" or raw.event == "message_stop":
                    ended = True
                elif raw.data.strip():
                    event = self._read(raw.data, calls)
                    ended |= bool(event.get("error")) or event.get("type") == "response.failed"
                    if event.get("choices") or not unasked & event.keys():
                        yield _without(unasked, event)
        if not (ended or self.completion.finish):
            raise Outage(_CUT_SHORT)

    def _read(self, text: str | bytes, calls: CallReader) -> Json:
        """Parse one relayed event, feed it to the completion, and return it for the client."""
        try:
            event = dict(json.loads(text))
        except (ValueError, TypeError, RecursionError):
            raise Outage(f"The model's reply is no JSON object: {text[:100]!r}") from None
        try:
            event = calls.read(event)
            list(self.completion.feed(self._dialect.chunk(event, self.completion.usage)))
        except (TypeError, AttributeError, LookupError):
            self.is_read = False
        return event

    async def _translated(self) -> AsyncGenerator[Json | None]:
        upstream = self.upstream
        completion = self.completion
        streams = self._body.get("stream")
        if not self.request.messages:
            raise UsageError("The request's messages, tools or settings are of the wrong shape.")
        if self._body.get("n") not in (None, 1):
            raise UsageError(f"{upstream.model.name} gives one choice here. Leave out n.")
        writer = self._dialect.writer(self._body, completion)
        chunks = translation.chunks(upstream.model, self.request, upstream.recall.prompts)
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                parsed(completion, chunk)
                if streams:
                    yield None
                    for event in writer.events(chunk):
                        yield event
        if not completion.finish:
            raise Outage(_CUT_SHORT)
        completion.close()
        for event in writer.events(None) if streams else [writer.whole()]:
            yield event


def _without(names: set[str], event: Json) -> Json:
    if not names:
        return event
    rest = {name: value for name, value in event.items() if name not in names}
    if isinstance(rest.get("choices"), list):
        rest["choices"] = [_without(names, choice) for choice in rest["choices"]]
    return rest
