"""What an interactive front end needs beyond the public `Client`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from prime.app import diffs
from prime.app.client import Client
from prime.app.log_reader import LogReader
from prime.core.adapters import read_adapter
from prime.core.errors import UsageError
from prime.core.events import CompactionAsked, UserCell
from prime.core.picks import remember
from prime.core.project import SERVERS, SETTINGS, ProjectConfig
from prime.core.settings import Settings, checked, parse
from prime.core.text import well_formed
from prime.library.editor import LibraryEditor
from prime.library.library import Library
from prime.models.selection import ModelAddress, chat_models, offers
from prime.sessions.files.scanner import project_paths
from prime.sessions.sandboxing import Sandboxing
from prime.sessions.session import options_for
from prime.store.changes import Change
from prime.store.file_contents import FileContents
from prime.store.inbox import Resume, SetMode, Signal, Stop, Switch
from prime.store.store import AgentInfo, SessionInfo
from prime.tools.mcp_servers import McpCatalogue, entries_in, find_servers
from prime.variants import evidence
from prime.variants.promotions import promoted_files
from prime_archive.variant import ROOT, Variant

_MODEL_FLAGS = "model", "base_url", "api_key_env", "context_window", "prices", "skills"


class LocalControls(Client):
    def __init__(self, cwd: str | None, resumed: str | None, **settings: Any) -> None:
        """`cwd` is for new sessions and the one named. All others keep their own folders."""
        super().__init__(cwd, **{"wait_for_approval": True} | settings)
        self.grants, self.archive = self._store.grants, self._archive
        # It is for new sessions and the one named, so that another can be tried beside it.
        named = self._flags.pop("variant", None)
        self._chosen = None if named is None else self.archive.find(named)
        if resumed:
            self._pin(self._whole(resumed).id, self._chosen)
        self._moved = self._whole(resumed).id if resumed and cwd else None
        self.read = LogReader(self._store, self._home)
        self._contents = FileContents(self._home.file_copies)

    def create(self, variant: Variant | None = None) -> str:
        session = self._store.create(self.workspace(None), self.variant(None).id)
        self._pin(session, variant or self._chosen)
        return session

    def variant(self, session: str | None) -> Variant:
        if session and self._store.is_open(session):
            return self.archive.find(self.info(session).variant)
        return (not session and self._chosen) or self.archive.find(self.settings(session).variant)

    def variant_name(self, session: str | None) -> str:
        return self.variant(session).name

    def survey(self, *variants: Variant) -> list[evidence.VariantRow]:
        """Of these, or of the whole archive."""
        folder = self.workspace(None)
        # With none set, Prime picks the one that it picked last time, as a rule.
        latest = (self._store.options(each.id).get("model") for each in self.sessions(limit=1))
        usual = self._settings(folder, None, variant=ROOT).model or next(latest, None)

        def model(variant: Variant) -> str | None:
            own = (
                "model" in variant.settings and self._settings(folder, None, variant=variant).model
            )
            return own or usual

        return [evidence.row(self.archive, v, model(v)) for v in variants or self.archive.all()]

    def promote(self, variant: Variant) -> Change:
        """On the user's word. If it has passed the gate and waits, that is approved."""
        self.archive.is_trusted(variant)  # raises if it cannot run
        if adapter := variant.settings.get("adapter"):
            read_adapter(self._home.adapter_folder(adapter))  # likewise
        promotions, changes = self.archive.promotions, self._store.changes
        for change in changes.latest(1, origin=variant.id, status="proposed"):
            if changes.files(change.id)[0] == promoted_files(changes):
                self.editor(None, lambda _: None).approve(change)
                return changes.find(change.id)
        why = "It is unproven, as this promotion skipped the gate." * bool(variant.parent)
        return promotions.promote(variant, why or "The harness is as shipped again.", "user")

    def roll_back(self) -> Change:
        if not (change := self.archive.promotions.roll_back("", "user")):
            raise UsageError("The root variant is active, so there is nothing to roll back.")
        return change

    def model_flags(self) -> dict[str, Any]:
        """Those that an evaluation is to share with this client's sessions."""
        return {name: value for name, value in self._flags.items() if name in _MODEL_FLAGS}

    def workspace(self, session: str | None) -> Path:
        """It may no longer exist."""
        if session and session != self._moved:
            return Path(self.info(session).workspace)
        return self._cwd or Path.cwd()

    def settings(self, session: str | None) -> Settings:
        """As they would be if this process opened the session."""
        return self._settings(self.workspace(session), session)

    def in_use(self, session: str | None) -> Settings:
        """With the options of the process that has it open, if one does."""
        theirs = self._store.options(session) if session and self._store.is_open(session) else {}
        return msgspec.structs.replace(self.settings(session), **theirs)

    def editor(self, session: str | None, tell: Callable[[str], None]) -> LibraryEditor:
        """The user's own, of the library that the session sees."""
        library = Library(
            self._home, self._store, self.settings(session), self.workspace(session), tell
        )
        return LibraryEditor(library, "user")

    def trust(self, name: str | None = None) -> Path:
        """One of this folder's files, as it is now: by default its settings, if it has any."""
        folder, readers = self.workspace(None), {SETTINGS: parse, SERVERS: entries_in}
        names = [each for each in readers if not name or Path(name).name == each.name] or [*readers]
        found = [
            project for each in names if (project := ProjectConfig.find(self._home, folder, each))
        ]
        if not found or (name and len(names) > 1):
            raise UsageError(f"There is no {name or SETTINGS} to trust at or above {folder}.")
        readers[found[0].name](found[0].file, found[0].content)
        self.grants.add(found[0].folder, "trust", found[0].identity)
        return found[0].file

    def mcp_servers(self) -> McpCatalogue:
        return find_servers(self._home, self.workspace(None))

    def is_trusted(self, project: ProjectConfig | None) -> bool:
        granted = self.grants.held(self.workspace(None))
        return not project or project.is_trusted(self.settings(None).trusted, granted)

    def set_mode(self, session: str | None, mode: str) -> None:
        chosen = checked({"mode": mode}, "the command")
        Sandboxing.find(self.settings(session), self._home, self.workspace(session)).check(
            chosen["mode"]
        )
        self._change(session, chosen, SetMode(chosen["mode"]))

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

    def is_open(self, session: str) -> bool:
        return self._store.is_open(session)

    def has_unread(self, session: str) -> bool:
        return bool(self._store.unread(session))

    async def models(self, session: str | None) -> list[tuple[ModelAddress, str]]:
        return await offers(self.settings(session))

    async def address(self, session: str | None, text: str) -> ModelAddress:
        """Of a model that was typed as `name`, `name@url` or a server's URL."""
        settings = self.settings(session)
        if text.startswith(("http://", "https://")):
            checked({"base_url": text}, "what you typed")
            if not (names := await chat_models(text, None)):
                raise UsageError(f"{text} lists no model. Name one, as NAME@{text}.")
            return ModelAddress(names[0], text)
        address = ModelAddress.parse(text)
        checked({"base_url": address.url}, "what you typed")
        if address.url or not settings.model:
            return address
        address = ModelAddress.of(settings.model, settings.base_url, settings.api_key_env).beside(
            text
        )
        listed = await chat_models(address.served_at, address.key) if address.served_at else []
        if listed and address.served_name not in listed:
            raise UsageError(f"The server lists no {text}. To use it anyway: {text}@{address.url}")
        return address

    def switch_model(self, session: str | None, address: ModelAddress) -> None:
        """For this session from its next step, for the others here, and as the user's pick."""
        place = options_for(address, self.settings(session))
        remember(self._home, model=address.name, base_url=address.url)
        self._change(session, place | {"context_window": None}, Switch(address.name, address.url))

    def remember_theme(self, name: str) -> None:
        remember(self._home, theme=name)

    def diff(self, path: str, before: str | None, after: str | None) -> diffs.Diff:
        return diffs.diff(self._contents, path, before, after)

    def paths(self, session: str | None) -> list[str]:
        return project_paths(self.workspace(session), [self._home.data, self._home.cache])

    def _pin(self, session: str, variant: Variant | None) -> None:
        if variant:
            with self._claimed(session) as log:
                if log:
                    log.update(options=self._store.options(session) | {"variant": variant.id})

    def _change(self, session: str | None, options: dict[str, Any], signal: Signal) -> None:
        self._flags |= options
        if session:
            with self._claimed(session) as log:
                if log:
                    log.update(options=self._store.options(session) | options)
                else:
                    self._signal(session, signal)

    def _workspace(self, info: SessionInfo | None) -> Path:
        if not (folder := self.workspace(info.id if info else None)).is_dir():
            raise UsageError(f"{folder} is gone. Name another: prime --resume ID --cwd DIR")
        return folder
