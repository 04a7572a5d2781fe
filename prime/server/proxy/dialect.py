"""A dialect converts a client's protocol, so that other code handles only chat completions."""

import json
from collections.abc import Iterator, Mapping
from typing import Literal, Protocol

from prime.core.events import Json
from prime.models.chunks import Completion, ToolCall

Piece = tuple[Literal["reasoning", "text", "arguments"], str] | tuple[Literal["call"], ToolCall]


class ReplyWriter(Protocol):
    """A writer builds a reply in the client's protocol, from a model that uses another."""

    def events(self, chunk: Json | None) -> Iterator[Json]:
        """Yield the events for a chunk that the completion has been fed. None marks the end."""

    def whole(self) -> Json:
        """Return the finished reply, for a client that wants no stream."""


class Dialect(Protocol):
    """A dialect converts one API to and from chat completions. Each is a module."""

    NAME: str
    PATH: str
    END: bytes  # of a stream
    LAST_EVENTS: list[str]  # the types of event that end a stream in its place
    MESSAGES: str  # the request's field for them
    REPLY_LIMITS: list[str]  # its fields for the longest reply, the usual one first

    def messages(self, body: Json) -> Iterator[tuple[int, Json]]:
        """Yield chat messages, each with the index of the client's message that it comes from."""

    def tools(self, body: Json) -> list[Json]:
        """Return the request's tools as chat completions takes them."""

    def sampling(self, body: Json) -> Json:
        """Return the request's sampling settings under their chat completions names."""

    def more_fields(self, body: Json) -> Json:
        """Return the request's other fields that can be passed on to the model."""

    def chunk(self, event: Json, usage: Json) -> Json:
        """Convert a stream's event, or a whole reply, to a chunk. `usage` is the usage so far."""

    def writer(self, body: Json, completion: Completion) -> ReplyWriter:
        """Return a writer that puts the completion in this protocol."""

    def frame(self, event: Json) -> bytes:
        """Encode an event as a server-sent event."""

    def error(self, status: int, message: str, overflow: bool = False) -> Json:
        """Return an error's body. `overflow` marks a request that exceeds the context window."""


def own_headers(dialect: Dialect, given: Mapping[str, str]) -> dict[str, str]:
    """Return the headers that belong to the protocol, such as anthropic-beta."""
    return {k: v for k, v in given.items() if k.startswith(f"{dialect.NAME}-") and v.isascii()}


def plain_content(parts: str | list[Json] | None) -> str | list[Json]:
    """Join the parts into a string if all are text, as many servers accept no list."""
    if isinstance(parts, list) and all(part["type"] == "text" for part in parts):
        return "\n\n".join(part["text"] for part in parts)
    if not isinstance(parts, str | list | None):
        raise TypeError("a message's content is text or a list")
    return parts or ""


def text_of(message: Json) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return "\n\n".join(part["text"] for part in content if part["type"] == "text")


def call_of(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments or "{}"}
    return {**call.extra, "id": call.id, "type": "function", "function": function}


def arguments_of(call: ToolCall) -> Json | None:
    """Return the call's arguments, or None while they are not a complete JSON object."""
    try:
        found = json.loads(call.arguments)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


class ReplyPieces:
    """This reader yields what is new in a completion, finishing each call before the next."""

    def __init__(self, completion: Completion) -> None:
        self._completion = completion
        self._begun = 0  # how many calls have been started
        self._sent = 0  # how many pieces of the latest call have been yielded

    def after(self, chunk: Json | None) -> Iterator[Piece]:
        """Yield the pieces that a chunk has added, or with None all that remain."""
        delta = ((chunk or {}).get("choices") or [{}])[0].get("delta") or {}
        if thought := delta.get("reasoning_content") or delta.get("reasoning"):
            yield "reasoning", thought
        if isinstance(text := delta.get("content"), str) and text:
            yield "text", text
        calls = self._completion.calls
        while calls:
            if current := calls[self._begun - 1] if self._begun else None:
                if fresh := "".join(current.pieces[self._sent :]):
                    yield "arguments", fresh
                self._sent = len(current.pieces)
            if self._begun == len(calls):
                return
            unfinished = current and arguments_of(current) is None
            if chunk and (unfinished or not calls[self._begun].name):
                return
            self._completion.close()
            yield "call", calls[self._begun]
            self._begun += 1
            self._sent = 0
