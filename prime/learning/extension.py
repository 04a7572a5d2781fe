"""A session's side of learning: it notes what there is to study, and has a process study it."""

import functools
import time
from pathlib import Path

from prime.agent.extension import AgentContext, Extension
from prime.core import events as e
from prime.learning import heuristics
from prime.learning.worker_process import WorkerProcess
from prime.library.library import Library
from prime.library.wording import headline
from prime_kernels.environment import repository_of

_DELAY_SECONDS = 0.3  # in which a headless run ends, and so starts no process in vain


class LearningExtension(Extension):
    """Puts a session in learning's backlog, and tells its user of each lesson that is learned."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._store = library.store
        self._worker = WorkerProcess(library.home, library.store, self._on_studied)
        self._has_unread_correction = False  # The user gave one that the model has not read.
        self._told_until = time.time()
        self._complaint = ""

    def on_open(self, root: AgentContext) -> None:
        """Take up a rating that came while the session was closed."""
        self._recorder = root.recorder
        session = root.recorder.session
        if session in self._store.lessons.backlog():
            self._has_unread_correction = session in self._store.lessons.backlog(urgent=True)
            self._worker.wake()

    def on_event(self, record: e.Record) -> None:
        if record.session != self._recorder.session:
            return
        urgent = False
        match record.event:
            case e.UserMessage(text, typed=typed):
                words, follows = text if typed is None else typed, self._recorder.state.steps
                urgent = bool(
                    heuristics.standing_wish(words) or (follows and heuristics.objects(words))
                )
                if not (urgent or follows):
                    return
            case e.Rated(comment=comment):
                urgent = self._has_unread_correction = bool(comment)
            case e.TurnEnded() | e.Checked(passed=False) | e.Compacted():
                pass
            case _:
                return
        self._store.lessons.want(record.session, urgent=urgent)
        self._worker.wake(0 if urgent else _DELAY_SECONDS)

    async def before_request(self, agent: AgentContext, window: int) -> None:
        """Before a recall, take up what earlier runs left. A correction is worth waiting for."""
        if not agent.is_root or agent.recorder.state.cue is None:
            return
        own = set() if self._has_unread_correction else {self._recorder.session}
        self._has_unread_correction = False
        waiting = functools.partial(
            self._store.lessons.backlog, audience=self._library.settings.audience
        )
        if set(waiting()) - own and not self._complaint:
            if awaited := set(filter(self._bears_on_this, set(waiting(urgent=True)) - own)):
                self._recorder.record(e.Notice("First learning from what you said earlier."))
            await self._worker.outwait(lambda: awaited.intersection(waiting(urgent=True)))
            self._tell_changes()

    async def close(self) -> None:
        await self._worker.close()

    def _bears_on_this(self, session: str) -> bool:
        """Say whether a correction in that session can hold for this one's project."""
        workspace = Path(self._store.find(session).workspace)
        if self._library.visible_audiences or repository_of(workspace) == self._library.project:
            return True
        after = self._store.lessons.studied(session)
        said = (
            each.event for each in self._store.read(session, "user_message", "rated", after=after)
        )
        texts = (getattr(each, "comment", None) or getattr(each, "text", "") for each in said)
        return any(heuristics.scope_of(text) == "user" for text in texts)

    def _on_studied(self, problem: str) -> None:
        self._tell_changes()
        if problem and not self._library.visible_audiences and problem != self._complaint:
            self._complaint = problem
            self._recorder.record(e.Notice(problem))

    def _tell_changes(self) -> None:
        for change in reversed(self._library.changes(since=self._told_until, by="learning")):
            self._told_until = change.time
            self._recorder.record(e.Learned(change.id, headline(change), change.place))
