"""The library as a session has it: recall, the helpers in cells, and learning as it goes."""

import asyncio
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from msgspec.structs import replace

from prime.agent.history import context_text
from prime.agent.prompts import Prompts
from prime.agent.recorder import Recorder
from prime.core import events as e
from prime.core.audiences import EVERYONE
from prime.core.errors import PrimeError
from prime.core.home import Home
from prime.core.settings import Settings
from prime.core.text import clip
from prime.learning.extension import LearningExtension
from prime.learning.worker_process import WorkerProcess
from prime.library import session_search
from prime.library.editor import LibraryEditor
from prime.library.library import Library
from prime.library.project_files import ProjectFileWatcher
from prime.library.recall import BYTES_PER_TOKEN, WINDOW_SHARE, Recall
from prime.library.wording import headline
from prime.sessions.trial import Trial
from prime.store.store import Store
from prime.variants.promotions import Promotions
from prime_kernels.kernel import HostCall
from prime_kernels.writes import Writes
from prime_skills import words
from prime_skills.entry import Kind
from prime_skills.folder import FOLDERS, Scope, StoredEntry

_SESSION_CHARACTERS, _ROLES_CHARACTERS = 2000, 1000
_MAX_EDITS = 1000  # from the cells of a session, while one process has it


class LibraryExtension:
    def __init__(
        self,
        home: Home,
        store: Store,
        settings: Settings,
        workspace: Path,
        prompts: Prompts,
        trial: Trial | None,
        *,
        quarantined: bool = False,
        learning_worker: WorkerProcess | None = None,
    ) -> None:
        """Cells that are `quarantined` change no entry, and read no other session."""
        self._settings, self._trial, self._prompts = settings, trial, prompts
        self._worker = learning_worker
        self._sealed = quarantined or bool(trial)
        self._notices: list[str] = []  # from threads, which must not write the log
        self._library = Library(
            home, store, settings, trial.project if trial else workspace, self._notices.append
        )
        self._learns = settings.learn != "off" and not trial
        draws = self._learns and bool(settings.check)
        self._recall = Recall(self._library, prompts, trial.without if trial else (), draws)
        self._tutor: LearningExtension | None = None
        self._edits = 0
        self._workspace = workspace
        self._watcher: ProjectFileWatcher | None = None

    def folders(self) -> tuple[Path, ...]:
        folders = self._library.folders("skill") if self._settings.skills else []
        for shelf in folders:
            if shelf.own:  # a sandbox can show only what is there at its start
                shelf.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return tuple(shelf.folder for shelf in folders)

    def notes(self) -> list[str]:
        notes, room = [], self._settings.recall_tokens * BYTES_PER_TOKEN
        for stored in self._approved("prompt"):
            if (
                size := len((text := self._recall.wrap(stored, stored.entry.body)).encode())
            ) > room:
                self._notices.append(
                    f"The prompt note {stored.entry.name} is over recall_tokens, and left out."
                )
            else:
                notes.append(text)
                room -= size
        roles = [] if self._trial else self._approved("role")
        names = clip(", ".join(each.entry.name for each in roles), _ROLES_CHARACTERS)
        return notes + [self._prompts.render("users_roles", names=names)] * bool(roles)

    def role(self, name: str) -> str | None:
        stored = (
            self._library.named("role", name)
            if len(name) <= 64 and any(map(str.isalnum, name))
            else None
        )
        if stored and stored.entry.status == "pinned":
            return stored.entry.body
        return self._prompts.variant.roles.get(name)

    def attend(self, recorder: Recorder) -> None:
        self._root = recorder
        self._library.secrets = recorder.secrets
        self._mind_privacy()
        if not self._trial:  # whose folder no other session sees
            changes = self._library.store.changes
            self._watcher = ProjectFileWatcher(changes, self._workspace, recorder.session)
        if self._learns:
            self._tutor = LearningExtension(self._library, recorder, self._worker)
            self._tutor.resume()

    def review(self, writes: Writes, granted: Sequence[Path]) -> list[e.Event]:
        return self._watcher.review(writes, granted) if self._watcher else []

    def crashed(self, crash: e.Crashed) -> None:
        promotions = Promotions(self._library.home, self._library.store, self._settings.audience)
        why = f"Its code crashed in {crash.hook}, in session {self._root.session}."
        variant = self._prompts.variant.id
        if not self._trial and (change := promotions.roll_back(why, "learning", variant)):
            self._root.record(e.Learned(change.id, headline(change), change.place))

    def on_event(self, record: e.Record) -> None:
        # The trainer may run where these variables are not set, so it is told now.
        text = context_text(record.event) if isinstance(record.event, e.Replied) else ""
        if self._library.secrets.mask(text) != text:
            self._library.store.lessons.note_secret(self._root.session, record.time)
        if self._tutor and record.session == self._root.session:
            self._tutor.on_event(record)

    async def recall(self, recorder: Recorder, cue: str, window: int) -> e.Recalled:
        settings, messages = self._settings, recorder.messages
        if self._tutor and recorder is self._root:
            await self._tutor.catch_up()
        small = bool(messages.configured.acknowledgement)
        as_examples = settings.show_skills == "examples" or (
            settings.show_skills == "auto" and small
        )
        latest = next((s for s in reversed(messages.said) if not isinstance(s, e.Nudged)), None)
        tokens = min(settings.recall_tokens, window // WINDOW_SHARE)
        tasked = isinstance(latest, e.UserMessage)
        if settings.skills:
            absorbed = settings.absorbed if messages.configured.adapter else ()
            recall = dataclasses.replace(self._recall, absorbed=absorbed)
            recalled = await asyncio.to_thread(
                recall, cue, recorder.state, tokens, as_examples=as_examples, tasked=tasked
            )
        else:
            recalled = e.Recalled(self._library.store.changes.generation())
        self._tell(recorder)
        self._mind_privacy()
        if tasked and recorder.state.fresh:
            recalled = self._demonstrate(recalled, cue, as_examples)
        if self._trial and self._trial.failure and not recorder.state.steps:
            return replace(recalled, examples=[*recalled.examples, self._trial.failure])
        return recalled

    def host_calls(self, recorder: Recorder) -> dict[str, HostCall]:
        async def library(
            kind: Kind,
            verb: str,
            name: str,
            text: str,
            scope: Scope | None = None,
            files: dict[str, str] | None = None,
        ) -> Any:
            if not self._settings.skills:
                raise PrimeError("The library is turned off in this session.")
            if kind not in get_args(Kind) or scope not in (None, *get_args(Scope)):
                raise PrimeError('A scope is "project" or "user".')
            try:
                if verb in ("get", "list", "search"):
                    return await asyncio.to_thread(self._look, kind, verb, name)
                learned = await asyncio.to_thread(
                    self._edit, kind, verb, name, text, scope, files or {}
                )
            finally:
                self._tell(recorder)
                self._mind_privacy()
            self._root.record(learned)
            return learned.summary

        async def sessions(query: str, limit: int) -> list[str]:
            if self._settings.audience not in (None, EVERYONE):
                self._library.store.lessons.note_private(self._root.session)
            return [] if self._sealed else await asyncio.to_thread(self._sessions, query, limit)

        return {"library": library, "sessions": sessions}

    async def close(self) -> None:
        if self._tutor:
            await self._tutor.close()

    def _approved(self, kind: Kind) -> list[StoredEntry]:
        """Return the entries for a system prompt, less any that an agent stored unasked."""
        found = self._library.all(kind) if self._settings.skills else []
        for name in (stored.entry.name for stored in found if stored.entry.status != "pinned"):
            remedy = f"To use it, read and save it: prime {FOLDERS[kind]} edit {name}"
            self._notices.append(f"An agent wrote the {kind} {name}, so it is left out. {remedy}")
        return [stored for stored in found if stored.entry.status == "pinned"]

    def _demonstrate(self, recalled: e.Recalled, cue: str, as_examples: bool) -> e.Recalled:
        """With the variant's solved tasks that are nearest, the best last."""
        known = self._prompts.variant.demonstrations
        ranks = words.rank(cue, [task for task, _ in known])[: self._settings.demonstrations]
        near = [*(known[at] for at in reversed(ranks)), *(self._trial or Trial()).examples]
        if not near:
            return recalled
        if as_examples:
            return replace(recalled, examples=[*near, *recalled.examples])
        text = self._prompts.demonstrate(near)
        return replace(recalled, text=f"{text}\n{recalled.text}".strip())

    def _look(self, kind: Kind, verb: str, name: str) -> Any:
        library, apart = self._library, self._recall.without
        if verb == "get":
            if str((stored := library.get(kind, name)).place) in apart:
                raise PrimeError(f"{name} is withheld in this session.")
            if stored.entry.is_manual:
                raise PrimeError(f"Only the user can call {name}, by typing /{stored.key}.")
            if self._learns:
                library.store.lessons.note_use(str(stored.place), self._root.session, True)
            return f"{stored.text(library.project)}\n\n{self._recall.files_note(stored)}".strip()
        found = library.all(kind) if verb == "list" else library.search(kind, name)
        shown = [s.entry for s in found if str(s.place) not in apart and not s.entry.is_manual]
        return {entry.name: entry.about for entry in shown}

    def _edit(
        self,
        kind: Kind,
        verb: str,
        name: str,
        text: str,
        scope: Scope | None,
        files: dict[str, str],
    ) -> e.Learned:
        if self._sealed or self._root.state.mode == "plan":
            raise PrimeError(
                "The library is read-only in a plan, an evaluation, or under unpromoted code."
            )
        self._edits += 1
        if self._edits > _MAX_EDITS:
            raise PrimeError(f"A session makes at most {_MAX_EDITS:,} edits to the library.")
        editor = LibraryEditor(self._library, "agent", self._root.session)
        self._library.secrets.refresh()
        name = self._library.redact(name)
        carried = {path: self._library.redact(each).encode() for path, each in files.items()}
        if verb == "create":
            change = editor.create(kind, name, text.encode(), scope, carried)
        elif verb == "update":
            change = editor.update(self._library.get(kind, name), text.encode(), carried)
        else:
            change = editor.delete(self._library.get(kind, name))
        return e.Learned(change.id, headline(change), change.place)

    def _sessions(self, query: str, limit: int) -> list[str]:
        library = self._library
        found = session_search.search_sessions(library, query, min(limit, 100) + 1, library.project)
        texts = {
            s.id: session_search.conversation(library.store, s.id)
            for s in found
            if s.id != self._root.session
        }
        return [
            f"[session {key}]\n{clip(library.redact(text), _SESSION_CHARACTERS)}"
            for key, text in texts.items()
        ][:limit]

    def _mind_privacy(self) -> None:
        """Cells can read a skill's folder, so it counts from when it is there."""
        if self._library.has_private:
            self._library.store.lessons.note_private(self._root.session)

    def _tell(self, recorder: Recorder) -> None:
        while self._notices:
            recorder.record(e.Notice(self._notices.pop(0)))
