"""Nudge an agent that repeats itself, and stop one that goes on doing so."""

from collections.abc import Sequence

from prime.agent.extension import Extension
from prime.agent.persistent_kernel import PersistentKernel
from prime.agent.resources import AgentResources
from prime.core.events import Nudged
from prime.models.model import Model

# These count steps in a row that get nowhere.
NUDGE_AFTER = 3
STUCK_AFTER = 6
_NUDGE_AFTER_POLLING = 50
_STUCK_AFTER_POLLING = 100


class RepetitionCheck:
    """This check watches one agent's steps. It gives longer to an agent that may be polling."""

    def __init__(
        self, resources: AgentResources, kernel: PersistentKernel, extensions: Sequence[Extension]
    ) -> None:
        self._recorder = resources.context.recorder
        self._prompts = resources.config.prompts
        self._kernel = kernel
        self._extensions = extensions
        self._nudged_at = 0  # the number of repeats at which the agent was told of them

    async def why_stuck(self, model: Model) -> str | None:
        """Return the reason to end the turn, if there is one. Before that, nudge the agent."""
        state = self._recorder.state
        if state.unusable >= STUCK_AFTER:
            return f"The model gave {state.unusable} replies in a row that could not be used."
        if state.repeats < NUDGE_AFTER:
            self._nudged_at = 0
            return None
        polls = await self._may_be_polling(model)
        nudge_after = _NUDGE_AFTER_POLLING if polls else NUDGE_AFTER
        stuck_after = _STUCK_AFTER_POLLING if polls else STUCK_AFTER
        if state.repeats < nudge_after:
            self._nudged_at = 0
        elif not 0 < self._nudged_at <= state.repeats:  # It has had no nudge for these repeats.
            self._nudged_at = state.repeats
            self._recorder.record(Nudged(self._prompts.render("repeating", times=state.repeats)))
        elif state.repeats - self._nudged_at >= stuck_after - nudge_after:
            return f"The agent is stuck: it repeated itself for {state.repeats} steps."
        return None

    async def _may_be_polling(self, model: Model) -> bool:
        state = self._recorder.state
        if state.failing or model.profile.small:  # A small model never means to poll.
            return False
        if state.may_progress or any(extension.is_working() for extension in self._extensions):
            return True
        return await self._kernel.has_jobs()
