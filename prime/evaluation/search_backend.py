"""What evolution and training share: the archive's lab with real sessions, and promotion."""

import dataclasses
import functools
import itertools
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from prime.agent.spending_limits import SpendingLimit
from prime.core import events as e
from prime.core.errors import UsageError
from prime.evaluation.runner import RolloutRunner
from prime.models.model import Model
from prime.sessions.sandboxing import Sandboxing
from prime.sessions.session import options_for
from prime.sessions.trial import Trial, long_shots
from prime.store.changes import Author, Change
from prime_archive.backend import Attempt, NoProposal, SearchLimits, SearchState
from prime_archive.gate import Verdict
from prime_archive.rollouts import RolloutBudget
from prime_archive.tasks import Day, Outcome, Suite
from prime_archive.variant import HOOKS, ROOT, Variant

_ANY = float("inf")


class SessionBackend(RolloutRunner):
    _model: Model

    def __init__(self, suite: Suite, tell: e.Report, **flags: Any) -> None:
        super().__init__(suite, tell, **flags)
        self._variants = [v for v in self._archive.all() if v.hooks == HOOKS or not v.code]
        promotions, find = self._archive.promotions, self._archive.find
        self._serving = [ROOT, *(find(each.variant) for each in promotions.all())]
        self._taken_back = [(find(key), by) for key, by in promotions.taken_back().items()]
        if self.variant != self._serving[-1]:
            self.notify(f"Your `variant` setting keeps {self.variant.name} in use, whatever wins.")
        self.variant = self._serving[-1]
        self._limit_key = secrets.token_hex(4)
        self._teacher: dict[str, Any] = {}  # the settings that lead to it

    def variants(self) -> list[Variant]:
        return self._variants

    def derive(
        self, parent: Variant, changes: Mapping[str, str], reason: str, operator: str
    ) -> Variant:
        try:
            child = self._archive.derive(parent, changes, reason, operator)
        except UsageError as error:
            raise NoProposal(str(error)) from error
        if all(child.id != each.id for each in self._variants):
            self._variants.append(child)
        return child

    def is_barred(self, variant: Variant) -> bool:
        return variant != self.variant and any(
            variant.digest == old.digest
            or (by != "user" and old.code == variant.code not in ("", self.variant.code))
            for old, by in self._taken_back
        )

    async def run(
        self, variant: Variant, day: Day, attempt: Attempt, pay: Callable[[float], None]
    ) -> list[Outcome]:
        def on_event(news: e.Record | e.Live) -> None:
            if isinstance(news, e.Record) and isinstance(news.event, e.Spent) and news.event.cost:
                pay(news.event.cost)
            elif isinstance(news, e.Record) and isinstance(news.event, e.Configured):
                adapters.add(news.event.adapter)

        adapters: set[str | None] = set()

        if not self._can_run(variant):
            why = "Its code needs a sandbox."
            return [Outcome(t.id, t.family, score=0, feedback=why, crashed=True) for t in day]
        # A worker's spending is known only at its end, so it gets a share of what is left.
        share = self._rollouts.left().cost / self._rollouts.jobs / len(day)
        rollout = self.rollout(variant, day, max_cost=share if self._ray and share < _ANY else None)
        rollout = dataclasses.replace(
            rollout,
            settings=replace(rollout.settings, **self._teacher if attempt.by_teacher else {}),
            trial=self._trial_for(day, attempt),
            teacher=self._teacher.get("model"),
        )
        outcomes = [outcome async for outcome in self.outcomes(rollout, on_event)]
        own, serving = rollout.settings.adapter, self.variant.settings.get("adapter")
        if adapters and own not in (None, serving, *adapters):  # it would score as the base does
            why = f"Its adapter {own} could not be had. The notices of its session say why."
            outcomes = [replace(each, score=None, feedback=why) for each in outcomes]
        for outcome in outcomes:
            self.keep(variant, day, outcome, attempt)
        return outcomes

    def limits(self) -> list[SpendingLimit]:
        if not (most := self.settings.max_cost):
            return []
        name = f"The limit of ${most:g}"
        return [
            SpendingLimit(
                self._limit_key, "cost", lambda: self._rollouts.left().cost, name, "--max-cost"
            )
        ]

    def mark_seen(self, days: list[Day]) -> None:
        self._store.variants.mark_seen(task.digest for day in days for task in day)

    def save(self, state: SearchState) -> None:
        raise NotImplementedError

    def tell(self, text: str) -> None:
        self.notify(text)

    def _open_budget(self, state: SearchState, rollouts: int, jobs: int) -> None:
        limits = SearchLimits(
            rollouts, self.settings.max_cost or _ANY, self.settings.max_time or _ANY
        )
        self._rollouts = RolloutBudget(self, state, limits, jobs)

    async def _hire(self, name: str) -> Model:
        """As the teacher."""
        self._teacher = options_for(await self._models.address(name), self.settings_for(ROOT))
        self._teacher |= dict.fromkeys(["context_window", "max_reply_tokens", "adapter"])
        self._require_price(model := await self._models.model(name))
        return model

    def _trial_for(self, day: Day, attempt: Attempt) -> Trial:
        if attempt.number and self._model.profile.small and not attempt.by_teacher:
            shots = long_shots(day[0].prompt, attempt.failure, attempt.hint)
            return next(itertools.islice(shots, attempt.number - 1, None))
        return Trial(hint=attempt.hint)

    @functools.cached_property
    def _has_sandbox(self) -> bool:
        return Sandboxing.find(self.settings_for(ROOT), self._home, self._workspace(None)).confined

    def _can_run(self, variant: Variant) -> bool:
        return self._has_sandbox or self._archive.is_trusted(variant)

    def _promote(self, finalist: Variant, verdict: Verdict | None, by: Author) -> Change | None:
        promotions = self._archive.promotions
        if not (verdict and verdict.passed):
            return None
        if promotions.active() != self._serving[-1].id:
            self.notify("Another variant was promoted meanwhile, so this one is not.")
            return None
        waits = by == "learning" and self.settings.learn == "ask"
        model = self.settings_for(finalist).model
        return promotions.promote(finalist, str(verdict), by, model, waits=waits)
