"""The main screen once it has loaded: what the user types goes to a session, or to a command."""

import asyncio
from typing import TYPE_CHECKING, Any

from textual.containers import Vertical
from textual.content import Content
from textual.widget import MountError

from prime.app.controls import SessionControls
from prime.app.local_controls import LocalControls
from prime.app.remote.controls import RemoteControls
from prime.core import events as e
from prime.core.errors import UsageError
from prime.runtime.runtime import Runtime
from prime.store.inbox import check_message
from prime.tools.user_messages import COMMAND, compose, find_command, find_commands
from prime.tui.commands import COMMANDS
from prime.tui.conversation import Conversation
from prime.tui.formats import one_line
from prime.tui.prompt import PYTHON, SHELL, typed_as
from prime.tui.session_link import SessionLink
from prime.tui.status import StatusDisplay

if TYPE_CHECKING:
    from prime.tui.app import PrimeApp

_ALIASES = {"exit": "quit", "clear": "new", "undo": "rewind"}
_RECALLED_SESSIONS = 30
_HINTS = f"/ commands · @ files · {SHELL} shell · {PYTHON} Python · F2 agents and variables"


class Chat:
    def __init__(
        self, app: "PrimeApp", cwd: str | None, session: str | None, flags: dict[str, Any]
    ) -> None:
        controls = _open_controls(cwd, session, flags)
        self.app, self.controls = app, controls
        self.link = SessionLink(self.controls, self._on_event, self._fail)
        self.conversation, self.status = Conversation(self.link), StatusDisplay(app, self.link)
        self.side = Vertical(self.status.agents, self.status.variables, id="side")
        self._asked_for_model = False

    async def begin(self, session: str | None) -> None:
        app, controls = self.app, self.controls
        await self.open(session)
        await app.query_one("#stage").mount(self.conversation, self.side)
        await app.mount(self.status.request, after="#stage")
        app.run_worker(self.conversation.pulse.beat(self._draw, app.complain))
        app.run_worker(self.status.pulse.beat(self._poll, app.complain))
        for command in COMMANDS.values():
            if command.key and command.key != "escape":
                app.bind(command.key, f"command('{command.name}')")
        suggestions = app.prompt.suggestions
        own = await asyncio.to_thread(find_commands, controls.workspace(self.link.session))
        suggestions.commands = {name: command.about for name, command in COMMANDS.items()}
        for name, entry in own.items():
            suggestions.commands.setdefault(name, one_line(entry.description, 100))
        suggestions.find_paths = lambda: asyncio.to_thread(controls.paths, self.link.session)
        app.run_worker(self._recall())

    async def open(self, session: str | None) -> None:
        """Show a session, or with None a new one."""
        info = self.controls.info(session) if session else None
        if info and info.is_subagent:
            raise UsageError(f"{info.id} is a subagent. Open the session above it, {info.parent}.")
        await self.link.move_to(info.id if info else None)
        if isinstance(self.controls, RemoteControls):
            self.link.host()  # which there only follows it
        self.look_at(self.link.session)

    def look_at(self, agent: str | None, name: str | None = None) -> None:
        self.link.agent = agent
        folder = one_line(self.controls.workspace(self.link.session).name, 60)
        heading = f"Subagent {name}" if name else "Prime"
        self.conversation.welcome.update(
            Content.assemble((heading, "bold $text-accent"), f" in {folder}\n", (_HINTS, "dim"))
        )
        self.refresh()

    def refresh(self) -> None:
        self.conversation.pulse.poke()
        self.status.pulse.poke()

    async def submit(self, text: str, *, queue: bool = False) -> None:
        request = self.status.request
        if not text.strip():
            if request.request and not request.is_vertical_scroll_end:
                request.scroll_page_down(animate=False)
            elif request.was_seen:
                await self.run("allow")
        elif (command := COMMAND.fullmatch(text.rstrip())) and not self._is_users(
            command[1].lower()
        ):
            await self.run(command[1].lower(), command[2] or "")
        elif request.was_seen and not (queue or text.startswith((SHELL, PYTHON))):
            await self.run("deny", text)
        else:
            await self._send(text, queue=queue)

    async def _send(self, text: str, *, queue: bool) -> None:
        is_cell = text.startswith((SHELL, PYTHON))
        body = _code_of(text) if is_cell else text.strip()
        check_message(body.removeprefix(SHELL) if is_cell else body)
        await self.ask_for_model()
        session = self.link.started()
        agent = self.link.agent or session
        if is_cell and agent != session:
            raise UsageError("Your cells run in the main agent's kernel. Esc goes back to it.")
        if is_cell:
            self.controls.run_cell(session, body)
        else:
            message = await asyncio.to_thread(compose, text, self.controls.workspace(session))
            self.controls.send(
                agent,
                message.text.strip(),
                queue=queue,
                pictures=message.pictures,
                typed=message.typed,
            )
        self.posted()

    def _is_users(self, name: str) -> bool:
        folder = self.controls.workspace(self.link.session)
        return name not in COMMANDS.keys() | _ALIASES.keys() and bool(find_command(name, folder))

    def posted(self) -> None:
        self.link.host()
        self.conversation.action_jump(to_end=True)
        self.refresh()

    async def run(self, name: str, argument: str = "") -> None:
        if (name := _ALIASES.get(name, name)) not in COMMANDS:
            raise UsageError(
                f"There is no command /{name}. F1 lists them. To send it, put a space first."
            )
        await COMMANDS[name].run(self, argument.strip())
        self.refresh()

    async def ask_for_model(self) -> None:
        """At the first run. If the user picks none, the best that is found is used."""
        if not self._asked_for_model:
            self._asked_for_model = True
            settings = self.controls.settings(self.link.session)
            if not (settings.model or settings.base_url or settings.server):
                await self.run("model")

    def withdraw(self) -> None:
        """Take what the agent has not read back into the prompt."""
        for text in reversed(self.take_back()):
            self.app.prompt.give_back(text)
        self.refresh()

    def take_back(self) -> list[str]:
        unread = self.controls.withdraw(self.link.session) if self.link.session else []
        return [
            typed_as(e.UserCell(x) if kind == "cell" else e.UserMessage(x)) for kind, x in unread
        ]

    async def _draw(self) -> None:
        try:
            await self.conversation.update()
        except MountError:
            if self.app.is_running and self.conversation.is_attached:  # else it has begun to quit
                raise

    async def _poll(self) -> None:
        await self.status.update()
        overview = self.status.overview
        working = any(agent.status == "running" for agent in overview.agents)
        self.status.pulse.busy = working or bool(overview.unread)
        self.conversation.pulse.poke()

    async def _recall(self) -> None:
        def read() -> list[str]:
            sessions = self.controls.sessions(here=True, limit=_RECALLED_SESSIONS)
            events = self.controls.read.typed([info.id for info in sessions])
            return list(map(typed_as, events))

        self.app.prompt.past[:0] = await asyncio.to_thread(read)

    def _on_event(self, news: e.Record | e.Live) -> None:
        if news.session == self.link.agent:
            self.conversation.pulse.poke()
        if isinstance(news, e.Record) and news.session == self.link.session:
            self.status.turn_ended |= isinstance(news.event, e.TurnEnded)
        if isinstance(news, e.Record | e.Progress):
            self.status.pulse.poke()

    def _fail(self, problem: str) -> None:
        self.app.complain(problem)
        self.withdraw()


def _code_of(text: str) -> str:
    if text.startswith(PYTHON):
        return text.removeprefix(PYTHON).strip()
    return f"%%bash\n{text[1:].strip()}" if "\n" in text.strip() else text.strip()


def _open_controls(cwd: str | None, session: str | None, flags: dict[str, Any]) -> SessionControls:
    """Apply `--cwd` and `--variant` to new sessions and the one named, and to no other."""
    if url := flags.get("server"):
        return RemoteControls(url, cwd, flags)
    controls = LocalControls(Runtime(cwd, {"wait_for_approval": True} | flags))
    controls.confine_variant_flag(session)
    if session:
        controls.adopt(session)
    return controls
