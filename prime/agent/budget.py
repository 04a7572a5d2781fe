"""Count what a run spends, with its subagents and side calls, and decide if it may go on."""

import secrets
import time
from collections.abc import Callable

from prime.agent.spending_limits import SpendingLimit, reached
from prime.core.events import Event, Json, Replied, Spent
from prime.core.settings import Settings
from prime.core.text import counted


def out_of_steps(limit: int) -> str:
    """Return the reason to give when a run has taken all of its steps."""
    return f"The limit of {counted(limit, 'step')} was reached."


class Budget:
    """A budget counts a run's steps, tokens, cost and time against its settings."""

    def __init__(
        self, settings: Settings, shared_limits: Callable[[], list[SpendingLimit]] = list
    ) -> None:
        """Start at zero. `shared_limits` gives the limits shared with other runs, as the day's."""
        self._settings = settings
        self._shared_limits = shared_limits
        self._key = secrets.token_hex(4)
        self.reset()

    def reset(self) -> None:
        self.steps = 0
        self.tokens = 0
        self._claimed_steps = 0  # with those that are under way
        self._known_cost = 0.0
        self._has_unpriced = False
        self._started = time.monotonic()

    @property
    def cost(self) -> float | None:
        """Return the cost in USD, or None if the price of any request was unknown."""
        return None if self._has_unpriced else round(self._known_cost, 8)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def apply(self, event: Event) -> None:
        """Count the step, or the tokens and the cost, that an event reports."""
        if isinstance(event, Replied) and event.model:  # A strategy's step has no model.
            self.steps += 1
        elif isinstance(event, Spent):
            self.tokens += event.input_tokens + event.output_tokens
            self._known_cost += event.cost or 0
            self._has_unpriced |= event.cost is None

    def claim_step(self) -> str | None:
        """Take a step from the budget, or return the reason why there is none."""
        reason = self.exhausted()
        if not reason:
            self._claimed_steps += 1
        return reason

    def limits(self) -> list[SpendingLimit]:
        """Return all the limits on the run's tokens and cost."""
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
        return own + self._shared_limits()

    def exhausted(self, *, steps: bool = True) -> str | None:
        """Return the reason to stop if a limit is reached. `steps=False` ignores that on steps."""
        limit = self._settings.max_steps
        if steps and limit and self._claimed_steps >= limit:
            return out_of_steps(limit)
        return reached(self.limits()) or self.overtime()

    def overtime(self) -> str | None:
        """Return the reason to stop if the time limit is reached."""
        limit = self._settings.max_time
        return f"The limit of {limit:g} s was reached." if limit and self.seconds >= limit else None

    def left(self) -> Json:
        """Return the steps, tokens, cost and seconds that are left, each None if unlimited."""
        settings = self._settings
        limits = self.limits()
        cost = min((each.left() for each in limits if each.unit == "cost"), default=None)
        left = {
            "steps": settings.max_steps and settings.max_steps - self._claimed_steps,
            "tokens": min((each.left() for each in limits if each.unit == "tokens"), default=None),
            "cost": cost and round(cost, 4),
            "seconds": settings.max_time and round(settings.max_time - self.seconds),
        }
        return {name: value and max(value, 0) for name, value in left.items()}
