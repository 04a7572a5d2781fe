"""Run a suite: in parallel to measure, or in order to learn from its feedback."""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from prime.agent.budget import Budget
from prime.agent.spending_limits import SpendingLimit
from prime.core import events as e
from prime.core.errors import PrimeError, UsageError
from prime.core.text import counted
from prime.evaluation.rollout import Rollout
from prime.evaluation.runner import RolloutRunner
from prime.learning.episode import Episode
from prime.learning.pipeline import Learner
from prime.library.wording import headline
from prime.sessions.trial import Trial
from prime_archive.tasks import Day, Outcome, Suite, Task, days

OUTAGES = 5  # tasks in a row that could not be tried, after which the rest would be none better
OPEN = "open"


@dataclass
class EvaluationProgress:
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    stopped: str | None = None  # why tasks are left
    outages: int = 0


class Evaluation(RolloutRunner):
    def __init__(self, suite: Suite, tell: e.Report, *, learns: bool = False, **flags: Any) -> None:
        super().__init__(suite, tell, **flags)
        if learns and (self.settings.learn == "off" or not self.settings.skills or self._ray):
            raise UsageError("--learn needs the library, no --ray, and `learn` not set to off.")
        self._learns, self._warn = learns, functools.cache(self.notify)
        self.budget = Budget(replace(self.settings, max_steps=None))
        self.progress = EvaluationProgress()
        self._began = self._store.spending.learning_today()[1]

    async def run(
        self, on_outcome: Callable[[Outcome], None], jobs: int = 1, *, resume: bool = False
    ) -> None:
        self._jobs = jobs
        async with self.connected() as model:
            queue = iter(left := self._days_left(resume, on_outcome))
            self._outdated = [] if resume else left  # the last run's stay until this one scores
            tasks = [task for day in left for task in day]
            guess = self.estimate(model, tasks, len(tasks))
            more = " Learning adds up to learn_cost." * self._learns
            self.notify(f"{counted(len(tasks), 'task')} on {model.name}. {guess}{more}")

            async def work() -> None:
                for day in queue:
                    if not self._is_over():
                        await self._day(day, on_outcome)

            workers = [asyncio.create_task(work()) for _ in range(1 if self._learns else jobs)]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.wait(workers)

    def limits(self) -> list[SpendingLimit]:
        return self.budget.limits()

    def narrow(self, split: str | None, limit: int | None = None) -> None:
        """To the tasks with that label, or with "open" to those that are not sealed."""
        tasks = [t for t in self.suite.tasks if split is None or t.split.lower() == split.lower()]
        if not tasks and str(split).lower() == OPEN:
            sealed = {task.id for day in self.splits()["sealed"] for task in day}
            tasks = [task for task in self.suite.tasks if task.id not in sealed]
        if not tasks:
            known = ", ".join(sorted({task.split for task in self.suite.tasks} - {""})) or "none"
            raise UsageError(f"No task is of the split {split!r}. The suite has: {known}.")
        self.suite = dataclasses.replace(self.suite, tasks=tasks[:limit])

    @property
    def cost(self) -> float | None:
        learning = self._store.spending.learning_today()[1] - self._began if self._learns else 0
        costs = [each.cost for each in self.progress.outcomes.values()]
        return None if None in costs else round(sum(filter(None, costs)) + max(learning, 0), 8)

    def _conditions(self) -> str:
        return "learning" if self._learns else super()._conditions()  # which changes as it goes

    def _days_left(self, resume: bool, on_outcome: Callable[[Outcome], None]) -> list[Day]:
        left = []
        for day in (whole := days(self.suite.tasks)):
            if not (known := resume and self.recall(self.variant, day)):
                left.append(day)
            for outcome in known or []:
                on_outcome(self.progress.outcomes.setdefault(outcome.id, outcome))
        if resume and len(left) == len(whole):
            self.notify("No task has a score with these settings yet, so all are run.")
        return left

    def _is_over(self) -> bool:
        self.progress.stopped = self.progress.stopped or self.budget.exhausted(steps=False)
        return bool(self.progress.stopped)

    def _rollout(self, day: Day, **more: Any) -> Rollout:
        left = self.budget.left()
        limits = {"max_time": left["seconds"] or None}
        if self._ray:  # a worker's spending is known only at its end, so it gets a share
            limits["max_cost"] = left["cost"] and left["cost"] / self._jobs / len(day)
            limits["max_tokens"] = left["tokens"] and max(
                left["tokens"] // self._jobs // len(day), 1
            )
        return dataclasses.replace(self.rollout(self.variant, day, **limits), **more)

    async def _day(self, day: Day, on_outcome: Callable[[Outcome], None]) -> None:
        outcomes = self.outcomes(self._rollout(day, tells_feedback=self._learns), self._on_event)
        async with contextlib.aclosing(outcomes):
            async for outcome in outcomes:
                if self._learns and outcome.score is not None:
                    await self._learn(outcome.session, day[0] if outcome.id == day[0].id else None)
                if "command not found" in outcome.feedback:
                    self.notify(f"The check of {outcome.id} may be broken: {outcome.feedback}")
                self._keep(day, outcome)
                on_outcome(outcome)
                if outcome.cut_short:
                    self.progress.stopped = self.progress.stopped or outcome.feedback
                if outcome.id != day[-1].id and self._is_over():
                    return

    async def _learn(self, session: str, task: Task | None) -> None:
        """With no `task`, it built on earlier ones of its day, and cannot be replayed alone."""

        async def replay(_: Episode, trial: Trial) -> tuple[str, float] | None:
            if not task or self._is_over():
                return None
            rollout = self._rollout([task], trial=trial, purpose="retry")
            [outcome] = [each async for each in self.outcomes(rollout)]
            return None if outcome.score is None else (outcome.session, outcome.score)

        changes, lessons = self._store.changes, self._store.lessons
        since = next((change.time for change in changes.latest(1)), 0)
        lessons.want(session, waits=False)
        try:
            await Learner(self._library, self._models).study(session, replay)
        except PrimeError as error:
            self.notify(f"Nothing was learned from session {session}: {error}")
        for change in reversed(changes.latest(since=since, session=session)):
            self.notify(headline(change))

    def _keep(self, day: Day, outcome: Outcome) -> None:
        progress = self.progress
        progress.outcomes[outcome.id] = outcome
        if outcome.score is not None and self._outdated:
            self.forget(self.variant, self._outdated)
            self._outdated = []
        self.keep(self.variant, day, outcome)
        untried = outcome.score is None and not outcome.cut_short
        progress.outages = progress.outages + 1 if untried else 0
        if progress.outages >= OUTAGES:
            progress.stopped = progress.stopped or f"{OUTAGES} tasks in a row could not be tried."

    def _on_event(self, news: e.Record | e.Live) -> None:
        if isinstance(news, e.Record):
            self.budget.apply(news.event)
            if isinstance(news.event, e.Configured) and self.settings.adapter != news.event.adapter:
                self._warn(f"These scores are without the adapter {self.settings.adapter}.")
