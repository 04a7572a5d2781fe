"""Keep the request within the window.

A very long message becomes a variable. Then old outputs are dropped, and then steps are summarised.
"""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from prime.agent.history import Said, as_text, size_of, size_of_picture
from prime.agent.model_requests import ModelRequests
from prime.agent.resources import AgentResources
from prime.agent.variant_hooks import VariantHooks
from prime.core.events import CellFinished, Compacted, Notice, Replied, Shown, Spent, UserMessage
from prime.core.text import clip
from prime.models.base import ModelError, Overflow
from prime.models.model import Model

ASSUMED_WINDOW = 128_000  # where nobody says; an overflow corrects it

_PREVIEW_CHARACTERS = 8000
_FRAME_BYTES = 50  # around the text of a message: its role, and the id of its call

# As fractions of the room, which is what the opening leaves of the window or the ceiling.
_FULL = 0.75
_ROOMY = 0.5  # if dropping outputs gets to this, no summary is made
_RECENT = 0.2
_SUMMARY = 0.1
_USERS_WORDS = 0.4
_INVENTORY = 0.04
_PREVIEW = 0.1  # of a message that has become a variable
_GROWTH = 0.1  # before what could not be brought under _FULL is compacted again


class Compactor:
    def __init__(
        self,
        resources: AgentResources,
        requests: ModelRequests,
        hooks: VariantHooks,
        inventory: Callable[[], Awaitable[list[list[str]]]],
    ) -> None:
        """`inventory` lists the variables and the subagents, which a summary must keep."""
        self._keep_text = resources.keep_text
        self._render = resources.config.prompts.render
        self._ceiling = resources.config.settings.context_ceiling
        self._recorder = resources.context.recorder
        self._messages = self._recorder.messages
        self._requests = requests
        self._hooks = hooks
        self._inventory = inventory
        self._bytes_per_token = 3.0
        self._settled = 0  # the size after the last compaction

    def tokens(self, model: Model) -> int:
        return min(model.profile.window or ASSUMED_WINDOW, self._ceiling)

    def _room(self, model: Model) -> int:
        """In bytes."""
        whole = self.tokens(model) * self._bytes_per_token
        return int(max(whole - self._messages.opening_size, whole / 4))

    def _request_size(self) -> int:
        return self._messages.opening_size + self._messages.size

    def calibrate(self, spent: Spent) -> None:
        """Learn from the count of the request that was just made."""
        if not spent.estimated:
            self._bytes_per_token = min(self._request_size() / spent.input_tokens, 4.5)

    async def make_room(self, model: Model) -> None:
        room = self._room(model)
        full = min(max(_FULL * room, self._settled + _GROWTH * room), 0.9 * room)
        if self._recorder.state.focus is not None or self._messages.size > full:
            await self._compact(room)

    async def recover(self, model: Model, overflow: Overflow) -> None:
        """The window is smaller than it was thought to be."""
        size = self._messages.size
        guess = int(0.85 * self._request_size() / self._bytes_per_token)
        model.narrow(min(guess, overflow.window or guess))
        self._recorder.record(Notice(f"The request did not fit {model.name}, so it is compacted."))
        await self._compact(self._room(model))
        if self._messages.size >= size:
            raise ModelError(
                f"{model.name}: {overflow}. The task and instructions cannot be made shorter: "
                "use a model with a larger window."
            )

    async def _compact(self, room: int) -> None:
        messages, focus = self._messages, self._recorder.state.focus
        if self._shorten_messages(room) and focus is None and messages.size <= _ROOMY * room:
            return
        recent = self._start_of_recent(room if focus is None else min(room, messages.size))
        stub, most = self._render("output_dropped"), int(_RECENT * room / 2)
        event = Compacted(messages.summary, messages.preface, 0, recent, stub, most)
        wanted = focus is not None or messages.size_after(event) > _ROOMY * room
        has_steps = any(isinstance(said, Replied) for said in messages.said[:recent])
        if wanted and (has_steps or size_of(messages.preface) > _FULL * room):
            summary = await self._summarise(recent, room, focus) or self._list_cells(recent, room)
            preface = await self._preface(summary, recent, room)
            summarised = Compacted(summary, preface, recent, 0, stub, most)
            if focus is not None or messages.size_after(summarised) < messages.size_after(event):
                event = summarised
        if messages.size_after(event) < messages.size or focus is not None:
            self._recorder.record(replace(event, tokens=self._tokens_after(event)))
        self._settled = messages.size

    def _shorten_messages(self, room: int) -> bool:
        """Move each message that is too long to keep into a variable. Return whether any was."""
        messages = self._messages
        shortened: dict[int, str] = {}
        inputs: dict[str, str] = {}
        for at, said in enumerate(messages.said):
            if isinstance(said, UserMessage) and size_of(said.text) > _USERS_WORDS * room:
                name = f"message_{len(self._recorder.state.inputs) + len(inputs) + 1}"
                ends = clip(said.text, min(int(_PREVIEW * room), _PREVIEW_CHARACTERS))
                text = self._render("shortened", name=name, length=f"{len(said.text):,}", ends=ends)
                if len(text) < len(said.text):
                    shortened[at], inputs[name] = text, self._keep_text(said.text)
        if shortened:
            event = Compacted(
                messages.summary, messages.preface, 0, 0, "", room, 0, shortened, inputs
            )
            notice = Notice(f"A message was too long to show, and is now `{'`, `'.join(inputs)}`.")
            self._recorder.record(replace(event, tokens=self._tokens_after(event)), notice)
        return bool(shortened)

    def _tokens_after(self, event: Compacted) -> int:
        size = self._messages.opening_size + self._messages.size_after(event)
        return int(size / self._bytes_per_token)

    def _start_of_recent(self, room: int) -> int:
        """Where the latest steps begin that fit their share. Calls stay with their results."""
        said, share = self._messages.said, _RECENT * room
        start, used = len(said), 0.0
        for index in reversed(range(len(said))):
            size = _size_as_message(said[index])
            used += min(size, share / 2) if isinstance(said[index], CellFinished | Shown) else size
            if used > share:
                break
            if isinstance(said[index], Replied | UserMessage):
                start = index
        return start

    async def _summarise(self, count: int, room: int, focus: str | None) -> str | None:
        old, most = self._messages.said[:count], int(_SUMMARY * room)
        texts = [as_text(said) for said in old]
        if own := await self._hooks.call("summarise", texts, self._messages.summary):
            return clip(own, most)
        if self._requests.model.profile.small:  # it would copy the steps out, and then imitate that
            return None
        each = int(_ROOMY * room)
        while each > 200 and size_of([clip(text, each) for text in texts]) > _ROOMY * room:
            each //= 2
        prompt = self._render(
            "summarise",
            words=most // 8,
            focus=self._render("summary_focus", focus=clip(focus, most)) if focus else "",
            earlier=self._messages.summary,
            steps=clip("\n".join(clip(text, each) for text in texts), int(_ROOMY * room)),
        )
        try:
            if summary := (await self._requests.aside(prompt, "summary")).strip():
                return clip(summary, most)
            problem = "It was empty"
        except ModelError as error:
            problem = str(error)
        self._recorder.record(Notice(f"No summary could be had, so cells are listed. {problem}"))
        return None

    def _list_cells(self, count: int, room: int) -> str:
        old, most = self._messages.said[:count], int(_SUMMARY * room)
        cells = [cell for said in old if isinstance(said, Replied) for cell in said.cells]
        listing = "\n".join(" ".join(cell.code.split())[:100] for cell in cells)
        earlier = self._messages.summary
        return clip(f"{earlier}\n{self._render('cells_run', cells=listing)}".strip(), most)

    async def _preface(self, summary: str, count: int, room: int) -> str:
        messages = self._messages
        words = [said.text for said in messages.said[:count] if isinstance(said, UserMessage)]
        words = [clip(each, int(_USERS_WORDS * room)) for each in messages.dropped_words] + words
        # The first and the latest always stay. Only a long conversation loses any between.
        left_out = 0
        used = size_of(words)
        while len(words) - left_out > 2 and used > _USERS_WORDS * room:
            left_out += 1
            used -= size_of(words[left_out])
        if left_out:
            words[1 : left_out + 1] = [self._render("words_left_out", count=left_out)]
        most = int(_INVENTORY * room)
        variables, subagents = (
            clip(", ".join(each), most) or "none" for each in await self._inventory()
        )
        return self._render(
            "compacted",
            words="\n\n".join(words),
            summary=summary,
            variables=variables,
            subagents=subagents,
        )


def _size_as_message(said: Said) -> int:
    if isinstance(said, Shown) and said.picture:
        return size_of_picture(said.picture)
    size = size_of([as_text(said), said.extra if isinstance(said, Replied) else {}]) + _FRAME_BYTES
    return size + sum(map(size_of_picture, said.pictures if isinstance(said, UserMessage) else []))
