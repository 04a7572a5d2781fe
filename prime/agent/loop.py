"""The agent: stream a reply, run its cell, record both, repeat."""

import asyncio
import itertools
import time
from collections.abc import Callable
from typing import Literal

from prime.agent.cells import python_blocks
from prime.agent.journal import Journal
from prime.agent.prompts import Briefing
from prime.agent.replies import Replies
from prime.core.events import Cell, CellFinished, Checked, Nudged, TurnEnded
from prime.core.text import counted
from prime_kernels.kernel import CellResult, Kernel, describe_exit
from prime_kernels.launcher import Launcher

OUTPUT_CHARACTERS = 16_000
NUDGE_AFTER, STUCK_AFTER = 3, 6  # steps in a row that get nowhere


class Agent:
    def __init__(self, briefing: Briefing, journal: Journal, launcher: Launcher) -> None:
        self._settings, self._say = briefing.settings, briefing.prompts.say
        self._journal, self._turn = journal, journal.turn
        self._launcher = launcher
        self._kernel = Kernel(launcher, {"done": self._done})
        self._answer: str | None = None
        self._output_limit = OUTPUT_CHARACTERS
        if self._turn.pending or self._turn.outcome:  # cells ran in an earlier process
            self._close_pending("lost")
            journal.record(Nudged(self._say("new_kernel")))

    async def run_turn(self, replies: Replies, exhausted: Callable[[], str | None]) -> TurnEnded:
        journal, turn = self._journal, self._turn
        while True:
            journal.take_messages()
            if turn.answer is not None:
                answer = turn.answer
                if await self._check():
                    return TurnEnded("done", answer)
                if turn.failed_checks >= self._settings.check_attempts:
                    attempts = counted(turn.failed_checks, "attempt")
                    return TurnEnded("failed", answer, f"The check still fails after {attempts}.")
            if reason := self._stuck(replies.model.profile.small):
                return TurnEnded("failed", reason=reason)
            if reason := exhausted():
                return TurnEnded("limit", reason=reason)
            await replies.record_next()
            if window := replies.model.profile.window:
                self._output_limit = min(OUTPUT_CHARACTERS, window // 2)  # a sixth, in tokens
            await self._act()

    def close(self) -> None:
        self._kernel.close()

    async def _act(self) -> None:
        turn = self._turn
        assert turn.reply
        if not turn.pending and turn.answer is None:
            self._journal.record(Nudged(self._say("cut_off" if turn.reply.cut_off else "empty")))
        try:
            while turn.pending and turn.answer is None:
                await self._run(turn.pending[0])
        finally:
            self._close_pending("skipped")

    async def _run(self, cell: Cell) -> None:
        if cell.problem:
            self._journal.record(CellFinished(cell.id, "skipped", self._say(cell.problem)))
            return
        self._answer, started = None, time.monotonic()
        timeout = self._settings.cell_timeout
        running = asyncio.create_task(self._kernel.execute(cell.code, timeout, self._output_limit))
        try:
            await asyncio.wait([running])
        finally:  # also when the turn is cancelled, so that the output so far is kept
            self._kernel.interrupt()
            result = await running
            status = result.status if self._answer is None or result.death else "ok"
            seconds = round(time.monotonic() - started, 3)
            shown = self._shown(result)
            self._journal.record(CellFinished(cell.id, status, shown, seconds, self._answer))

    def _shown(self, result: CellResult) -> str:
        """The output, and what the model needs to know about how the cell ended."""
        reply, notes = self._turn.reply, []
        if result.status in ("timeout", "interrupted", "died"):
            limit = f"{self._settings.cell_timeout:g}"
            notes.append(self._say(result.status, seconds=limit, death=result.death))
        if result.death:
            notes.append(self._say("new_kernel"))
        if self._answer is not None:
            notes.append(self._say("answered"))
        elif reply and reply.fenced and any(itertools.islice(python_blocks(reply.text), 1, 2)):
            notes.append(self._say("more_blocks"))
        return "\n".join(filter(None, [result.output.rstrip(), *notes])) or self._say("no_output")

    async def _done(self, answer: str) -> None:
        self._answer = str(answer)

    async def _check(self) -> bool:
        if not (command := self._settings.check):
            return True
        result = await self._launcher.run(command, self._settings.cell_timeout, self._output_limit)
        if result.exit_code == 0:
            self._journal.record(Checked(command, True, result.output))
            return True
        ending = "timed out" if result.exit_code is None else describe_exit(result.exit_code)
        output = result.output or self._say("no_output")
        nudge = self._say("check_failed", command=command, ending=ending, output=output)
        self._journal.record(Checked(command, False, result.output), Nudged(nudge))
        return False

    def _stuck(self, small: bool) -> str | None:
        turn = self._turn
        if turn.unusable >= STUCK_AFTER:
            return f"The model gave {turn.unusable} replies in a row that could not be used."
        # Repeating a cell that works is polling, unless the model is too small to mean it.
        if turn.outcome and (small or turn.outcome[1] != "ok"):
            if turn.repeats >= STUCK_AFTER:
                return f"The agent is stuck: it ran one cell {turn.repeats} times to no effect."
            if turn.repeats == NUDGE_AFTER:
                self._journal.record(Nudged(self._say("repeating", times=turn.repeats)))
        return None

    def _close_pending(self, status: Literal["skipped", "lost"]) -> None:
        """Give every call a result, as providers reject a history in which one has none."""
        if pending := self._turn.pending:
            self._journal.record(*(CellFinished(c.id, status, self._say(status)) for c in pending))
