"""What a client's protocol must offer, so that all else deals in OpenAI's shapes alone."""

import json
from collections.abc import Iterator, Mapping
from typing import Literal, Protocol

from prime.core.events import Json
from prime.models.chunks import Completion, ToolCall

Piece = tuple[Literal["reasoning", "text", "arguments"], str] | tuple[Literal["call"], ToolCall]


class ReplyWriter(Protocol):
    """A reply in the client's protocol, from a model that speaks another."""

    def events(self, chunk: Json | None) -> Iterator[Json]:
        """For a chunk that its completion has been fed, and at the end for None."""

    def whole(self) -> Json: ...


class Dialect(Protocol):
    """Each is a module."""

    NAME: str
    PATH: str
    END: bytes  # of a stream
    LAST_EVENTS: list[str]  # the types of event that end a stream in its place
    MESSAGES: str  # the request's field for them
    REPLY_LIMITS: list[str]  # its fields for the longest reply, the usual one first

    def messages(self, body: Json) -> Iterator[tuple[int, Json]]:
        """Each with the index of the client's message that it comes from."""

    def tools(self, body: Json) -> list[Json]: ...
    def sampling(self, body: Json) -> Json: ...
    def more_fields(self, body: Json) -> Json: ...

    def chunk(self, event: Json, usage: Json) -> Json:
        """An event of a stream in this protocol, or a whole reply. `usage` is that so far."""

    def writer(self, body: Json, completion: Completion) -> ReplyWriter: ...
    def frame(self, event: Json) -> bytes: ...
    def error(self, status: int, message: str, overflow: bool = False) -> Json: ...


def own_headers(dialect: Dialect, given: Mapping[str, str]) -> dict[str, str]:
    """Those that belong to the protocol, such as anthropic-beta."""
    return {k: v for k, v in given.items() if k.startswith(f"{dialect.NAME}-") and v.isascii()}


def plain_content(parts: str | list[Json] | None) -> str | list[Json]:
    """Text, unless there is more than text. Many servers take no list."""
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
    """None while they are no whole object."""
    try:
        found = json.loads(call.arguments)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


class ReplyPieces:
    """What is new in a completion. Each call is whole before the next begins."""

    def __init__(self, completion: Completion) -> None:
        self._completion = completion
        self._begun = self._sent = 0  # calls, and pieces of the last of those

    def after(self, chunk: Json | None) -> Iterator[Piece]:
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
            self._begun, self._sent = self._begun + 1, 0
