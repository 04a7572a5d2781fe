"""A proxied conversation as the events of a session, which the judge and the trainer read."""

import json
from collections.abc import Iterator

from prime.core import events as e
from prime.core.pictures import pictures_in
from prime.server.proxy.conversation import ProxiedConversation
from prime.server.proxy.dialect import text_of

_ALL = 2**31 - 1


class ProxyTranscript:
    def __init__(self, last: e.Replied | None) -> None:
        """It goes on from the session's last reply."""
        self.step = last.step if last else 0
        self._pending = [cell.id for cell in last.cells] if last else []

    def said(self, conversation: ProxiedConversation, start: int, end: int) -> Iterator[e.Event]:
        for at, message in enumerate(conversation.messages[start:end], start):
            text, call = text_of(message), message.get("tool_call_id")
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

    def replied(self, message: e.Json, model: str, cut_off: bool = False) -> Iterator[e.Event]:
        """With no `model`, Prime did not see it being made."""
        yield from (e.CellFinished(call, "lost", "") for call in self._pending)
        cells = list(map(_cell, message.get("tool_calls") or []))
        self.step, self._pending = self.step + 1, [cell.id for cell in cells]
        reasoning = str(message.get("reasoning_content", ""))
        yield e.Replied(model, text_of(message), cells, reasoning, cut_off=cut_off, step=self.step)

    def rewritten(self, conversation: ProxiedConversation) -> e.Compacted:
        """The client has changed what came before its new messages."""
        earlier = conversation.messages[: conversation.answered]
        preface = "\n\n".join(
            f"{each['role']}: {text_of(each)} {json.dumps(each.get('tool_calls') or '')[1:-1]}"
            for each in earlier
        )
        return e.Compacted("", preface, _ALL, 0, "", _ALL, len(preface) // 4)


def _cell(call: e.Json) -> e.Cell:
    """Its `extra` has the call as it was made, from which a request is rebuilt."""
    custom = call.get("custom") or {}
    function = call.get("function") or {
        "name": custom.get("name"),
        "arguments": custom.get("input"),
    }
    code = f"{function['name']}({function['arguments']})"
    return e.Cell(call["id"], code, extra={"function": function})
