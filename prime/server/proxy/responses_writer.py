"""This module writes any model's reply in the form of the Responses API."""

import itertools
import secrets
import time
from collections.abc import Iterator

from prime.core.errors import UsageError
from prime.core.events import Json
from prime.models.chunks import Completion, ToolCall
from prime.server.proxy.dialect import ReplyPieces, arguments_of
from prime.server.proxy.responses_tools import all_tools, offered

_STORED = "previous_response_id", "conversation", "prompt", "background"
_OPAQUE = "item_reference", "compaction"
_CUT_SHORT = {"length": "max_output_tokens", "content_filter": "content_filter"}
# By the kind of piece: its item's field for parts, and the names of a part's and its text's events.
_TEXTS = {
    "text": ("content", "response.content_part", "response.output_text"),
    "reasoning": ("summary", "response.reasoning_summary_part", "response.reasoning_summary_text"),
}


class ResponsesWriter:
    """The writer streams reasoning and text as they come, and the calls once the reply ends."""

    def __init__(self, body: Json, completion: Completion) -> None:
        _check_translatable(body)
        self._completion = completion
        self._pieces = ReplyPieces(completion)
        self._tools = offered(body)
        self._head = {"id": _new_id("resp"), "object": "response", "created_at": int(time.time())}
        self._head |= {"model": body.get("model", ""), "tools": [], "tool_choice": "auto"}
        self._head |= {"parallel_tool_calls": True, "error": None}
        self._numbers = itertools.count()
        self._has_started = False
        self._items: list[Json] = []  # that are done
        self._open: tuple[str, str, list[str]] | None = None  # its kind, its id and its pieces

    def events(self, chunk: Json | None) -> Iterator[Json]:
        for kind, fields in self._events(chunk):
            yield {"type": kind, "sequence_number": next(self._numbers), **fields}

    def whole(self) -> Json:
        texts = {"reasoning": self._completion.reasoning, "text": self._completion.text}
        items = [_text_item(kind, _new_id(kind), text) for kind, text in texts.items() if text]
        return self._response([*items, *self._call_items()])

    def _events(self, chunk: Json | None) -> Iterator[tuple[str, Json]]:
        if not self._has_started:
            self._has_started = True
            begun = self._head | {"status": "in_progress", "output": []}
            yield "response.created", {"response": begun}
        for kind, piece in self._pieces.after(chunk):
            if kind in _TEXTS and isinstance(piece, str):
                yield from self._add(kind, piece)
        if chunk is None:
            yield from self._end_text()
            for item in self._call_items():
                yield from self._call(item)
            response = self._response(self._items)
            yield f"response.{response['status']}", {"response": response}

    def _add(self, kind: str, text: str) -> Iterator[tuple[str, Json]]:
        field, part, texts = _TEXTS[kind]
        if not self._open or self._open[0] != kind:
            yield from self._end_text()
            self._open = kind, _new_id(kind), []
            item = _text_item(kind, self._open[1], "")
            yield self._added(item | {field: []})
            yield f"{part}.added", self._place() | {"part": item[field][0]}
        self._open[2].append(text)
        yield f"{texts}.delta", self._place() | {"delta": text, "logprobs": []}

    def _end_text(self) -> Iterator[tuple[str, Json]]:
        if self._open:
            kind, item_id, pieces = self._open
            field, part, texts = _TEXTS[kind]
            item = _text_item(kind, item_id, "".join(pieces))
            yield f"{texts}.done", self._place() | {"text": "".join(pieces), "logprobs": []}
            yield f"{part}.done", self._place() | {"part": item[field][0]}
            self._open = None
            yield self._done(item)

    def _call(self, item: Json) -> Iterator[tuple[str, Json]]:
        field = "input" if "input" in item else "arguments"
        place = {"item_id": item["id"], "output_index": len(self._items)}
        yield self._added(item | {field: ""})
        yield f"response.{item['type']}_{field}.delta", place | {"delta": item[field]}
        yield f"response.{item['type']}_{field}.done", place | {field: item[field]}
        yield self._done(item)

    def _place(self) -> Json:
        assert self._open
        kind, item_id, _ = self._open
        return {"item_id": item_id, "output_index": len(self._items), f"{_TEXTS[kind][0]}_index": 0}

    def _added(self, item: Json) -> tuple[str, Json]:
        begun = item | {"status": "in_progress"}
        return "response.output_item.added", {"output_index": len(self._items), "item": begun}

    def _done(self, item: Json) -> tuple[str, Json]:
        self._items.append(item)
        return "response.output_item.done", {"output_index": len(self._items) - 1, "item": item}

    def _call_items(self) -> list[Json]:
        """Leave out a call that was cut off, as the client must not run half of one."""
        is_whole = self._completion.finish not in _CUT_SHORT
        calls = self._completion.calls
        return [self._call_item(x) for x in calls if is_whole or arguments_of(x) is not None]

    def _call_item(self, call: ToolCall) -> Json:
        tool = self._tools.get(call.name)
        item = {"id": _new_id("call"), "call_id": call.id, "status": "completed"}
        item |= tool.names if tool else {"name": call.name}
        if tool and tool.is_custom:
            text = (arguments_of(call) or {}).get("input", call.arguments)
            return item | {"type": "custom_tool_call", "input": str(text)}
        return item | {"type": "function_call", "arguments": call.arguments or "{}"}

    def _response(self, items: list[Json]) -> Json:
        usage = self._completion.usage
        reason = _CUT_SHORT.get(self._completion.finish or "")
        read = usage.get("prompt_tokens", 0)
        written = usage.get("completion_tokens", 0)
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        thought = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
        return self._head | {
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "output": items,
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": cached},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": thought},
                "total_tokens": read + written,
            },
        }


def _check_translatable(body: Json) -> None:
    kinds = [item.get("type") for item in body["input"]]
    stored = next((name for name in _STORED if body.get(name)), None)
    stored = stored or next((kind for kind in _OPAQUE if kind in kinds), None)
    if stored:
        raise UsageError(f"Only OpenAI can read `{stored}`. Send the whole conversation as input.")
    # Codex always offers web search beside its own tools, and does as well without.
    hosted = {tool["type"] for tool in all_tools(body)} - {"function", "custom"}
    forced = isinstance(choice := body.get("tool_choice"), dict) and choice.get("type") in hosted
    if hosted and (forced or not offered(body)):
        raise UsageError(f"Only OpenAI's servers run the tool {min(hosted)}. Leave it out.")


def _text_item(kind: str, item_id: str, text: str) -> Json:
    if kind == "reasoning":
        return {"id": item_id, "type": kind, "summary": [{"type": "summary_text", "text": text}]}
    part = {"type": "output_text", "text": text, "annotations": []}
    message = {"id": item_id, "type": "message", "role": "assistant", "status": "completed"}
    return message | {"content": [part]}


def _new_id(kind: str) -> str:
    prefix = {"text": "msg", "reasoning": "rs", "call": "fc"}.get(kind, kind)
    return f"{prefix}_{secrets.token_hex(12)}"
