"""One agent of a tree, the root or a subagent, for as long as this process has it awake."""

import asyncio
from collections.abc import Callable

import msgspec

from prime.agent.journal import Journal
from prime.agent.loop import Agent
from prime.agent.prompts import Briefing
from prime.core.errors import PrimeError
from prime.core.events import FileChanges, Live, Notice, Record, TurnEnded
from prime.sessions.subagents import Subagents
from prime.sessions.tree import Tree
from prime.store.log import Log
from prime_kernels.errors import KernelError

EXPECTED_FAILURES = PrimeError, KernelError, OSError  # any other is a bug


class Member:
    def __init__(
        self,
        tree: Tree,
        log: Log,
        briefing: Briefing,
        *,
        parent: "Member | None" = None,
        name: str = "",
        model: str | None = None,
        scan_files: Callable[[], FileChanges] | None = None,
    ) -> None:
        self.tree, self.briefing, self.parent, self.name = tree, briefing, parent, name
        self.depth: int = parent.depth + 1 if parent else 0
        self.journal = Journal(log, self._hear)
        self.subagents = Subagents(self, Member)
        self.running: asyncio.Task[TurnEnded] | None = None
        self.failure: BaseException | None = None  # that ended the last turn
        self._model, self._scan_files = model, scan_files
        self._agent: Agent | None = None
        self._work: asyncio.Task[TurnEnded] | None = None
        self._stopped: TurnEnded | None = None

    def start(self) -> asyncio.Task[TurnEnded]:
        """Set it to work on its inbox. Nobody cancels this task; `stop` ends it."""
        if not self.running:
            self.tree.idle.pop(self.journal.session, None)
            self.journal.log.update(status="running")
            self._stopped = None
            self.running = asyncio.create_task(self._turns())
        return self.running

    def stop(self, ending: TurnEnded) -> None:
        if self.running and not self._stopped:  # once only, so that the cell's result is saved
            self._stopped = ending
            if self._work:
                self._work.cancel()

    async def close(self) -> None:
        """Park it: all that it knows is in the log and in its snapshot."""
        self.tree.idle.pop(self.journal.session, None)
        self.journal.log.release()
        if self.parent:
            self.parent.subagents.awake.pop(self.name, None)
        await self.subagents.close()
        if self._agent:
            await self._agent.workbench.close()

    def announce(self, text: str) -> None:
        self.journal.record(Notice(text))

    async def _turns(self) -> TurnEnded:
        try:
            ending = await self._turn()
            # A message may have come after the answer, and before the turn was over.
            while not self._stopped and ending.status == "done" and self.journal.log.has_messages():
                self.journal.log.update(status="running")
                ending = await self._turn()
        finally:
            self.running = None
        if self.parent:
            self.parent.subagents.ended(self, ending)
            self.tree.idle[self.journal.session] = self
            await self.tree.park_the_longest_idle()
        return ending

    async def _turn(self) -> TurnEnded:
        self._work = work = asyncio.create_task(self._think())
        if self._stopped:
            work.cancel()
        await asyncio.wait([work])
        self.failure = None if work.cancelled() else work.exception()
        if self.failure:
            expected = isinstance(self.failure, EXPECTED_FAILURES)
            reason = str(self.failure) if expected else f"A bug in Prime: {self.failure!r}"
            ending = TurnEnded("error", reason=reason)
        else:
            ending = self._stopped if self._stopped and work.cancelled() else work.result()
        if ending.status == "limit":
            state = self.journal.state
            ending = msgspec.structs.replace(ending, answer=state.answer or state.sent_back)
        await self.subagents.interrupt()
        if self._agent and self._scan_files:
            self._agent.workbench.save()  # subagents, jobs and checks change files too
        if self._agent:  # an idle agent may be parked at any time, so its save is waited out
            patience = None if self._stopped else self.briefing.settings.cell_timeout
            await self._agent.workbench.settle(patience)
        self.journal.record(ending)
        return ending

    async def _think(self) -> TurnEnded:
        tree = self.tree
        async with tree.places[self.depth]:
            if not self._agent:
                await tree.start(self.announce)
                models = tree.models(self._model)
                self._agent = Agent(
                    self.briefing,
                    self.journal,
                    tree.launcher,
                    models,
                    tree.budget,
                    self.subagents,
                    self._scan_files,
                )
            return await self._agent.run_turn()

    def _hear(self, news: Record | Live) -> None:
        if isinstance(news, Record) or not self.parent:  # many streams at once would be noise
            self.tree.hear(news)
