"""A picker is a list to search and pick from, with an optional preview."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Vertical, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from prime.core.errors import PrimeError
from prime.tui.formats import one_line, safe
from prime_skills.entry import SkillError

T = TypeVar("T")

_MAX_LISTED = 300
_LABEL_WIDTH = 48  # up to which details are lined up
_PREVIEW_SECONDS = 0.08  # that a row must stay highlighted before it is previewed
_NO_MATCH = 3  # the rank of a choice that lacks one of the words


@dataclass(frozen=True)
class Choice(Generic[T]):
    """A choice is one row of a picker."""

    value: T
    label: str
    detail: str = ""
    lead: str = ""  # stands before the label
    hidden: str = ""  # more to search in, in folded case


class Picker(ModalScreen[T | None]):
    """A picker closes with the picked value. Subclasses supply `load`, and perhaps `preview`."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,ctrl+c", "dismiss"),
        Binding("up", "move(-1)"),
        Binding("down", "move(1)"),
        Binding("pageup", "page(-1)"),
        Binding("pagedown", "page(1)"),
    ]
    keys = "enter picks"
    placeholder = "Type to search"
    empty_message = "Nothing matches."
    legend = ""  # keys that the border has no room for
    has_preview = False

    def __init__(self, title: str, words: str = "") -> None:
        super().__init__(classes="previews" if self.has_preview else "")
        self.title = title
        self.search = Input(words, self.placeholder, compact=True, select_on_focus=False)
        self._list = OptionList(compact=True)
        self._note = Static("Looking…", id="note")
        self._preview = Static()
        self._choices: Sequence[Choice[T]] = []
        self._matches: list[Choice[T]] = []
        self._filtered: str | None = None  # the search text that the matches are for
        self._preview_lock = asyncio.Lock()
        self._list.can_focus = False

    async def load(self) -> None:
        """Find the choices, and pass them to `offer`, once or more."""
        raise NotImplementedError

    def preview(self, value: T) -> Content:
        """Return what to show beside the highlighted choice. This runs in a thread."""
        raise NotImplementedError

    async def pick(self, value: T | None) -> None:
        """Act on Enter, by default by closing with the value. It is None if nothing matched."""
        if value is not None and self.is_active:
            self.dismiss(value)

    def compose(self) -> ComposeResult:
        with Vertical(id="dialog") as dialog:
            dialog.border_title = safe(self.title or "")
            scroll = " · pgup/pgdn scroll" if self.has_preview else ""
            dialog.border_subtitle = Content(f"{self.keys}{scroll} · esc closes".lstrip(" ·"))
            yield self.search
            yield self._note
            with Container(id="columns"):
                yield self._list
                if self.has_preview:
                    yield VerticalScroll(self._preview, id="preview", can_focus=False)
            if self.legend:
                yield Static(safe(self.legend, "dim"))

    def on_mount(self) -> None:
        self.attempt(self.load)

    def offer(self, choices: Sequence[Choice[T]], start: T | None = None) -> None:
        """Replace the choices, and highlight `start`, or else the value highlighted before."""
        start = self.highlighted() if start is None else start
        self._choices = choices
        self._filter(start)

    def attempt(self, work: Callable[[], Awaitable[None]]) -> None:
        """Run the work in the background, and show any failure."""
        self.run_worker(self._run_showing_errors(work))

    def remark(self, text: str, style: str = "dim") -> None:
        """Show a line under the search box, or hide that line if the text is empty."""
        self._note.update(safe(text, style))
        self._note.display = bool(text)

    def on_input_changed(self, message: Input.Changed) -> None:
        message.stop()
        if self._filtered not in (None, self.search.value):
            self._filter(None)

    def on_input_submitted(self) -> None:
        self.attempt(self._pick)

    def on_option_list_option_selected(self) -> None:
        if not self.has_preview:  # there a click only previews
            self.on_input_submitted()

    def on_option_list_option_highlighted(self) -> None:
        if self.has_preview:
            self.run_worker(self._show_preview(self.highlighted()))

    def action_move(self, rows: int) -> None:
        if self._matches:
            at = (self._list.highlighted or 0) + rows
            self._list.highlighted = min(max(at, 0), len(self._matches) - 1)

    def action_page(self, direction: int) -> None:
        if self.has_preview:
            pane = self.query_one("#preview")
            pane.scroll_relative(y=direction * (pane.size.height - 1), animate=False)
        else:
            self.action_move(direction * self._list.size.height)

    async def _pick(self) -> None:
        if self._filtered not in (None, self.search.value):
            self._filter(None)
        await self.pick(self.highlighted())

    def highlighted(self) -> T | None:
        return self._matches[self._list.highlighted or 0].value if self._matches else None

    def _filter(self, start: T | None) -> None:
        self._filtered = self.search.value
        words = self._filtered.casefold().split()
        ranked = [(_rank(choice, words), choice) for choice in self._choices]
        ranked.sort(key=lambda pair: pair[0])
        matches = [choice for rank, choice in ranked if rank < _NO_MATCH]
        at = next((at for at, choice in enumerate(matches) if choice.value == start), 0)
        first = max(at - _MAX_LISTED // 2, 0)
        self._matches = matches[first : first + _MAX_LISTED]
        width = max(
            (len(each.lead + each.label) for each in self._matches if each.detail), default=0
        )
        self._list.set_options(_row(each, min(width, _LABEL_WIDTH)) for each in self._matches)
        self._list.highlighted = at - first if matches else None
        if not matches:
            self.remark(self.empty_message)
            self._preview.update("")
        elif len(matches) > _MAX_LISTED:
            self.remark(f"{_MAX_LISTED} of {len(matches):,} are listed. Type to find the others.")
        else:
            self.remark("")

    async def _show_preview(self, value: T | None) -> None:
        await asyncio.sleep(_PREVIEW_SECONDS)
        async with self._preview_lock:  # one at a time, as a thread cannot be cancelled
            if value is None or value != self.highlighted():
                return
            self._preview.update(safe("…", "dim"))
            try:
                shown = await asyncio.to_thread(self.preview, value)
            except (PrimeError, SkillError, OSError) as error:
                shown = safe(str(error), "$text-error")
            if self._preview.is_attached and value == self.highlighted():  # it may have closed
                self._preview.update(shown)
                self.query_one("#preview").scroll_home(animate=False)

    async def _run_showing_errors(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except (PrimeError, SkillError, OSError) as error:
            self.remark(f"✗ {error}", "$text-error")


class ListScreen(Picker[T]):
    """This picker offers choices that are known beforehand."""

    def __init__(self, title: str, choices: Sequence[Choice[T]], words: str = "") -> None:
        super().__init__(title, words)
        self._given = choices

    async def load(self) -> None:
        self.offer(self._given)


class Question(ListScreen[str]):
    """A question takes an answer that is picked, or else typed."""

    placeholder = "Type it"
    empty_message = ""

    async def load(self) -> None:
        self.set_class(not self._given, "typed")
        await super().load()

    async def pick(self, value: str | None) -> None:
        await super().pick(value or self.search.value.strip() or None)


def _rank(choice: Choice[T], words: list[str]) -> int:
    """Rank a choice by where the words are found, with 0 as the best.

    The order is: the start of the row, the rest of the row, the hidden text, nowhere.
    """
    text = ""
    for rank, more in enumerate((choice.lead or choice.label, f"{choice.label} {choice.detail}")):
        text += f" {more.casefold()}"
        if all(word in text for word in words):
            return rank
    return 2 if all(word in text or word in choice.hidden for word in words) else _NO_MATCH


def _row(choice: Choice[T], width: int) -> Content:
    lead = safe(choice.lead, "dim")
    detail = f"  {one_line(choice.detail, 200)}"
    return Content.assemble(
        lead, one_line(choice.label, 200).ljust(width - len(choice.lead)), (detail, "dim")
    )
