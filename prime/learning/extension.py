"""A session's side of learning: it notes what there is to study, and has a process study it."""

import functools
import time
from pathlib import Path

from prime.agent.recorder import Recorder
from prime.core import events as e
from prime.learning import heuristics
from prime.learning.worker_process import WorkerProcess
from prime.library.library import Library
from prime.library.wording import headline
from prime_kernels.environment import repository_of

_DELAY_SECONDS = 0.3  # in which a headless run ends, and so starts no process in vain


class LearningExtension:
    def __init__(
        self, library: Library, recorder: Recorder, shared: WorkerProcess | None = None
    ) -> None:
        """`shared` studies outlive the session, which hears of their changes at its next turn."""
        self._library, self._store, self._recorder = library, library.store, recorder
        self._shared = shared
        self._worker = shared or WorkerProcess(library.home, library.store, self._studied)
        self._unheard = False  # whether this session has a correction that its model has not read
        last = (
            self._store.read(recorder.session, "user_message", "learned", limit=-1)
            if shared
            else []
        )
        self._told = last[0].time if last else time.time()
        self._complaint = ""

    def on_event(self, record: e.Record) -> None:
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
                urgent = self._unheard = bool(comment)
            case e.TurnEnded() | e.Checked(passed=False) | e.Compacted():
                pass
            case _:
                return
        self._store.lessons.want(record.session, urgent=urgent)
        self._worker.wake(0 if urgent else _DELAY_SECONDS)

    async def catch_up(self) -> None:
        """Take up what earlier runs left. A correction there is worth waiting for."""
        own, self._unheard = set() if self._unheard else {self._recorder.session}, False
        waiting = functools.partial(
            self._store.lessons.backlog, audience=self._library.settings.audience
        )
        if set(waiting()) - own and not self._complaint:
            if awaited := set(filter(self._bears_on_this, set(waiting(urgent=True)) - own)):
                self._recorder.record(e.Notice("First learning from what you said earlier."))
            await self._worker.outwait(lambda: awaited.intersection(waiting(urgent=True)))
            self._tell_changes()
        elif self._shared:
            self._tell_changes()

    def resume(self) -> None:
        """A rating may have come while the session was closed."""
        if self._recorder.session in self._store.lessons.backlog():
            self._unheard = self._recorder.session in self._store.lessons.backlog(urgent=True)
            self._worker.wake()

    async def close(self) -> None:
        if not self._shared:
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

    def _studied(self, problem: str) -> None:
        self._tell_changes()
        if problem and not self._library.visible_audiences and problem != self._complaint:
            self._complaint = problem
            self._recorder.record(e.Notice(problem))

    def _tell_changes(self) -> None:
        for change in reversed(self._library.changes(since=self._told, by="learning")):
            self._told = change.time
            self._recorder.record(e.Learned(change.id, headline(change), change.place))
