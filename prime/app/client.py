"""How every front end, and every program, reaches sessions."""

import asyncio
import contextlib
import dataclasses
import datetime
import itertools
import os
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, get_args

import msgspec
from msgspec.structs import replace

from prime.agent.prompts import AgentConfig, Prompts
from prime.app.log_reader import LogReader
from prime.core.errors import InUse, PrimeError, UsageError
from prime.core.events import (
    Decided,
    Learned,
    Listener,
    Notice,
    Nudged,
    Rated,
    Record,
    Requested,
    Result,
    Scope,
    UserCell,
    UserMessage,
)
from prime.core.home import Home
from prime.core.masking import Secrets
from prime.core.pictures import attached
from prime.core.project import ProjectConfig
from prime.core.settings import Settings, checked, load_settings
from prime.core.text import clip, well_formed
from prime.learning.worker_process import WorkerProcess
from prime.library.extension import LibraryExtension
from prime.library.project_files import ProjectFileWatcher
from prime.library.wording import headline
from prime.runtime import open_session
from prime.sessions.approvals import (
    NO_GRANTS,
    QUARANTINE,
    Approvals,
    Permit,
    granted_for_session,
    unanswered,
)
from prime.sessions.files.entries import remove_copies
from prime.sessions.fork import fork
from prime.sessions.profiles import for_team, profiled
from prime.sessions.recovery import recover, was_cut_off
from prime.sessions.rewind import Rewinder, RewindPlan
from prime.sessions.rewind_requests import (
    Conflicts,
    Part,
    PastRewind,
    end_of_step,
    past_rewinds,
    rewind_request,
)
from prime.sessions.sandboxing import Sandboxing, project_environment, remove_folder
from prime.sessions.session import Session
from prime.sessions.trial import Trial
from prime.store.database import Database
from prime.store.inbox import Mail, Signal, Stop, Wake, check_message
from prime.store.log import SessionLog
from prime.store.spending import Usage
from prime.store.store import PROXY, SessionInfo, Store
from prime.tools.extension import ToolsExtension
from prime.tools.mcp_servers import McpCatalogue
from prime.variants.archive import Archive
from prime.variants.promotions import Promotions
from prime_archive.variant import ROOT, Variant

# A resume keeps the options that a session was given, but for these.
LIMITS = frozenset(["max_steps", "max_tokens", "max_cost", "max_time", "min_time", "min_tokens"])
_FOR_ONE_RUN = LIMITS | {"daily_cost", "outwait", "database_url", "wait_for_approval", "audience"}
_OPEN_REQUESTS = 5000  # the latest events among which those that wait are sought
_RECOVERED = 50  # of a folder's latest sessions, among which those that were killed are sought
_SAFEGUARDS = ["sandbox", "max_memory", "max_processes"]  # kept, however they were asked for


class Client:
    """Settings are those of config.toml, and outrank it. Any id may be cut to a unique prefix."""

    _for_one_run = _FOR_ONE_RUN

    def __init__(self, cwd: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        self._cwd = folder_at(cwd) if cwd else None
        self._flags = checked(settings, "the options")
        self._home = self._find_home()
        found = load_settings(self._home, self._cwd or folder_at("."), self._flags)
        self._home.create()
        self._database = Database(self._home.data, found.database_url)
        self._store = Store(self._database)
        self._archive = Archive(self._home, self._store, found.audience)
        self._open: dict[str, Session] = {}
        self._trial: Trial | None = None
        self._shared_studies: WorkerProcess | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    @contextlib.asynccontextmanager
    async def open(
        self, session: str | None = None, *, on_event: Listener | None = None
    ) -> AsyncIterator[Session]:
        """Own a new or a stored session. Its kernel lives until the block ends."""
        info = None if session is None else self._whole(session)
        if info:
            check_own(info)
        workspace = self._workspace(info)
        remembered = self._store.options(info.id) if info else {}
        listener = on_event or (lambda _: None)
        rollback = None if self._trial else self._archive.promotions.watch()
        settings = self._settings(workspace, info.id if info else None)
        problems = self._recover(workspace)
        instructions = open_session.instructions(
            self._store, workspace, settings, problems.append, personal=not self._trial
        )
        log = self._store.claim(info.id if info else self._store.create(workspace))
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.callback(log.release)
            approvals = Approvals(self._store, log, workspace, listener)
            if await self._newly_trusts(workspace, settings, log, approvals):
                settings = self._settings(workspace, log.session, approvals.held())
            kept = (remembered.keys() | self._flags.keys()) - self._for_one_run
            kept |= {name for name in _SAFEGUARDS if getattr(settings, name)}
            options = msgspec.to_builtins({name: getattr(settings, name) for name in kept})
            variant = self._archive.find(settings.variant)
            log.update(workspace=str(workspace), options=options, variant=variant.id)
            if settings.audience:
                log.update(audience=settings.audience)
                settings = for_team(settings, log.session, workspace)
            approvals.quarantined = quarantined = not self._archive.is_trusted(variant)
            if quarantined:
                settings = replace(settings, sandbox="strict", **NO_GRANTS)
            if quarantined and settings.remote and not self._trial:
                raise UsageError(f"{QUARANTINE} Promote it, or leave out --remote.")
            if sealed := quarantined or self._trial:
                settings = replace(settings, remote=None, remotes={}, profile=None, profiles={})
            unprofiled, settings = settings, profiled(settings)

            def make() -> Session:  # in a thread, as reading a long log takes seconds
                home, prompts, today = self._home, Prompts(variant), datetime.date.today()
                masking = Secrets.of(workspace, settings)
                lore = LibraryExtension(
                    home,
                    self._store,
                    settings,
                    workspace,
                    prompts,
                    self._trial,
                    quarantined=quarantined,
                    learning_worker=self._shared_studies,
                )
                place = dataclasses.replace(
                    Sandboxing.find(settings, home, workspace),
                    skills=lore.folders(),
                    unprofiled=unprofiled,
                )
                if quarantined and not place.confined:
                    raise PrimeError(f"{QUARANTINE} There is none here: {place.problem}")
                tools = (
                    ToolsExtension(home, settings, McpCatalogue())
                    if sealed
                    else open_session.tools(
                        home, self._store, workspace, settings, log.session, masking
                    )
                )
                config = AgentConfig(
                    prompts,
                    settings,
                    workspace,
                    instructions,
                    today,
                    place.confined,
                    notes=tuple(lore.notes()),
                    tools=tools.lines(prompts),
                    has_own_tmp=not place.backend or place.backend.has_own_tmp,
                )
                return Session(
                    self._store,
                    log,
                    config,
                    place,
                    approvals,
                    lore,
                    tools,
                    masking,
                    options,
                    listener,
                )

            opened = self._open[log.session] = await asyncio.to_thread(make)
            cleanup.callback(self._open.pop, log.session)
            cleanup.push_async_callback(opened.close)
            opened.begin()
            if rollback:
                opened.record(Learned(rollback.id, headline(rollback), rollback.place))
            cautions = open_session.cautions(
                self._archive, log.session, variant, settings, quarantined
            )
            for notice in [] if self._trial else [*problems, *cautions]:
                opened.notify(notice)
            yield opened

    def sessions(
        self, *, here: bool = False, limit: int | None = None, proxied: bool = False
    ) -> list[SessionInfo]:
        """The most recent first; with `here`, only those of this client's folder."""
        folder = (self._cwd or folder_at(".")) if here else None
        return self._store.latest(folder, limit, "proxied" if proxied else "own")

    def info(self, session: str) -> SessionInfo:
        return self._store.find(session)

    def events(self, session: str, after: int = 0) -> list[Record]:
        return self._store.read(self.info(session).id, after=after)

    def send(
        self,
        session: str,
        message: str,
        *,
        queue: bool = False,
        pictures: Sequence[bytes] = (),
        typed: str | None = None,
    ) -> None:
        """Steer a running agent at its next step, or with `queue` give it its next turn.

        If no process has the session open, the message waits until it is resumed. If the user
        did not write the message, `typed` has their own words, which alone can become a wish.
        """
        self._mail(
            session, UserMessage(message, pictures=attached(pictures), typed=typed), queued=queue
        )

    def feedback(self, session: str, good: bool, comment: str = "") -> None:
        """Rate the work so far."""
        session = self.info(session).id
        step = LogReader(self._store, self._home).last_step(session)
        if comment.strip():
            check_message(comment)
        rated = Rated(good, well_formed(comment).strip(), step)
        with self._claimed(session) as log:
            if log:
                log.append(self._secrets_of(self.info(session)).masked(rated))
                if self._settings(Path(self.info(session).workspace), session).learn != "off":
                    self._store.lessons.want(session, urgent=bool(rated.comment))
            else:
                self._mail(session, rated)

    def requests(self, session: str) -> list[Requested]:
        """What a session waits for the user to decide."""
        root = self._store.lineage(self.info(session).id)[0]
        # A kind at a time, as the last few of two rare kinds are sought through the whole log.
        asked = self._store.read(root, "requested", limit=-_OPEN_REQUESTS)
        if not (asked and self._store.is_open(root)):
            return []
        decided = self._store.read(root, "decided", after=asked[0].number)
        return unanswered(sorted(asked + decided, key=lambda record: record.number))

    def decide(
        self, session: str, request: str, granted: bool, scope: Scope = "once", comment: str = ""
    ) -> None:
        if not (found := [each for each in self.requests(session) if each.id == request]):
            raise UsageError(f"Request {request!r} is not waiting. See `prime approvals list`.")
        if scope not in get_args(Scope) or (found[0].need == "cell" and scope != "once"):
            raise UsageError("A scope is once, session or always, and a cell is allowed once.")
        if found[0].need == "unconfined" and scope == "once":  # or each turn would ask again
            scope = "session"
        decision = Decided(request, granted, "user", scope, well_formed(comment))
        self._store.post(self._store.lineage(self.info(session).id)[0], decision)

    def stop(self, session: str) -> None:
        """Ask whichever process runs the session to interrupt it, or one of its subagents."""
        info = self.info(session)
        if info.status != "running":
            raise UsageError(f"Session {info.id} is not running: its status is {info.status}.")
        self._signal(info.id, Stop(info.id))

    def rewind(
        self,
        session: str,
        step: int | None,
        *,
        dry_run: bool = False,
        only: Part | None = None,
        paths: Sequence[str | os.PathLike[str]] = (),
        conflicts: Conflicts | None = None,
        move_head: bool = False,
        before: int | None = None,
    ) -> RewindPlan:
        """Go back to the end of a step, or with None undo a rewind: by default the last."""
        info = self._whole(session)
        if conflicts not in (None, *get_args(Conflicts)):
            raise UsageError('conflicts is "keep" or "overwrite".')
        workspace = folder_at(info.workspace)
        self._recover(workspace)
        with contextlib.ExitStack() as cleanup:
            if log := None if dry_run else self._store.claim(info.id):
                cleanup.callback(log.release)
                Rewinder(info.id, workspace, self._home, log.read()).finish(log)
            records = self._store.read(info.id)
            rewound = rewind_request(
                records, workspace, step, only=only, paths=paths, before=before
            )
            rewound = replace(
                rewound, conflicts=conflicts, moves_head=move_head or rewound.moves_head
            )
            rewinder = Rewinder(info.id, workspace, self._home, records)
            if not log:
                return rewinder.preview(rewound)
            plan = rewinder.rewind(log, rewound)
            prompts = Prompts(self._archive.find(info.variant))
            if only == "conversation":
                log.append(Nudged(prompts.render("files_stayed")))
            elif changed := rewound.files_to is not None and plan.restored + plan.removed:
                log.append(
                    Nudged(prompts.render("files_rewound", paths=clip(", ".join(changed), 600)))
                )
            return plan

    def rewinds(self, session: str) -> list[PastRewind]:
        """List the rewinds that a session has had, by the numbers that `before` takes."""
        return past_rewinds(self.events(self._whole(session).id))

    def fork(
        self, session: str, step: int | None = None, into: str | os.PathLike[str] | None = None
    ) -> RewindPlan:
        """A new session from the end of a step, by default the last, with its files in `into`."""
        info = self._whole(session)
        records = self._store.read(info.id)
        past = records if step is None else records[: end_of_step(records, step)]
        if not past:
            raise UsageError(f"Session {info.id} has nothing to fork yet.")
        if remote := self._settings(Path(info.workspace), info.id).remote:
            raise UsageError(
                f"Its files are on {remote}, so it cannot be forked. Rewind it instead."
            )
        folder = (
            Path(into or f"{info.workspace}-fork-{secrets.token_hex(2)}").expanduser().resolve()
        )
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UsageError(f"{folder} is not empty. Name a new folder for the fork.")
        folder.mkdir(parents=True, exist_ok=True)
        options = self._store.options(info.id)
        # Its files come without the environment, which is not tracked.
        if venv := project_environment(Settings(venv=options.get("venv")), Path(info.workspace)):
            options["venv"] = str(venv)
        new = self._store.create(folder, info.variant, parent=info.id, fork_point=len(past))
        try:
            log = self._store.claim(new)
            try:
                log.update(options=options, title=info.title)
                return fork(past, log, Path(info.workspace), folder, self._home)
            finally:
                log.release()
        except (PrimeError, OSError):
            self.remove(new)  # half a fork is of no use
            raise

    def remove(self, session: str) -> list[Path]:
        """Delete a session with its subagents and saved state. What it spent stays in `usage`.

        Subagents' git worktrees may hold work, so they stay too. Returns their folders.
        """
        session = self._whole(session).id
        saves = self._store.read(session, "saved")
        self._store.remove(session)
        others = (self._store.read(other.id, "saved") for other in self._store.latest(among="all"))
        remove_copies(saves, itertools.chain.from_iterable(others), self._home)
        return remove_folder(self._home.session_folder(session))

    def usage(self, days: int = 30) -> list[Usage]:
        first = max(datetime.date.today().toordinal() - days + 1, 1)
        return self._store.spending.usage(datetime.date.fromordinal(first).isoformat())

    def _recover(self, workspace: Path) -> list[str]:
        """Look at the last writes of the sessions that were killed here. Returns what to tell."""
        told = []
        for info in [] if self._trial else self._store.latest(workspace, _RECOVERED, "all"):
            if was_cut_off(self._home, info.id):
                review = ProjectFileWatcher(self._store.changes, workspace, info.id).review
                with self._claimed(info.id) as log:
                    if log:
                        events = recover(log, info, self._home, self._secrets_of(info), review)
                        told += [event.text for event in events if isinstance(event, Notice)]
        return told

    def _secrets_of(self, info: SessionInfo) -> Secrets:
        if opened := self._open.get(info.id):
            return opened.secrets
        return Secrets.of(Path(info.workspace), self._settings(Path(info.workspace), info.id))

    def _find_home(self) -> Home:
        return Home.find()

    def _settings(
        self,
        workspace: Path,
        session: str | None,
        permits: set[Permit] | None = None,
        variant: Variant | None = None,
        audience: str | None = None,
    ) -> Settings:
        """Their `variant` is an id: the one given or named, the session's, or the active one."""

        def trusts(project: ProjectConfig) -> bool:
            held = permits or self._store.grants.held(workspace)
            past = self._store.read(session, "requested", "decided") if session else []
            return ("trust", project.identity) in held | granted_for_session(past)

        remembered = self._store.options(session) if session else {}
        audience = self.info(session).audience if session else audience
        flags = self._flags | ({"audience": audience} if audience else {})
        sources = self._home, workspace, flags, remembered, trusts
        settings = load_settings(*sources)
        variant = variant or self._archive.find(
            settings.variant or self._serving_id(session, settings)
        )
        if variant.settings:
            settings = load_settings(*sources, variant.settings)
        return replace(settings, variant=variant.id)

    def _serving_id(self, session: str | None, settings: Settings) -> str:
        """A session that has begun keeps its variant, unless that has been rolled back."""
        promotions = Promotions(self._home, self._store, settings.audience)
        serving = [ROOT.id, *(each.variant for each in promotions.all())]
        begun = session and self._store.read(session, "replied", limit=1)
        own = self.info(session).variant if session and begun else None
        return own if own and own in serving else serving[-1]

    async def _newly_trusts(
        self, workspace: Path, settings: Settings, log: SessionLog, approvals: Approvals
    ) -> bool:
        project = ProjectConfig.find(self._home, workspace)
        if (
            not project
            or settings.audience
            or project.is_trusted(settings.trusted, approvals.held())
        ):
            return False
        status = self.info(log.session).status
        log.update(status="running")
        try:
            content = project.content.decode(errors="replace")
            return (await approvals.ask(settings, "trust", project.identity, content)).granted
        finally:
            log.update(status=status)

    @contextlib.contextmanager
    def _claimed(self, session: str) -> Iterator[SessionLog | None]:
        """None if it is open, here or elsewhere, and so must be reached through its inbox."""
        try:
            log = self._store.claim(session)
        except InUse:
            yield None
            return
        try:
            yield log
        finally:
            log.release()

    def _mail(self, session: str, mail: Mail, *, queued: bool = False) -> None:
        check_own(info := self.info(session))
        session = info.id
        if not isinstance(mail, UserCell):  # which must run as it was typed
            mail = self._secrets_of(info).masked(mail)
        self._store.post(session, mail, queued=queued)
        self._signal(session, Wake(session))

    def _signal(self, session: str, signal: Signal) -> None:
        root = self._store.lineage(session)[0]
        self._store.post(root, signal)
        if opened := self._open.get(root):
            opened.poke()

    def _workspace(self, info: SessionInfo | None) -> Path:
        return self._cwd or folder_at(info.workspace if info else ".")

    def _whole(self, session: str) -> SessionInfo:
        info = self.info(session)
        if info.is_subagent:
            raise UsageError(f"{info.id} is a subagent. Use the session above it, {info.parent}.")
        return info


def run(task: str, *, cwd: str | os.PathLike[str] | None = None, **settings: Any) -> Result:
    """Do one task in a new session. Where an event loop is running, use `Client.open`."""
    check_message(task)

    async def once() -> Result:
        with Client(cwd, **settings) as client:
            async with client.open() as session:
                return await session.run(task)

    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop()
        raise UsageError("An event loop is running. Use `async with Client().open() as session`.")
    return asyncio.run(once())


def check_own(info: SessionInfo) -> None:
    if info.purpose == PROXY:
        raise UsageError(f"{info.id} is another agent's conversation. Go on with it in that agent.")


def folder_at(path: str | os.PathLike[str]) -> Path:
    if not os.path.isdir(os.path.expanduser(path)):  # noqa: PTH111, PTH112 - these never raise
        raise UsageError(f"{path} is not a folder. Name the workspace with --cwd.")
    return Path(path).expanduser().resolve()
