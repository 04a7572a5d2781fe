"""The frame. It takes typing at once, and loads all that is behind the prompt meanwhile."""

import asyncio
import importlib
import signal
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, ClassVar

from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.widgets import Static

from prime.core.errors import PrimeError
from prime.core.events import MAX_MESSAGE_CHARACTERS
from prime.tui.driver import PasteDriver
from prime.tui.formats import one_line, safe
from prime.tui.prompt import Prompt
from prime.tui.suggestions import Suggestions

if TYPE_CHECKING:
    from prime.tui.chat import Chat

_QUIT_SECONDS = 2  # from one Ctrl+C to the second


class PrimeApp(App[None]):
    CSS_PATH = "prime.tcss"
    TITLE = "Prime"
    ENABLE_COMMAND_PALETTE = False  # ours is made from the slash commands
    AUTO_FOCUS = "Prompt, Input"
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (120, "wide")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "command('interrupt')"),
        Binding("ctrl+c", "cancel"),
        Binding("ctrl+q", "quit"),  # Textual's own would overtake the keys before it
    ]

    def __init__(
        self,
        cwd: str | None,
        flags: dict[str, Any],
        *,
        theme: str = "textual-dark",
        session: str | None = None,
        task: str | None = None,
    ) -> None:
        super().__init__(driver_class=PasteDriver)
        self.theme = theme
        self.prompt = Prompt(Suggestions())
        self.chat: Chat | None = None
        self.failure: PrimeError | OSError | None = None  # to start
        self._remark = Static(id="remark")
        self._start = cwd, flags, session
        self._task_given = task
        self._in_order = asyncio.Lock()
        self._under_way: list[str] = []
        self._withdrawn: list[str] = []
        self._loaded = asyncio.Event()
        self._cancelled = -float("inf")

    def compose(self) -> ComposeResult:
        yield Horizontal(id="stage")
        yield Static(id="waiting")
        yield self._remark
        yield self.prompt.suggestions
        yield self.prompt
        yield Static(id="status")

    def on_mount(self) -> None:
        self.call_after_refresh(self.run_worker, self._load)
        if not self.is_headless:
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.exit, None, 143)

    async def on_unmount(self) -> None:
        if self.chat:
            self._withdrawn = self.chat.take_back() if self.chat.link.owned else []
            await self.chat.link.close()

    @property
    def unsent(self) -> list[str]:
        """All that was typed and that no agent has read."""
        messages = [text for text in self._under_way if not text.startswith("/")]
        return [text for text in (*self._withdrawn, *messages, self.prompt.message) if text.strip()]

    def attempt(self, work: "Callable[[Chat], Awaitable[object]]", typed: str = "") -> None:
        """Do something for the user. If it fails they see why, and get back what they typed."""

        async def run() -> None:
            async with self._in_order:
                await self._loaded.wait()
                assert self.chat
                self.tell("")
                try:
                    await work(self.chat)
                except (PrimeError, OSError) as error:
                    self.complain(str(error))
                    self.prompt.give_back(typed)
                self._under_way.remove(typed)

        self._under_way.append(typed)
        self.run_worker(run())

    def complain(self, text: str) -> None:
        self.tell(f"✗ {text}", "$text-error")

    def tell(self, text: str, style: str = "$text-primary") -> None:
        """Above the prompt, until the user does the next thing."""
        if (said := safe(text, style)) != self._remark.content:
            self._remark.update(said)
            self._remark.display = bool(text)

    def alert(self, text: str) -> None:
        """A desktop notification where the terminal makes them, and the bell."""
        if self._driver:
            self._driver.write(f"\x1b]9;Prime: {one_line(text, 120)}\x1b\\")
        self.bell()

    def on_prompt_submitted(self, message: Prompt.Submitted) -> None:
        self.attempt(lambda chat: chat.submit(message.text, queue=message.queue), message.text)

    def on_paste_refused(self) -> None:
        self.complain(
            f"The paste is over {MAX_MESSAGE_CHARACTERS:,} characters, and was left out. "
            "Save it in a file, and name that with @."
        )

    def on_prompt_withdraw(self) -> None:
        if self.chat:
            self.chat.withdraw()

    def on_text_area_changed(self) -> None:
        if self.chat:
            self.chat.status.label_prompt()

    def action_command(self, name: str, argument: str = "") -> None:
        if len(self.screen_stack) == 1:
            self.attempt(lambda chat: chat.run(name, argument))

    def action_page(self, direction: int) -> None:
        if self.chat:
            self.chat.conversation.action_page(direction)

    def action_cancel(self) -> None:
        if self.prompt.text:
            self.prompt.put_away()
        elif time.monotonic() - self._cancelled < _QUIT_SECONDS:
            self.exit()
        else:
            self._cancelled = time.monotonic()
            self.attempt(self._interrupt_and_warn)

    async def _interrupt_and_warn(self, chat: "Chat") -> None:
        shown = chat.status.viewed
        await chat.run(
            "stop" if shown and shown.name and shown.status == "running" else "interrupt"
        )
        self.tell("Ctrl+C twice quits.")

    async def _load(self) -> None:
        module = await asyncio.to_thread(importlib.import_module, "prime.tui.chat")
        cwd, flags, session = self._start
        try:
            self.chat = chat = module.Chat(self, cwd, session, flags)
            await chat.begin(session)
        except (PrimeError, OSError) as error:
            self.failure = error
            self.exit()
            return
        self._loaded.set()
        if self._task_given:
            self.prompt.past.append(self._task_given)
            self.post_message(Prompt.Submitted(self._task_given))
        elif not self.prompt.past and not self.prompt.text:  # else it would catch their typing
            self.attempt(lambda chat: chat.ask_for_model())
