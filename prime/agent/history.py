"""The log, read as a conversation: the next request's messages, and where the turn stands."""

import json
from collections.abc import Iterable
from typing import assert_never

from prime.agent.prompts import TOOL, fence
from prime.core import events as e


class Messages:
    """The messages of the next request. Fed a log up to any point, it rebuilds that request."""

    def __init__(self, past: Iterable[e.Event] = ()) -> None:
        self.configured = e.Configured("", [], [], "$output", {})
        self._events: list[e.Event] = []
        self._rendered: list[e.Json] = []
        self._calls: set[str] = set()  # that were rendered as tool calls
        for event in past:
            self.apply(event)

    def all(self) -> list[e.Json]:
        return self.configured.opening + self._rendered

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def apply(self, event: e.Event) -> None:
        if isinstance(event, e.Configured):  # perhaps another model, with the other kind of cell
            self.configured, self._rendered, self._calls = event, [], set()
            for earlier in self._events:
                self._render(earlier)
        elif self._render(event):
            self._events.append(event)

    def _render(self, event: e.Event) -> bool:
        match event:
            case e.UserMessage() | e.Nudged():
                self._add_user(event.text)
            case e.Replied():
                if event.text.strip() or event.cells:  # providers reject an empty message
                    self._rendered.append(self._assistant(event))
            case e.CellFinished():
                shown = self.configured.observation.replace("$output", event.output)
                if event.cell in self._calls:
                    result = {"role": "tool", "tool_call_id": event.cell, "content": shown}
                    self._rendered.append(result)
                elif event.answer is None:
                    self._add_user(shown)
            case e.Configured() | e.Spent() | e.Checked() | e.Notice() | e.TurnEnded():
                return False
            case _:
                assert_never(event)
        return True

    def _add_user(self, text: str) -> None:
        """Many chat templates insist that user and assistant alternate."""
        if self._rendered and self._rendered[-1]["role"] == "user":
            text = f"{self._rendered.pop()['content']}\n\n{text}"
        self._rendered.append({"role": "user", "content": text})

    def _assistant(self, reply: e.Replied) -> e.Json:
        own = reply.model == self.configured.model  # signatures mean nothing to another model
        message = {"role": "assistant", "content": reply.text, **(reply.extra if own else {})}
        if reply.fenced or not reply.cells:
            return message
        if not self.configured.tools:
            parts = [reply.text, *(fence(cell.code) for cell in reply.cells)]
            return message | {"content": "\n".join(parts).strip()}
        self._calls |= {cell.id for cell in reply.cells}
        calls = [_call(cell) | (cell.extra if own else {}) for cell in reply.cells]
        return message | {"content": reply.text or None, "tool_calls": calls}


def _call(cell: e.Cell) -> e.Json:
    function = {"name": TOOL, "arguments": json.dumps({"code": cell.code}, ensure_ascii=False)}
    return {"id": cell.id, "type": "function", "function": function}


class Turn:
    """What the loop needs to go on, derived from the log alone so that any run can resume."""

    def __init__(self) -> None:
        self.reply: e.Replied | None = None
        self.pending: list[e.Cell] = []  # of that reply, and still without a result
        self.answer: str | None = None  # given, and not yet accepted
        self.ended: e.TurnEnded | None = None
        self.failed_checks = 0
        self.unusable = 0  # replies in a row with neither an answer nor a cell that could run
        self.repeats = 0  # times in a row that the same cell had the same result
        self.outcome: tuple[str, e.CellStatus, str] | None = None

    def apply(self, event: e.Event) -> None:
        match event:
            case e.UserMessage():
                self.answer = self.ended = None
                self._forgive()
            case e.Replied():
                self.reply, self.pending, self.ended = event, list(event.cells), None
                answers = not (event.cells or event.cut_off)
                self.answer = (event.text.strip() or None) if answers else None
                usable = self.answer or any(not cell.problem for cell in event.cells)
                self.unusable = 0 if usable else self.unusable + 1
            case e.CellFinished():
                # Tracebacks differ in the cell's number, so only the last line counts.
                failed = event.status != "ok"
                result = event.output.rstrip().rpartition("\n")[2] if failed else event.output
                outcome = self.pending.pop(0).code, event.status, result
                self.repeats = self.repeats + 1 if outcome == self.outcome else 1
                self.outcome = outcome
                if event.answer is not None:
                    self.answer, self.repeats = event.answer, 0
            case e.Checked(passed=False):
                self.answer = None
                self.failed_checks += 1
            case e.TurnEnded():
                self.ended = event
                self._forgive()

    def _forgive(self) -> None:
        self.failed_checks = self.unusable = self.repeats = 0
