"""A session that this process owns. Its kernel lasts from turn to turn, until it is closed."""

import asyncio
import time
from collections.abc import Mapping
from typing import BinaryIO

from prime.agent.prompts import Briefing
from prime.core.errors import StoreError, UsageError
from prime.core.events import Json, Listener, Result, TurnEnded, UserMessage
from prime.core.home import Home
from prime.sessions.files import FileTracker
from prime.sessions.inputs import keep_input
from prime.sessions.member import EXPECTED_FAILURES, Member
from prime.sessions.rewind import finish_rewind
from prime.sessions.tree import Tree
from prime.store.holders import HEARTBEAT_SECONDS
from prime.store.log import Log
from prime.store.store import Store

_INBOX_SECONDS = 0.25


class Session:
    def __init__(
        self,
        store: Store,
        log: Log,
        briefing: Briefing,
        home: Home,
        options: Json,
        listener: Listener,
    ) -> None:
        """`options` are the settings that a resume keeps."""
        self.id = log.session
        self._log, self._options = log, options
        self._tree = Tree(self.id, briefing, home, store, listener)
        files = FileTracker(briefing.workspace, home, store.read(self.id, kind="saved"))
        finish_rewind(log, files)
        scan = files.scan if briefing.settings.track_files else None
        self._root = Member(self._tree, log, briefing, scan_files=scan)

    async def run(
        self, task: str | None = None, inputs: Mapping[str, BinaryIO] | None = None
    ) -> Result:
        """Add a turn, or with no task go on where the session stopped.

        Each of `inputs` is read to its end, and becomes a variable of that name.
        """
        if self._root.running:
            raise UsageError("This session is in a turn. Await it, or steer it with Client.send.")
        if task is not None:
            self.post(task, inputs)
        budget, settings = self._tree.budget, self._tree.settings
        budget.reset()
        ending = self._root.journal.state.ended
        demands = settings.check or settings.min_time or settings.min_tokens
        if not (ending and ending.status == "done") or demands or self._log.has_messages():
            try:
                ending = await self._supervised_turn()
            except StoreError as error:
                ending = TurnEnded("error", reason=str(error))
        spent = budget.steps, budget.tokens, budget.cost
        return Result(self.id, ending.status, ending.answer, *spent, ending.reason)

    def post(self, task: str, inputs: Mapping[str, BinaryIO] | None = None) -> None:
        """Put a task in the inbox, for the next `run`."""
        folder = self._tree.home.session_folder(self.id) / "inputs"
        kept = {name: keep_input(name, source, folder) for name, source in (inputs or {}).items()}
        listing = ", ".join(f"`{name}` ({about})" for name, (_, about) in kept.items())
        note = self._tree.briefing.prompts.say("inputs", listing=listing) if kept else ""
        paths = {name: str(path) for name, (path, _) in kept.items()}
        self._tree.store.post(self.id, UserMessage(task, paths, note))

    def stop(self, reason: str = "Stopped by the user.") -> None:
        """Interrupt the running turn. The kernel keeps its variables."""
        self._root.stop(TurnEnded("interrupted", reason=reason))

    def notify(self, text: str) -> None:
        self._root.announce(text)

    async def close(self) -> None:
        try:
            await self._root.close()
        finally:
            await self._tree.close()

    async def _supervised_turn(self) -> TurnEnded:
        self._log.take_stop()  # one that came too late for an earlier turn
        turn = self._root.start()
        try:
            await self._watch(turn)
        finally:  # also if the caller is cancelled, or the lease is lost
            self.stop()
            await asyncio.wait([turn])
            ending = turn.result()
        failure = self._root.failure
        expected = isinstance(failure, EXPECTED_FAILURES)
        if failure and (isinstance(failure, UsageError) or not expected):
            raise failure
        return ending

    async def _watch(self, turn: asyncio.Task[TurnEnded]) -> None:
        beaten = time.monotonic()
        while not turn.done():
            await asyncio.wait([turn], timeout=_INBOX_SECONDS)
            self._remember_model()
            if self._log.take_stop():
                self.stop()
            if reason := self._tree.budget.overtime():
                self._root.stop(TurnEnded("limit", reason=reason))
            if time.monotonic() - beaten >= HEARTBEAT_SECONDS:
                self._log.update()
                beaten = time.monotonic()

    def _remember_model(self) -> None:
        """So that a resume does not choose again."""
        if address := self._tree.address:
            place = {"model": address.name, "base_url": self._tree.settings.base_url or address.url}
            if self._options | place != self._options:
                self._options |= place
                self._log.update(options=self._options)
