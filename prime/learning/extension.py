"""This extension notes what a session has to learn from, and wakes the process that learns."""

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

_DELAY_SECONDS = 0.3  # A headless run ends within this, and so starts no process in vain.


class LearningExtension(Extension):
    """The extension puts a session in learning's backlog, and reports each new lesson."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._store = library.store
        self._worker = WorkerProcess(library.home, library.store, self._on_studied)
        self._has_unread_correction = False  # The user gave one that the model has not read.
        self._reported_until = time.time()
        self._last_problem = ""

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
                words = text if typed is None else typed
                is_follow_up = self._recorder.state.steps > 0
                urgent = bool(
                    heuristics.standing_wish(words) or (is_follow_up and heuristics.objects(words))
                )
                if not (urgent or is_follow_up):
                    return
            case e.Rated(comment=comment):
                urgent = bool(comment)
                self._has_unread_correction = urgent
            case e.TurnEnded() | e.Checked(passed=False) | e.Compacted():
                pass
            case _:
                return
        self._store.lessons.add_to_backlog(record.session, urgent=urgent)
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
        if set(waiting()) - own and not self._last_problem:
            if awaited := set(filter(self._applies_here, set(waiting(urgent=True)) - own)):
                self._recorder.record(e.Notice("First learning from what you said earlier."))
            await self._worker.wait_while(lambda: awaited.intersection(waiting(urgent=True)))
            self._report_changes()

    async def close(self) -> None:
        await self._worker.close()

    def _applies_here(self, session: str) -> bool:
        """Return whether a correction in that session can hold for this one's project."""
        workspace = Path(self._store.find(session).workspace)
        if self._library.visible_audiences or repository_of(workspace) == self._library.project:
            return True
        after = self._store.lessons.studied(session)
        events = (
            each.event for each in self._store.read(session, "user_message", "rated", after=after)
        )
        texts = (getattr(each, "comment", None) or getattr(each, "text", "") for each in events)
        return any(heuristics.scope_of(text) == "user" for text in texts)

    def _on_studied(self, problem: str) -> None:
        self._report_changes()
        if problem and not self._library.visible_audiences and problem != self._last_problem:
            self._last_problem = problem
            self._recorder.record(e.Notice(problem))

    def _report_changes(self) -> None:
        for change in reversed(self._library.changes(since=self._reported_until, by="learning")):
            self._reported_until = change.time
            self._recorder.record(e.Learned(change.id, headline(change), change.place))
