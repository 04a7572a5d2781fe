"""Hold a reply's text back while it may turn out to be a tool call, or a sequence that ends it."""

import json
from collections.abc import Sequence

from prime.agent.cell_parsing import split_thought
from prime.core.events import Json
from prime.models.base import ModelRequest
from prime.models.chunks import new_call_id
from prime.models.written_calls import OPENINGS, may_be_json_call, written_calls


class CallReader:
    """Rewrites chunks of chat completions, so that calls which come as text become calls."""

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
        if not (self._marks and chunk.get("choices")):
            return chunk
        choice = chunk["choices"][0]
        field = "message" if "message" in choice else "delta"
        delta = choice.get(field) or {}
        if not isinstance(text := delta.get("content") or "", str):
            return chunk
        self._has_calls |= bool(delta.get("tool_calls"))
        held, finish = self._held + text, choice.get("finish_reason")
        if stopped := [held.index(stop) for stop in self._stops if stop in held]:
            held, finish, self.has_stopped = held[: min(stopped)], "stop", True
        free = len(held) if finish else self._free(held)
        said, self._held = held[:free], held[free:]
        calls = self._calls(said) if finish == "stop" else None
        self._passed += filter(None, [said])
        if not (calls or said != text or self.has_stopped):
            return chunk
        delta, finish = delta | (calls or {"content": said}), "tool_calls" if calls else finish
        return chunk | {"choices": [choice | {field: delta, "finish_reason": finish}]}

    def _free(self, held: str) -> int:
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
            {"index": index, "id": new_call_id(), "type": "function", "function": function}
            for index, (name, arguments) in enumerate(found.calls)
            for function in [{"name": name, "arguments": json.dumps(arguments)}]
        ]
        return {"content": last.removesuffix(found.rest).rstrip(), "tool_calls": calls}


def _start_of(mark: str, text: str) -> int:
    """Return where the mark is, or where the text ends with a beginning of it."""
    if mark in text:
        return text.index(mark)
    ends = range(max(len(text) - len(mark), 0), len(text) + 1)
    return next(at for at in ends if mark.startswith(text[at:]))
