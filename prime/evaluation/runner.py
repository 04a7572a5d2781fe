"""What evaluation and evolution share: a suite, a model, where rollouts run, and their cache."""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from prime.agent.budget import Budget
from prime.agent.compaction import ASSUMED_WINDOW
from prime.agent.prompts import Prompts, root_digest
from prime.agent.spending_limits import SpendingLimit, daily_limits, require_price
from prime.app.client import Client
from prime.core import events as e
from prime.core.settings import Settings
from prime.evaluation import energy, ray_cluster
from prime.evaluation.rollout import Rollout, run_rollout
from prime.learning.episode import digest_of_prompt
from prime.learning.models import LearningModels
from prime.library.library import Library
from prime.library.redaction import redact
from prime.models.http import LOOPBACK
from prime.models.model import Model
from prime.models.selection import choose
from prime.sessions.approvals import NO_GRANTS
from prime.sessions.sandboxing import Sandboxing
from prime.sessions.session import options_for
from prime.variants.variant_files import SETTABLE
from prime_archive.backend import Attempt
from prime_archive.rollouts import PLAIN
from prime_archive.splits import Split, split
from prime_archive.tasks import Day, Outcome, Suite, Task
from prime_archive.variant import ROOT, Variant, digest_of

TASK_STEPS = 30
_GUESS = 6, 2500, 250  # steps a task, and tokens in and out a step
_CONDITIONS = [*SETTABLE, "max_steps", "cell_timeout", "context_window", "sandbox", "skills"]
_CONDITIONS += ["base_url", "prices"]


class RolloutRunner(Client):
    def __init__(self, suite: Suite, tell: e.Report, ray: str | None = None, **flags: Any) -> None:
        super().__init__(None, **flags)
        self.suite, self._tell, self._ray = suite, tell, ray
        self.settings = self._settings(self._workspace(None), None)  # with the variant's
        self.variant = self._archive.find(self.settings.variant)
        self._cache: dict[str, dict[str, Outcome]] = {}

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[Model]:
        """Yields the variant's model."""
        plain = self._settings(self._workspace(None), None, variant=ROOT)
        self._place = options_for((await choose(plain))[0], plain)
        own = self.settings_for(self.variant)
        Sandboxing.find(own, self._home, self._workspace(None)).check("auto")
        self.conditions = self._conditions()
        self._library = Library(self._home, self._store, own, None, self.notify)
        models = LearningModels(self._library, Prompts(self.variant), self._tell)
        async with contextlib.AsyncExitStack() as stack:
            self._models = await stack.enter_async_context(contextlib.aclosing(models))
            model = await models.model()  # which also keeps an engine loaded
            self._require_price(model)
            self._cluster = None
            if self._ray:
                joined = ray_cluster.connect(self._ray, self._home, self._store)
                self._cluster = stack.enter_context(joined)
            self._meter = energy.EnergyMeter(energy.processors() + energy.cards())
            yield model

    def limits(self) -> list[SpendingLimit]:
        """Return the limits that all the tasks of this run share."""
        return []

    def settings_for(self, variant: Variant) -> Settings:
        """Those of a task's session, but for its limits."""
        settings = self._settings(self._workspace(None), None, variant=variant)
        trusted = self._archive.is_trusted(variant)
        return replace(
            settings,
            **({} if settings.model else self._place),
            **NO_GRANTS,
            **dict.fromkeys(["min_time", "min_tokens", "max_cost", "max_tokens", "max_time"]),
            check="",
            sandbox=self._flags.get("sandbox", "strict") if trusted else "strict",
            venv="none",
            track_files=False,
            hide=(*settings.hide, *map(str, self.suite.sources)),
            max_steps=settings.max_steps or TASK_STEPS,
        )

    def rollout(self, variant: Variant, day: Day, **limits: float | None) -> Rollout:
        settings = replace(self.settings_for(variant), **limits)
        return Rollout(dataclasses.replace(self.suite, tasks=day), variant, settings)

    async def outcomes(
        self, rollout: Rollout, on_event: e.Listener = lambda _: None
    ) -> AsyncGenerator[Outcome]:
        if self._cluster:
            for outcome in await self._cluster.run_rollout(rollout, on_event):
                yield outcome
            return
        meter = self._meter if _runs_here(rollout.settings) else energy.EnergyMeter([])
        async with contextlib.aclosing(
            run_rollout(rollout, self._home, on_event, meter, self.limits())
        ) as outcomes:
            async for outcome in outcomes:
                yield outcome

    def recall(self, variant: Variant, day: Day, attempt: Attempt = PLAIN) -> list[Outcome] | None:
        known = self._known(variant)
        found = [known[key] for task in day if (key := self._key(day, task, attempt)) in known]
        return found if len(found) == len(day) else None

    def keep(self, variant: Variant, day: Day, outcome: Outcome, attempt: Attempt = PLAIN) -> None:
        if outcome.score is not None:
            key = self._key(day, next(task for task in day if task.id == outcome.id), attempt)
            self._known(variant)[key] = outcome
            self._store.variants.keep(
                key,
                outcome,
                variant=variant.digest,
                conditions=self._conditions_of(variant),
                suite=self.suite.name if attempt == PLAIN else None,
                root=root_digest(),
            )

    def forget(self, variant: Variant, days: list[Day]) -> None:
        keys = [self._key(day, task, PLAIN) for day in days for task in day]
        self._store.variants.forget(variant.digest, self._conditions_of(variant), keys)
        self._cache.pop(variant.digest, None)

    def splits(self, seen_too: Collection[str] = ()) -> dict[Split, list[Day]]:
        """`seen_too` are ids of tasks that are not sealed either."""
        seen = self._store.variants.seen_tasks()

        def is_seen(task: Task) -> bool:
            return task.id in seen_too or not seen.isdisjoint(
                [task.digest, digest_of_prompt(task.prompt, redact)]
            )

        return split(self.suite.tasks, is_seen)

    def estimate(self, model: Model, tasks: list[Task], rollouts: int) -> str:
        steps, read, written = _GUESS
        steps = min(steps, self.settings.max_steps or steps)
        read = min(read, (model.profile.window or ASSUMED_WINDOW) // 4)
        written = min(written, self.settings.max_reply_tokens or written)
        read += sum(len(task.prompt) for task in tasks) // 4 // max(len(tasks), 1)
        price, count = model.profile.price, rollouts * steps
        cost = "an unknown cost"
        if price:
            cost = f"${count * (read * price.input + written * price.output):,.2f}"
        return (
            f"At {steps} steps each, that is about {count * (read + written):,} tokens and {cost}."
        )

    def notify(self, text: str) -> None:
        self._tell(e.Notice(text))

    def _require_price(self, model: Model) -> None:
        require_price(
            model, Budget(self.settings).limits() + daily_limits(self._store, self.settings)
        )

    def _conditions(self) -> str:
        library = self._store.changes.library_generation() if self.settings.skills else 0
        return digest_of([root_digest(), library])

    def _conditions_of(self, variant: Variant) -> str:
        """All that a score depends on, beside the variant's files and the task."""
        return digest_of([self.conditions, self._ground(self.settings_for(variant))])

    def _ground(self, settings: Settings) -> list[object]:
        return [getattr(settings, name) for name in _CONDITIONS]

    def _key(self, day: Day, task: Task, attempt: Attempt) -> str:
        past = digest_of([(each.digest, each.setup) for each in day])
        return f"{task.id} {past} {'' if attempt == PLAIN else digest_of(attempt)}"

    def _known(self, variant: Variant) -> dict[str, Outcome]:
        if variant.digest not in self._cache:
            stored = self._store.variants.recall(variant.digest, self._conditions_of(variant))
            self._cache[variant.digest] = stored
        return self._cache[variant.digest]


def _runs_here(settings: Settings) -> bool:
    host = urlsplit(settings.base_url or "").hostname
    return host in LOOPBACK or str(settings.model).startswith("local/")
