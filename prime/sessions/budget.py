"""What a run has spent, and whether it may go on."""

from prime.core.events import Event, Replied, Spent
from prime.core.settings import Settings
from prime.core.text import counted


class Budget:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.steps = self.tokens = 0
        self._known_cost, self._unpriced = 0.0, False

    @property
    def cost(self) -> float | None:
        return None if self._unpriced else round(self._known_cost, 8)

    def apply(self, event: Event) -> None:
        if isinstance(event, Replied):
            self.steps += 1
        elif isinstance(event, Spent):
            self.tokens += event.input_tokens + event.output_tokens
            self._known_cost += event.cost or 0
            self._unpriced |= event.cost is None

    def exhausted(self) -> str | None:
        limits = self._settings
        if limits.max_steps and self.steps >= limits.max_steps:
            return f"The limit of {counted(limits.max_steps, 'step')} was reached."
        if limits.max_tokens and self.tokens >= limits.max_tokens:
            return f"The limit of {counted(limits.max_tokens, 'token')} was reached."
        if limits.max_cost and self._known_cost >= limits.max_cost:
            return f"The limit of ${limits.max_cost:g} was reached."
        return None
