"""A session's side of learning: it notes what there is to study, and has a process study it."""

import asyncio
import contextlib
import sys
import time

from prime.agent.journal import Journal
from prime.core import events as e
from prime.learning import cues
from prime.learning.library import Library
from prime.learning.wording import headline

_DELAY_SECONDS = 0.3  # in which a headless run ends, and so starts no process in vain
_PATIENCE_SECONDS = 20
_POLL_SECONDS = 0.05


class Tutor:
    def __init__(self, library: Library, journal: Journal) -> None:
        self._store, self._journal = library.store, journal
        self._log = library.home.cache / "learning.log"
        self._work: asyncio.Task[None] | None = None
        self._due = False
        self._unheard = False  # whether this session has a correction that its model has not read
        self._told = time.time()
        self._complaint = ""

    def hear(self, record: e.Record) -> None:
        urgent = False
        match record.event:
            case e.UserMessage(text):
                urgent = bool(self._journal.state.steps or cues.standing_wish(text))
                if not urgent:
                    return
            case e.Rated(comment=comment):
                urgent = self._unheard = bool(comment)
            case e.TurnEnded() | e.Checked(passed=False) | e.Compacted():
                pass
            case _:
                return
        self._store.lessons.want(record.session, urgent=urgent)
        self._wake(0 if urgent else _DELAY_SECONDS)

    async def catch_up(self) -> None:
        """Take up what earlier runs left. A correction there is worth waiting for."""
        lessons, own = self._store.lessons, set() if self._unheard else {self._journal.session}
        self._unheard = False
        if set(lessons.backlog()) - own and not self._complaint:
            self._wake(0)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while set(lessons.backlog(urgent=True)) - own:
                if not self._work or self._work.done() or time.monotonic() > deadline:
                    lessons.calm()
                await asyncio.sleep(_POLL_SECONDS)
            self._tell_changes()

    def resume(self) -> None:
        """A rating may have come while the session was closed."""
        if self._journal.session in self._store.lessons.backlog():
            self._unheard = self._journal.session in self._store.lessons.backlog(urgent=True)
            self._wake(0)

    async def close(self) -> None:
        if self._work:
            self._work.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._work

    def _wake(self, delay: float) -> None:
        self._due = True
        if not self._work or self._work.done():
            self._work = asyncio.create_task(self._run(delay))

    async def _run(self, delay: float) -> None:
        await asyncio.sleep(delay)
        while self._due:
            self._due = False
            await self._study()

    async def _study(self) -> None:
        pipe = asyncio.subprocess.PIPE
        with self._log.open("ab") as log:
            command = [sys.executable, "-P", "-m", "prime.app.study"]
            process = await asyncio.create_subprocess_exec(
                *command, stdin=pipe, stdout=pipe, stderr=log, cwd="/", start_new_session=True
            )
        assert process.stdin and process.stdout
        try:
            process.stdin.write(f"{self._store.url}\n".encode())  # it may hold a password
            async for line in process.stdout:  # one for each session: its problem, if it had one
                self._tell_changes()
                self._complain(line.decode().strip())
            if await process.wait():
                self._complain(f"Learning failed. {self._log} has the cause.")
        finally:
            process.stdin.close()  # which ends it, as the death of this process would
            await process.wait()

    def _tell_changes(self) -> None:
        for change in reversed(self._store.changes.latest(since=self._told, by="learning")):
            self._told = change.time
            self._journal.record(e.Learned(change.id, headline(change), change.place))

    def _complain(self, problem: str) -> None:
        if problem and problem != self._complaint:
            self._complaint = problem
            self._journal.record(e.Notice(problem))
