"""The least that a run must spend: an agent that answers before that is sent back."""

import asyncio

from prime.agent.budget import Budget
from prime.agent.config import AgentConfig
from prime.agent.recorder import Recorder
from prime.core.events import Notice, Nudged

FIRST_PAUSE_SECONDS = 5
_IDLE_ANSWERS = 3  # that a floor of tokens alone may cost


class MinimumEffort:
    """For one turn."""

    def __init__(self, config: AgentConfig, recorder: Recorder, budget: Budget) -> None:
        self._settings, self._render = config.settings, config.prompts.render
        self._recorder, self._budget = recorder, budget
        self._sent_back_at: int | None = None
        self._idle = 0

    async def sends_back(self) -> bool:
        """An agent that answers again at once has nothing to do, and waits longer each time."""
        state = self._recorder.state
        self._idle = self._idle + 1 if self._sent_back_at == state.steps - 1 else 0
        if self._idle and (left := self._seconds_left()):
            await self._pause(min(left, FIRST_PAUSE_SECONDS * 2 ** (self._idle - 1)))
        tokens_short = self._budget.tokens < (self._settings.min_tokens or 0)
        early = self._seconds_left() or (tokens_short and self._idle < _IDLE_ANSWERS)
        if not early or self._budget.exhausted():
            return False
        self._sent_back_at = state.steps
        self._recorder.record(Nudged(self._render("too_early"), rejects=True))
        return True

    def _seconds_left(self) -> float:
        floor = self._settings.min_time or 0
        return max(floor - self._budget.seconds, 0)

    async def _pause(self, seconds: float) -> None:
        self._recorder.record(Notice(f"The agent has nothing to add. Waiting {seconds:.0f} s."))
        until = self._budget.seconds + seconds
        while self._budget.seconds < until and not self._recorder.log.has("message"):
            await asyncio.sleep(0.25)
