"""This module holds back a reply's text while it may turn out to be a call or a stop sequence."""

import json
from collections.abc import Sequence

from prime.agent.cell_parsing import split_thought
from prime.core.events import Json
from prime.models.base import ModelRequest
from prime.models.chunks import new_call_id
from prime.models.written_calls import OPENINGS, may_be_json_call, written_calls


class CallReader:
    """The reader rewrites chat completion chunks, so that calls written as text become calls."""

    def __init__(self, request: ModelRequest | None, stops: Sequence[str] = ()) -> None:
        offers = request and request.sampling.get("tool_choice") != "none"
        self._tools = request.tools if request and offers else []
        self._stops = [each for each in stops if each]
        self._marks = [*self._stops, *(OPENINGS if self._tools else ())]
        self._passed: list[str] = []
        self._held = ""
        self._has_calls = False
        self.has_stopped = False

    def read(self, chunk: Json) -> Json:
        """Return the chunk without any text that is held back, and with any calls that it ends."""
        if not (self._marks and chunk.get("choices")):
            return chunk
        choice = chunk["choices"][0]
        field = "message" if "message" in choice else "delta"
        delta = choice.get(field) or {}
        if not isinstance(text := delta.get("content") or "", str):
            return chunk
        self._has_calls |= bool(delta.get("tool_calls"))
        held = self._held + text
        finish = choice.get("finish_reason")
        if stopped := [held.index(stop) for stop in self._stops if stop in held]:
            held = held[: min(stopped)]
            finish = "stop"
            self.has_stopped = True
        releasable = len(held) if finish else self._releasable(held)
        released = held[:releasable]
        self._held = held[releasable:]
        calls = self._calls(released) if finish == "stop" else None
        self._passed += filter(None, [released])
        if not (calls or released != text or self.has_stopped):
            return chunk
        delta = delta | (calls or {"content": released})
        if calls:
            finish = "tool_calls"
        return chunk | {"choices": [choice | {field: delta, "finish_reason": finish}]}

    def _releasable(self, held: str) -> int:
        """Return how much of the text can be passed on."""
        if self._tools and not self._passed and may_be_json_call(held):
            return 0
        if held.startswith(OPENINGS) and self._tools:  # spares a search of a long call
            return 0
        return min(_start_of(mark, held) for mark in self._marks)

    def _calls(self, last: str) -> Json | None:
        """Return the rest of the reply with its calls, if the text that was held back has any."""
        text = split_thought("".join([*self._passed, last]))[1]
        found = written_calls(text, self._tools) if self._tools and not self._has_calls else None
        # What cannot be read stays text, so that the client sees what went wrong.
        if not (found and found.calls and last.endswith(found.rest)):
            return None
        calls = [
            {
                "index": index,
                "id": new_call_id(),
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for index, (name, arguments) in enumerate(found.calls)
        ]
        return {"content": last.removesuffix(found.rest).rstrip(), "tool_calls": calls}


def _start_of(mark: str, text: str) -> int:
    """Return where the mark is, or where the text ends with a beginning of it."""
    if mark in text:
        return text.index(mark)
    ends = range(max(len(text) - len(mark), 0), len(text) + 1)
    return next(at for at in ends if mark.startswith(text[at:]))
