"""This module turns a proxied conversation into session events, for the judge and the trainer."""

import json
from collections.abc import Iterator

from prime.core import events as e
from prime.core.pictures import pictures_in
from prime.server.proxy.conversation import ProxiedConversation
from prime.server.proxy.dialect import text_of

_ALL = 2**31 - 1


class ProxyTranscript:
    """A transcript converts messages to events, numbering steps and matching results to calls."""

    def __init__(self, last: e.Replied | None) -> None:
        """Continue from the session's last reply, if it has one."""
        self.step = last.step if last else 0
        self._pending = [cell.id for cell in last.cells] if last else []

    def events_for(
        self, conversation: ProxiedConversation, start: int, end: int
    ) -> Iterator[e.Event]:
        """Yield the events for the messages from `start` up to `end`."""
        for at, message in enumerate(conversation.messages[start:end], start):
            text = text_of(message)
            call = message.get("tool_call_id")
            if message["role"] == "assistant":
                yield from self.replied(message, "")
            elif message["role"] == "user":
                words, added = conversation.words(at)
                pictures = [each for each in pictures_in(message) if each.startswith("data:")]
                if words or at == conversation.task_at:
                    yield e.UserMessage(words, note=added, pictures=pictures)
                else:
                    yield e.Nudged(added, observed=True)
                    yield from map(e.Shown, pictures)
            elif call in self._pending:
                self._pending.remove(call)
                yield e.CellFinished(call, "error" if message.get("is_error") else "ok", text)
            else:
                yield e.Nudged(text, observed=True)

    def replied(self, message: e.Json, model: str, *, cut_off: bool = False) -> Iterator[e.Event]:
        """Yield a reply's events. An empty `model` means that Prime did not see it generated."""
        yield from (e.CellFinished(call, "lost", "") for call in self._pending)
        cells = list(map(_cell, message.get("tool_calls") or []))
        self.step += 1
        self._pending = [cell.id for cell in cells]
        reasoning = str(message.get("reasoning_content", ""))
        yield e.Replied(model, text_of(message), cells, reasoning, cut_off=cut_off, step=self.step)

    def rewritten(self, conversation: ProxiedConversation) -> e.Compacted:
        """Return a compaction that replaces the earlier messages, which the client has changed."""
        earlier = conversation.messages[: conversation.answered]
        preface = "\n\n".join(
            f"{each['role']}: {text_of(each)} {json.dumps(each.get('tool_calls') or '')[1:-1]}"
            for each in earlier
        )
        return e.Compacted("", preface, _ALL, 0, "", _ALL, len(preface) // 4)


def _cell(call: e.Json) -> e.Cell:
    """Convert a call to a cell, whose `extra` keeps the call so that a request can be rebuilt."""
    custom = call.get("custom") or {}
    function = call.get("function") or {
        "name": custom.get("name"),
        "arguments": custom.get("input"),
    }
    code = f"{function['name']}({function['arguments']})"
    return e.Cell(call["id"], code, extra={"function": function})
