"""The log, read as a conversation: the events that count, and the messages that they make."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import assert_never

import msgspec
from msgspec.structs import replace

from prime.agent.prompts import TOOL, fence
from prime.core import events as e
from prime.core.pictures import picture_part, text_part
from prime.core.text import clip

Said = e.UserMessage | e.Nudged | e.Replied | e.CellFinished | e.Recalled | e.Shown


def kept_spans(rewinds: Sequence[e.Record], last: int) -> list[tuple[int, int]]:
    """What rewinds have left of a log, each span as the number before it and its last number."""
    spans = []
    for record in reversed(rewinds):
        if isinstance(record.event, e.Rewound) and record.number <= last:  # else it was undone
            spans.append((record.number, last))
            last = record.event.to
    return [(0, last), *reversed(spans)]


def effective(records: Sequence[e.Record]) -> list[e.Record]:
    """A whole log, less what rewinds have taken back. A rewind can take back another."""
    spans = kept_spans(records, len(records))
    return [record for after, until in spans for record in records[after:until]]


class MessageHistory:
    """The messages of the next request. Fed a log up to any point, it rebuilds that request."""

    def __init__(self, past: Iterable[e.Event] = ()) -> None:
        self.configured = e.Configured("", [], [], "$output", {})
        self.summary = self.preface = ""  # of what compactions have dropped
        self.dropped_words: list[str] = []  # the user's, among that
        self.said: list[Said] = []
        self._render_all()
        for event in past:
            self.apply(event)

    def all(self) -> list[e.Json]:
        return self.configured.opening + self._illustrated()

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def apply(self, event: e.Event) -> None:
        match event:
            case e.Configured():  # perhaps another model, with the other kind of cell
                # The same settings again say that the provider has refused its signatures.
                self._drop_reasoning(_as_foreign if event == self.configured else _unbound)
                self.configured = event
                self._render_all()
            case e.Compacted():
                self._compact(event)
                self._drop_reasoning(_unbound)
                self._render_all()
            case e.UserMessage() | e.Nudged() | e.Replied() | e.CellFinished():
                self.said.append(event)
                self._render(event)
            case e.Shown(screen=None):
                self.said.append(event)
                self._render(event)
            case e.Recalled():
                if event.examples:  # before the task, which is the last that the user said
                    tasks = [n for n, s in enumerate(self.said) if isinstance(s, e.UserMessage)]
                    self.said.insert(max(tasks, default=0), event)
                    self._drop_reasoning(_unbound)
                    self._render_all()
                if event.text:
                    self.apply(e.Nudged(event.text))

    def size_after(self, compaction: e.Compacted) -> int:
        trial = MessageHistory([self.configured])
        trial.said, trial.dropped_words = self.said, self.dropped_words[-1:]
        trial.apply(compaction)
        return trial.size

    def _drop_reasoning(self, without: Callable[[e.Replied], e.Replied]) -> None:
        self.said = [without(said) if isinstance(said, e.Replied) else said for said in self.said]

    def _compact(self, event: e.Compacted) -> None:
        every = [
            replace(said, text=event.shortened[at]) if at in event.shortened else said
            for at, said in enumerate(self.said)
        ]
        dropped, kept = every[: event.dropped], every[event.dropped :]
        self.dropped_words += [said.text for said in dropped if isinstance(said, e.UserMessage)]
        self.summary, self.preface, self.said = event.summary, event.preface, kept
        latest = max((n for n, s in enumerate(kept) if isinstance(s, e.UserMessage)), default=0)
        for index, said in enumerate(kept):
            if isinstance(said, e.CellFinished):
                blank = index < event.blanked and len(said.output) > len(event.stub)
                kept[index] = replace(
                    said, output=event.stub if blank else clip(said.output, event.clip)
                )
            elif isinstance(said, e.Nudged):
                kept[index] = replace(said, text=clip(said.text, event.clip))
            elif isinstance(said, e.Shown) and index < event.blanked:
                kept[index] = replace(said, picture="")
            elif isinstance(said, e.UserMessage) and index < min(event.blanked, latest):
                kept[index] = replace(said, pictures=[])

    def _render_all(self) -> None:
        self._rendered: list[e.Json] = []
        self._calls: dict[str, str] = {}  # by cell, the id of each rendered tool call
        self._pictures: list[str] = []  # since the last reply
        self.has_pictures = False
        self.opening_size = size_of([self.configured.opening, self.configured.tools])
        self.size = 0  # of the conversation, which follows the opening
        self._ends_with_note = bool(self.preface)
        if self.preface:
            self._add_user(self.preface)
            untasked = not (self.said and isinstance(self.said[0], e.UserMessage))
            if self.configured.acknowledgement and untasked and self.dropped_words:
                self._render(e.UserMessage(self.dropped_words[-1]))
        for event in self.said:
            self._render(event)

    def _render(self, event: Said) -> None:
        match event:
            case e.UserMessage():
                if self._ends_with_note and (noted := self.configured.acknowledgement):
                    self._add({"role": "assistant", "content": noted})
                self._add_user(f"{event.text}\n\n{event.note}" if event.note else event.text)
                self._add_pictures(event.pictures)
            case e.Shown():
                self._add_pictures([event.picture] if event.picture else [])
            case e.Nudged():
                self._add_user(event.text)
            case e.Recalled():
                for task, code in event.examples:
                    self._render(e.UserMessage(task))
                    self._add({"role": "assistant", "content": fence(code)})
            case e.Replied():
                if event.text.strip() or event.cells:  # providers reject an empty message
                    self._add(self._assistant(event))
            case e.CellFinished():
                shown = self.configured.observation.replace("$output", event.output)
                if call := self._calls.get(event.cell):
                    self._add({"role": "tool", "tool_call_id": call, "content": shown})
                elif event.answer is None:
                    self._add_user(shown)
            case _:
                assert_never(event)
        self._ends_with_note = isinstance(event, e.Nudged)

    def _add(self, message: e.Json) -> None:
        if self._pictures and message["role"] == "assistant":
            self._rendered, self._pictures = self._illustrated(), []
        self._rendered.append(message)
        self.size += size_of(message)

    def _add_pictures(self, pictures: list[str]) -> None:
        self._pictures += pictures
        if not self.configured.unseen:
            self.size += sum(map(size_of_picture, pictures))
            self.has_pictures |= bool(pictures)

    def _illustrated(self) -> list[e.Json]:
        """Pictures go in the last message before a reply: few providers let a tool return one."""
        if not self._pictures:
            return self._rendered
        earlier, texts = self._rendered, list[str]()
        if earlier and earlier[-1]["role"] == "user":
            earlier, texts = earlier[:-1], [earlier[-1]["content"]]
        content: str | list[e.Json] = [*map(text_part, texts), *map(picture_part, self._pictures)]
        if self.configured.unseen:
            content = "\n\n".join([*texts, self.configured.unseen])
        return [*earlier, {"role": "user", "content": content}]

    def _add_user(self, text: str) -> None:
        """Many chat templates insist that user and assistant alternate."""
        if self._rendered and self._rendered[-1]["role"] == "user":
            self.size -= size_of(self._rendered[-1])
            text = f"{self._rendered.pop()['content']}\n\n{text}"
        self._add({"role": "user", "content": text})

    def _assistant(self, reply: e.Replied) -> e.Json:
        own = reply.model == self.configured.model  # signatures mean nothing to another model
        message = {"role": "assistant", "content": reply.text, **(reply.extra if own else {})}
        if reply.fenced or not reply.cells:
            return message
        if not self.configured.tools:
            parts = [reply.text, *(fence(cell.code) for cell in reply.cells)]
            return message | {"content": "\n".join(parts).strip()}
        self._calls |= {x.id: x.id if own else _plain_id(reply, x) for x in reply.cells}
        calls = [_call(self._calls[x.id], x.code) | (x.extra if own else {}) for x in reply.cells]
        return message | {"content": reply.text or None, "tool_calls": calls}


def size_of(value: object) -> int:
    """In bytes of JSON, which track tokens across scripts better than characters do."""
    return len(msgspec.json.encode(value))


def size_of_picture(picture: str) -> int:
    """A little more than its tokens, so that a full context is within providers' other limits."""
    return max(6000, len(picture) // 30)


def as_text(event: e.Event) -> str:
    """What was said, for a summary or a search."""
    match event:
        case e.UserMessage():
            return f"User: {event.text}"
        case e.Replied():
            cells = [] if event.fenced else [fence(cell.code) for cell in event.cells]
            return "\n".join([f"Agent: {event.text}".strip(), *cells])
        case e.CellFinished():
            answer = "" if event.answer is None else f"\nAnswer: {event.answer}"
            return f"Output: {event.output}{answer}"
        case e.Nudged():
            return f"Note: {event.text}"
        case e.Asked(purpose="ask"):
            return f"Answer to ask(): {event.text}"
        case _:
            return ""


def context_text(event: e.Event) -> str:
    """All that it brings before the model."""
    match event:
        case e.Configured():
            return "\n".join(message["content"] for message in event.opening)
        case e.Recalled():
            return "\n".join([event.text, *(part for each in event.examples for part in each)])
        case e.Replied():
            return f"{event.reasoning}\n{as_text(event)}"
        case e.UserMessage():
            return f"{as_text(event)}\n{event.note}"
        case e.Compacted():
            return event.preface
        case _:
            return as_text(event)


def _unbound(reply: e.Replied) -> e.Replied:
    """Drop Claude's thinking, which it refuses once anything before that has changed."""
    formats = [str(each.get("format")) for each in reply.extra.get("reasoning_details", [])]
    is_bound = "thinking_blocks" in reply.extra or any("anthropic" in each for each in formats)
    return replace(reply, extra={}) if is_bound else reply


def _as_foreign(reply: e.Replied) -> e.Replied:
    return replace(reply, model="")


def _plain_id(reply: e.Replied, cell: e.Cell) -> str:
    """Return an id for another model's call that every provider takes. Mistral is the strictest."""
    return hashlib.sha256(f"{reply.step} {cell.id}".encode()).hexdigest()[:9]


def _call(call_id: str, code: str) -> e.Json:
    function = {"name": TOOL, "arguments": json.dumps({"code": code}, ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}
