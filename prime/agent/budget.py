"""What a run has spent, with all its subagents and side calls, and whether it may go on."""

import secrets
import time
from collections.abc import Callable

from prime.agent.spending_limits import SpendingLimit, reached
from prime.core.events import Event, Json, Replied, Spent
from prime.core.settings import Settings
from prime.core.text import counted


def out_of_steps(limit: int) -> str:
    return f"The limit of {counted(limit, 'step')} was reached."


class Budget:
    """Counts a run's steps, tokens, cost and time against its settings."""

    def __init__(self, settings: Settings, outer: Callable[[], list[SpendingLimit]] = list) -> None:
        """`outer` gives the limits that the run shares with others, such as the day's."""
        self._settings = settings
        self._outer = outer
        self._key = secrets.token_hex(4)
        self.reset()

    def reset(self) -> None:
        self.steps = self.tokens = 0
        self._claimed = 0  # steps, with those that are under way
        self._known_cost, self._unpriced = 0.0, False
        self._started = time.monotonic()

    @property
    def cost(self) -> float | None:
        return None if self._unpriced else round(self._known_cost, 8)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def apply(self, event: Event) -> None:
        if isinstance(event, Replied):
            self.steps += bool(event.model)
        elif isinstance(event, Spent):
            self.tokens += event.input_tokens + event.output_tokens
            self._known_cost += event.cost or 0
            self._unpriced |= event.cost is None

    def claim_step(self) -> str | None:
        """Take a step from the budget, or say why there is none."""
        reason = self.exhausted()
        self._claimed += not reason
        return reason

    def limits(self) -> list[SpendingLimit]:
        """Return all the limits on its tokens and cost."""
        own = []
        if tokens := self._settings.max_tokens:
            name = f"The limit of {counted(tokens, 'token')}"
            own.append(
                SpendingLimit(f"{self._key} tokens", "tokens", lambda: tokens - self.tokens, name)
            )
        if cost := self._settings.max_cost:
            name = f"The limit of ${cost:g}"
            own.append(
                SpendingLimit(
                    self._key, "cost", lambda: cost - self._known_cost, name, "--max-cost"
                )
            )
        return own + self._outer()

    def exhausted(self, *, steps: bool = True) -> str | None:
        most = self._settings.max_steps
        if steps and most and self._claimed >= most:
            return out_of_steps(most)
        return reached(self.limits()) or self.overtime()

    def overtime(self) -> str | None:
        most = self._settings.max_time
        return f"The limit of {most:g} s was reached." if most and self.seconds >= most else None

    def left(self) -> Json:
        settings, limits = self._settings, self.limits()
        cost = min((each.left() for each in limits if each.unit == "cost"), default=None)
        left = {
            "steps": settings.max_steps and settings.max_steps - self._claimed,
            "tokens": min((each.left() for each in limits if each.unit == "tokens"), default=None),
            "cost": cost and round(cost, 4),
            "seconds": settings.max_time and round(settings.max_time - self.seconds),
        }
        return {name: value and max(value, 0) for name, value in left.items()}
