"""Send an agent back to work if it answers before the run has spent its minimum."""

import asyncio

from prime.agent.budget import Budget
from prime.agent.config import AgentConfig
from prime.agent.recorder import Recorder
from prime.core.events import Notice, Nudged

FIRST_PAUSE_SECONDS = 5
_MAX_IDLE_ANSWERS = 3  # After so many, `min_tokens` alone no longer sends the agent back.
_POLL_SECONDS = 0.25


class MinimumEffort:
    """This check holds one turn to the `min_time` and `min_tokens` settings."""

    def __init__(self, config: AgentConfig, recorder: Recorder, budget: Budget) -> None:
        self._settings = config.settings
        self._render = config.prompts.render
        self._recorder = recorder
        self._budget = budget
        self._sent_back_at_step: int | None = None
        self._idle_answers = 0

    async def sends_back(self) -> bool:
        """Reject the answer if it comes too early, and return whether it did.

        An agent that answers again at once has nothing to do, and waits longer each time.
        """
        state = self._recorder.state
        answered_at_once = self._sent_back_at_step == state.steps - 1
        self._idle_answers = self._idle_answers + 1 if answered_at_once else 0
        if self._idle_answers and (left := self._seconds_left()):
            await self._pause(min(left, FIRST_PAUSE_SECONDS * 2 ** (self._idle_answers - 1)))
        tokens_short = self._budget.tokens < (self._settings.min_tokens or 0)
        early = self._seconds_left() or (tokens_short and self._idle_answers < _MAX_IDLE_ANSWERS)
        if not early or self._budget.exhausted():
            return False
        self._sent_back_at_step = state.steps
        self._recorder.record(Nudged(self._render("too_early"), rejects=True))
        return True

    def _seconds_left(self) -> float:
        minimum = self._settings.min_time or 0
        return max(minimum - self._budget.seconds, 0)

    async def _pause(self, seconds: float) -> None:
        """Wait for so many seconds, or until a message arrives."""
        self._recorder.record(Notice(f"The agent has nothing to add. Waiting {seconds:.0f} s."))
        until = self._budget.seconds + seconds
        while self._budget.seconds < until and not self._recorder.log.has("message"):
            await asyncio.sleep(_POLL_SECONDS)
