"""What an interactive front end needs beyond the public `Client`."""

from pathlib import Path
from typing import Any

from prime.agent.prompts import ROOT_VARIANT
from prime.app import diffs
from prime.app.client import Client
from prime.app.reader import Reader
from prime.core.errors import UsageError
from prime.core.events import CompactionAsked, UserCell
from prime.core.picks import remember
from prime.core.settings import Settings, checked, load_settings
from prime.core.text import well_formed
from prime.models.choice import Address, chat_models, offers
from prime.sessions.files import FileTracker
from prime.sessions.session import options_for
from prime.store.contents import Contents
from prime.store.inbox import Resume, Stop, Switch
from prime.store.store import AgentInfo, SessionInfo


class Frontend(Client):
    def __init__(self, cwd: str | None, resumed: str | None, **settings: Any) -> None:
        """`cwd` is for new sessions and the one named. All others keep their own folders."""
        super().__init__(cwd, **settings)
        self._moved = self._whole(resumed).id if resumed and cwd else None
        self.read = Reader(self._store, self._home)
        self._contents = Contents(self._home.data / "files")

    def create(self) -> str:
        return self._store.create(self.workspace(None), ROOT_VARIANT.name)

    def workspace(self, session: str | None) -> Path:
        """It may no longer exist."""
        if session and session != self._moved:
            return Path(self.info(session).workspace)
        return self._cwd or Path.cwd()

    def settings(self, session: str | None) -> Settings:
        """As they would be if this process opened the session."""
        remembered = self._store.options(session) if session else {}
        return load_settings(self._home, self.workspace(session), self._flags, remembered)

    def model(self, session: str | None) -> str | None:
        running = session and self.info(session).status == "running"
        in_use = self._store.options(session).get("model") if session and running else None
        return in_use or self.settings(session).model

    def agents(self, session: str) -> list[AgentInfo]:
        return self._store.family(session)

    def run_cell(self, session: str, code: str) -> None:
        self._mail(self._whole(session).id, UserCell(code))

    def compact(self, session: str, focus: str) -> None:
        self._mail(session, CompactionAsked(well_formed(focus)))

    def resume(self, session: str) -> None:
        self._signal(session, Resume())

    def interrupt(self, agent: str) -> None:
        self._signal(agent, Stop(agent))

    def withdraw(self, session: str) -> list[tuple[str, str]]:
        return self._store.unread(session, withdraw=True)

    def has_unread(self, session: str) -> bool:
        return bool(self._store.unread(session))

    async def models(self, session: str | None) -> list[tuple[Address, str]]:
        return await offers(self.settings(session))

    async def address(self, session: str | None, text: str) -> Address:
        """Of a model that was typed as `name`, `name@url` or a server's URL."""
        settings = self.settings(session)
        if text.startswith(("http://", "https://")):
            checked({"base_url": text}, "what you typed")
            if not (names := await chat_models(text, None)):
                raise UsageError(f"{text} lists no model. Name one, as NAME@{text}.")
            return Address(names[0], text)
        address = Address.parse(text)
        checked({"base_url": address.url}, "what you typed")
        if address.url or not settings.model:
            return address
        return Address.of(settings.model, settings.base_url).beside(text)

    def switch_model(self, session: str | None, address: Address) -> None:
        """For this session from its next step, for the others here, and as the user's pick."""
        place = options_for(address, self.settings(session))
        self._flags.pop("context_window", None)
        self._flags |= place
        remember(self._home, model=address.name, base_url=address.url)
        if not session:
            return
        with self._claimed(session) as log:
            if log:
                options = self._store.options(session) | place
                options.pop("context_window", None)
                log.update(options=options)
            else:
                self._signal(session, Switch(address.name, address.url))

    def remember_theme(self, name: str) -> None:
        remember(self._home, theme=name)

    def diff(self, path: str, before: str | None, after: str | None) -> diffs.Diff:
        return diffs.diff(self._contents, path, before, after)

    def paths(self, session: str | None) -> list[str]:
        return FileTracker(self.workspace(session), self._home, []).paths()

    def _workspace(self, info: SessionInfo | None) -> Path:
        if not (folder := self.workspace(info.id if info else None)).is_dir():
            raise UsageError(f"{folder} is gone. Name another: prime --resume ID --cwd DIR")
        return folder
