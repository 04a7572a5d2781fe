"""`prime evolve`, and the gate by itself: the archive's search, given real sessions and models."""

import contextlib
import dataclasses
import functools
import json
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from prime.core import events as e
from prime.core.errors import PrimeError, UsageError
from prime.core.locks import claimed
from prime.core.text import counted
from prime.evaluation.search_backend import SessionBackend
from prime.evolution.report import EvolutionReport, report
from prime.evolution.teacher import SessionTeacher
from prime.models.model import Model
from prime.store.changes import Author
from prime_archive import gate
from prime_archive.backend import SearchState, TasksUntried
from prime_archive.gate import Outcomes
from prime_archive.rollouts import PLAIN
from prime_archive.search import TEACHER_TASKS, Operator, Search, begin
from prime_archive.tasks import Suite, days
from prime_archive.variant import ROOT, SETTINGS, Variant, digest_of

OPERATORS = "bootstrap", "reflect", "settings", "code", "roles", "model"
_TAUGHT = 6  # rollouts, for each of which the teacher does about the work of one
_RETRIES, _SMALL_RETRIES = 2, 8  # of a training task, in one round


@dataclasses.dataclass(frozen=True)
class EvolutionPlan:
    rollouts: int = 2 * gate.MOST  # enough for the gate by itself
    jobs: int = 4
    teacher: str | None = None
    operators: Sequence[str] = OPERATORS
    models: Sequence[str] = ()  # to try for the agent
    challenger: str | None = None  # goes straight to the gate
    restart: bool = False
    seed: int | None = None


class Evolution(SessionBackend):
    def __init__(
        self,
        suite: Suite,
        plan: EvolutionPlan,
        tell: e.Report,
        on_spending: Callable[[SearchState], None] = lambda _: None,
        **flags: Any,
    ) -> None:
        super().__init__(suite, tell, **flags)
        self._plan, self._on_spending = plan, on_spending
        self._challenger = None if plan.challenger is None else self._archive.find(plan.challenger)
        again = self._serving[1:] and self._challenger == self._serving[-1]  # to prove it
        self.variant = self._serving[-2 if again else -1]
        if self._challenger and self._challenger.digest == self.variant.digest:
            raise UsageError(
                f"It has the same files as {self.variant.name}, which it would replace."
            )
        if plan.models and not self._choices({"model": plan.models}):
            raise UsageError("--try-model needs the model to be unset. Leave out --model.")

    async def evolve(self) -> EvolutionReport:
        by: Author = "user" if self._challenger else "learning"
        async with self.connected() as self._model:
            with self._claimed_search() as state:
                self._open_budget(state, self._plan.rollouts, self._plan.jobs)
                search = Search(self, self.suite.tasks, state, self._rollouts)
                try:
                    finalist, taught = await self._search(search, state)
                except TasksUntried as error:
                    raise PrimeError(f"{error} Run the same command to go on.") from error
                change = self._promote(finalist, state.verdict, by) if finalist else None
                self._store.variants.end_search(self._id)
        return report(search, self._rollouts, state, finalist, taught, change)

    def save(self, state: SearchState) -> None:
        self._store.variants.save_search(self._id, self.conditions, msgspec.json.encode(state))
        self._on_spending(state)

    async def _search(self, search: Search, state: SearchState) -> tuple[Variant | None, Outcomes]:
        if finalist := self._challenger:
            count = 2 * len(state.splits["sealed"])
            self.notify(f"Up to {count} rollouts. {self.estimate(self._model, [], count)}")
        else:
            coach = await self._coach()
            self._announce(search, state, coach)
            finalist = await search.explore(
                self._operators(coach), TEACHER_TASKS * bool(coach.name)
            )
        if finalist:
            await search.decide(finalist, insist=bool(self._challenger))
        name = self._teacher.get("model")
        return finalist, await search.sample_teacher(name) if name else {}

    @contextlib.contextmanager
    def _claimed_search(self) -> Iterator[SearchState]:
        """The one that was cut short, if all about it is the same, or else a new one."""
        plan, tasks = self._plan, self.suite.tasks
        about = [self.variant.id, self._challenger and self._challenger.id, plan.teacher]
        ground = self._ground(self.settings_for(ROOT))
        self._id = digest_of([about, ground, self.suite.name])[:12]
        refusal = "This search is running already. Wait for it, or stop it."
        with claimed(self._home.cache / f"search-{self._id}.lock", refusal):
            row = None if plan.restart else self._store.variants.search(self._id)
            state = msgspec.json.decode(row["state"], type=SearchState) if row else None
            if row and state and state.digests.items() <= {t.id: t.digest for t in tasks}.items():
                self.conditions = str(row["conditions"])
                self.notify(f"Resuming after {counted(state.rollouts, 'rollout')}.")
            else:
                if row:
                    self.notify("The last search is not resumed, as its tasks have changed.")
                seed = secrets.randbits(32) if plan.seed is None else plan.seed
                state = begin(
                    self.variant, self.splits(self._seen_by_others()), plan.rollouts, seed
                )
            yield state

    def _seen_by_others(self) -> set[str]:
        """A person who picks a challenger has the scores of its rivals to go by."""
        if not self._challenger:
            return set()
        others = self._store.variants.rollouts(v.digest for v in (*self._serving, self._challenger))
        found = days(self.suite.tasks)
        return {task.id for day in found for task in day if self._key(day, task, PLAIN) in others}

    def _announce(self, search: Search, state: SearchState, coach: SessionTeacher) -> None:
        parts = [sum(map(len, search.part(each))) for each in ("train", "validation", "sealed")]
        if not all(parts[:2]):
            raise UsageError(
                "A search needs a task to train on and another to validate with, and about half "
                "are sealed. Add tasks, or label some with the splits train and dev."
            )
        left = max(self._plan.rollouts - state.rollouts, 0)
        self.notify("Tasks: {} for training, {} for validation, {} sealed.".format(*parts))
        guess = self.estimate(self._model, self.suite.tasks, left)
        self.notify(f"Up to {counted(left, 'rollout')} on {self._model.name}. {guess}")
        if coach.name:
            own = self.estimate(coach.model, self.suite.tasks, max(left // _TAUGHT, TEACHER_TASKS))
            self.notify(f"{coach.name} proposes, and does some tasks. {own}")

    async def _coach(self) -> SessionTeacher:
        models, settings = self._models, self.settings_for(ROOT)
        model = await self._hire(self._plan.teacher) if self._plan.teacher else self._model
        if not self._plan.teacher and model.profile.small:
            self.notify(
                "So small a model proposes little of use. Name a better one with --teacher."
            )
        return SessionTeacher(
            self._teacher.get("model", ""),
            model,
            replace(settings, **self._teacher),
            self._model,
            self.settings_for,
            models,
            self._store,
            self._home,
            self._id,
            self._rollouts.charge,
            self.limits(),
        )

    def _operators(self, coach: SessionTeacher) -> dict[str, Operator]:
        from prime_archive.operators import edits
        from prime_archive.operators.bootstrap import bootstrap
        from prime_archive.operators.reflect import reflect

        retries = self.settings.hinted_retries
        if retries is None:
            retries = _SMALL_RETRIES if self._model.profile.small else _RETRIES
        settings = self._choices(_settings_to_try(self._model))
        models = self._choices({"model": [m for m in self._plan.models if m != coach.name]})
        operators: dict[str, Operator] = {
            "bootstrap": functools.partial(bootstrap, coach, retries),
            "reflect": functools.partial(reflect, coach),
            "settings": functools.partial(edits.tune, settings, "settings"),
            "code": functools.partial(edits.rewrite, coach),
            "roles": functools.partial(edits.cast, coach),
            "model": functools.partial(edits.tune, models, "model"),
        }
        idle = {"settings": not settings, "model": not models, "code": not self._has_sandbox}
        return {n: operators[n] for n in OPERATORS if n in self._plan.operators and not idle.get(n)}

    def _choices(self, wanted: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
        """Those that would take effect, as the user has left the setting alone."""

        def holds(name: str, value: Any) -> bool:
            variant = dataclasses.replace(ROOT, files={SETTINGS: f"{name} = {json.dumps(value)}"})
            own, plain = (
                self._settings(self._workspace(None), None, variant=v) for v in (variant, ROOT)
            )
            return bool(getattr(own, name) == value != getattr(plain, name))

        kept = {name: [v for v in values if holds(name, v)] for name, values in wanted.items()}
        return {name: values for name, values in kept.items() if values}


def _settings_to_try(model: Model) -> dict[str, list[Any]]:
    profile = model.profile
    found: dict[str, list[Any]] = {"temperature": [0.0, 0.7]}
    found["prompt"] = ["full" if profile.small else "short"]
    found["demonstrations"] = [2, 6]
    if not profile.small:
        found["cell_format"] = ["fenced"] * (profile.tools is not False)
        found |= {"reasoning_effort": ["low", "high"], "context_ceiling": [50_000]}
    return found
