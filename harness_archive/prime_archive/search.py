"""A search picks parents in the archive, changes them, scores the children, and gates one."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from random import Random
from statistics import fmean
from typing import Any

from prime_archive import gate
from prime_archive.backend import (
    Attempt,
    NoProposal,
    OperatorTally,
    OutOfBudget,
    SearchBackend,
    SearchState,
    TasksUntried,
)
from prime_archive.gate import Outcomes, Verdict
from prime_archive.rollouts import RolloutBudget
from prime_archive.splits import Split, first_tasks, related_groups, unquoted
from prime_archive.tasks import Day, Outcome, Task, days
from prime_archive.variant import Variant

# One search uses at most so many tasks.
MOST_TRAINING = 500
MOST_VALIDATION = 100
TEACHER_TASKS = 20  # of the sealed ones, for the report
_FIRST_STAGE = 8  # validation days that a child does first
_GROWTH = 3  # Each later stage is so many times as large.
_GATE_BATCH = 10  # days that each side of the gate does before the other catches up
_EXPLORE_RATE = 0.15  # how often a parent is one that has no score yet
_MAX_REFUSALS = 3  # in a row, after which an operator is no longer picked
_MAX_OUTAGES = 3  # rounds in a row
_IDLE_ROUNDS = 20
_MAX_UNSCORED = 0.2  # the share of tasks that may go untried


@dataclass(frozen=True)
class SearchRound:
    """A round holds what an operator works with. It has only the training tasks."""

    parent: Variant
    training: list[Day]
    random: Random
    rollouts: RolloutBudget
    backend: SearchBackend
    state: SearchState


Operator = Callable[[SearchRound], Awaitable[Variant]]


def begin(
    incumbent: Variant, splits: dict[Split, list[Day]], rollouts: int, seed: int
) -> SearchState:
    """Choose the tasks for a new search, and return its first state."""
    training = splits["train"]
    validation = splits["validation"]
    if not (training and validation):  # of a handful of tasks, all may fall on one side
        spare = related_groups(training + validation)
        training, validation = ([day for each in spare[at::2] for day in each] for at in (0, 1))
    most = min(max(rollouts // 10, _FIRST_STAGE), MOST_VALIDATION)
    chosen = {
        "train": first_tasks(training, MOST_TRAINING) or training[:1],
        "validation": first_tasks(validation, most) or validation[:1],
        "sealed": first_tasks(splits["sealed"], gate.MAX_TASKS),
    }
    ids = {part: [day[0].id for day in each] for part, each in chosen.items()}
    digests = {task.id: task.digest for each in chosen.values() for day in each for task in day}
    return SearchState(incumbent.id, seed, ids, digests)


class Search:
    """A search looks for a variant that beats the incumbent, and tests it at the gate."""

    def __init__(
        self, backend: SearchBackend, tasks: list[Task], state: SearchState, rollouts: RolloutBudget
    ) -> None:
        self._backend = backend
        self._tasks = tasks
        self._state = state
        self._rollouts = rollouts
        self._days = {day[0].id: day for day in days(tasks)}
        self.validation = self.part("validation")
        self.incumbent = self.variant(state.incumbent)

    def part(self, split: Split) -> list[Day]:
        """Return the days that this search uses from a split."""
        return [self._days[key] for key in self._state.splits[split]]

    def variant(self, key: str) -> Variant:
        return next(each for each in self._backend.variants() if each.id == key)

    async def explore(self, operators: Mapping[str, Operator], spare: int = 0) -> Variant | None:
        """Run rounds, and return the best variant if it beat the incumbent on validation.

        The gate's rollouts are held back, and up to `spare` more.
        """
        state = self._state
        rollouts = self._rollouts
        if state.finalist:
            return self.variant(state.finalist)
        self._backend.mark_seen(self.part("train") + self.validation)
        with contextlib.suppress(OutOfBudget):
            require_scores(await rollouts.measure(self.incumbent, self.validation))
            if not state.sized:  # the gate gets at most half, with two rollouts a task
                gate_days = first_tasks(self.part("sealed"), int(rollouts.affordable() / 4))
                state.splits["sealed"] = [day[0].id for day in gate_days]
                state.sized = True
            sealed = sum(map(len, self.part("sealed")))
            with rollouts.reserving(2 * sealed + min(spare, sealed)):
                await self._rounds(operators)
        return self._finalist()

    async def decide(self, finalist: Variant, *, insist: bool = False) -> Verdict:
        """Test the finalist against the incumbent on sealed tasks, which are then no longer sealed.

        Unless `insist` is set, a test that is unlikely to be decisive is not run.
        """
        state = self._state
        rollouts = self._rollouts
        gate_days = unquoted(self.part("sealed"), self._tasks, finalist)
        gate_days = gate_days if len(related_groups(gate_days)) >= gate.MIN_TASKS else []
        old, new = (rollouts.known(each, self.validation) for each in (self.incumbent, finalist))
        pairs = [(old[key], new[key]) for key in old.keys() & new.keys()]
        if not insist and (early := gate.too_early(len(related_groups(gate_days)), pairs)):
            state.verdict = early
            return early
        state.finalist = finalist.id
        state.splits["sealed"] = [day[0].id for day in gate_days]
        rollouts.charge()
        if gate_days:
            self._backend.notify(
                f"{finalist.name} goes to the gate, on {sum(map(len, gate_days))} tasks."
            )
        old = {}
        new = {}
        try:
            # The two take turns, so that both meet the same conditions.
            for start in range(0, len(gate_days), _GATE_BATCH):
                batch = gate_days[start : start + _GATE_BATCH]
                for variant, outcomes in (self.incumbent, old), (finalist, new):
                    turn = await rollouts.measure(variant, batch)
                    outcomes |= turn
                    require_scores(turn)
                self._backend.mark_seen(batch)
        except OutOfBudget:
            self._backend.notify(
                f"The budget ran out after {len(new)}. The others are still sealed."
            )
        state.verdict = gate.judge(gate_days, old, new)
        return state.verdict

    async def sample_teacher(self, name: str) -> Outcomes:
        """Return the teacher's outcomes on a few tasks that are not sealed, or no longer."""
        gate_days = self.part("sealed") if self._state.verdict else []
        sample = first_tasks(gate_days or self.validation, TEACHER_TASKS)
        sample = first_tasks(sample, int(self._rollouts.left().rollouts))
        with contextlib.suppress(OutOfBudget):
            return await self._rollouts.measure(self.incumbent, sample, Attempt(by_teacher=name))
        return {}

    def score(self, variant: Variant) -> float | None:
        """Return the variant's mean score on the validation tasks that the incumbent has done.

        Return None if it has not done them all, or has crashed on one.
        """
        own, wanted = (self._rollouts.known(v, self.validation) for v in (variant, self.incumbent))
        is_complete = wanted and own.keys() >= wanted.keys() and not _crashed(own)
        return fmean(own[key].score or 0 for key in wanted) if is_complete else None

    async def _rounds(self, operators: Mapping[str, Operator]) -> None:
        state = self._state
        rollouts = self._rollouts
        for name in operators:
            state.tallies.setdefault(name, OperatorTally())
        idle = 0
        outages = 0
        while idle < _IDLE_ROUNDS:
            rollouts.require(min(len(self.validation), _FIRST_STAGE))
            if not (state.plan and state.plan[1] in operators):
                random = Random(f"{state.seed} plan {state.round}")
                if not (picked := self._pick_operator(list(operators), random)):
                    return
                state.plan = self._pick_parent(random).id, picked
                state.tallies[picked].tries += 1
                rollouts.charge()
            parent = self.variant(state.plan[0])
            name = state.plan[1]
            spent = state.rollouts
            scored = rollouts.scored
            unscored = rollouts.unscored
            try:
                await self._round(parent, name, operators[name])
            finally:
                state.tallies[name].rollouts += state.rollouts - spent
            state.round += 1
            state.plan = None
            state.replies = {}
            rollouts.charge()
            idle = idle + 1 if state.rollouts == spent else 0
            if rollouts.scored > scored:
                outages = 0
            elif rollouts.unscored > unscored:
                outages += 1
            if outages >= _MAX_OUTAGES:
                raise TasksUntried(f"No task could be tried in {_MAX_OUTAGES} rounds.")

    async def _round(self, parent: Variant, name: str, operator: Operator) -> None:
        state = self._state
        rollouts = self._rollouts
        tally = self._state.tallies[name]
        random = Random(f"{state.seed} round {state.round}")
        heading = f"{state.round + 1}. {name} on {parent.name}:"
        try:
            with rollouts.reserving(sum(map(len, self.validation))):
                rollouts.require(1)
                given = SearchRound(
                    parent, self.part("train"), random, rollouts, self._backend, state
                )
                child = await operator(given)
            if child.digest == parent.digest:
                raise NoProposal("It changed nothing.")
            if child.digest in state.raced:
                raise NoProposal(f"It has come to {child.name} again.")
        except NoProposal as refusal:
            tally.refusals += 1
            tally.complaint = str(refusal)
            self._backend.notify(f"{heading} no proposal. {refusal}")
            return
        gain, summary = await self._race(child, parent)
        tally.proposed += 1
        tally.refusals = 0
        if gain > 0:
            tally.improved += 1
        state.raced.append(child.digest)
        self._backend.notify(f"{heading} {child.name} {summary}. {child.reason}")

    async def _race(self, child: Variant, parent: Variant) -> tuple[float, str]:
        """Run the child on more and more validation tasks, for as long as it keeps up.

        Return its gain over the parent, and a phrase that describes the result.
        """
        size = _FIRST_STAGE
        while True:
            is_last = size * 1.5 >= len(self.validation)  # A small remainder joins this stage.
            stage = self.validation if is_last else self.validation[:size]
            new = await self._rollouts.measure(child, stage)
            if _crashed(new):
                return 0, "crashed"
            old = await self._rollouts.measure(parent, stage)
            pairs = [(old[key], new[key]) for key in new if old[key].score is not None]
            gain = sum((b.score or 0) - (a.score or 0) for a, b in pairs) / max(len(pairs), 1)
            summary = f"{100 * gain:+.0f} points on {len(pairs)} tasks"
            if len(stage) == len(self.validation):
                return gain, f"scores {summary}"
            alike = all((a.score, a.answer) == (b.score, b.answer) for a, b in pairs)
            if gain < 0 or (alike and not gate.is_cheaper(pairs)):
                return 0, f"is dropped at {summary}"
            size *= _GROWTH

    def _pick_operator(self, names: list[str], random: Random) -> str | None:
        """Pick each operator once, and then by Thompson sampling on its rate of improvement."""
        tallies = {n: t for n in names if (t := self._state.tallies[n]).refusals < _MAX_REFUSALS}
        draws = {
            name: random.betavariate(1 + each.improved, 1 + each.tries - each.improved)
            for name, each in tallies.items()
        }
        untried = [name for name, each in tallies.items() if not each.tries]
        return untried[0] if untried else max(draws, key=draws.__getitem__, default=None)

    def _pick_parent(self, random: Random) -> Variant:
        """Pick by Thompson sampling on the pooled scores of each variant and its descendants."""
        variants = {each.id: each for each in self._backend.variants()}
        known = {key: self._rollouts.known(each, self.validation) for key, each in variants.items()}
        pooled: dict[str, list[float]] = {key: [] for key in variants}
        for key in reversed(variants):
            pooled[key] += [outcome.score or 0 for outcome in known[key].values()]
            if (parent := variants[key].parent) in pooled:
                pooled[parent] += pooled[key]
        unmeasured = [key for key in variants if not known[key]]
        if unmeasured and random.random() < _EXPLORE_RATE:
            return variants[random.choice(unmeasured)]
        draws = {
            key: random.betavariate(1 + sum(scores), 1 + len(scores) - sum(scores))
            for key, scores in pooled.items()
            if self.score(variants[key]) is not None and not self._backend.is_barred(variants[key])
        }
        return variants[max(draws, key=draws.__getitem__, default=self.incumbent.id)]

    def _finalist(self) -> Variant | None:
        """Return the best of the variants that beat the incumbent, or match it at a lower cost."""
        old = self._rollouts.known(self.incumbent, self.validation)
        ranked = []
        base = fmean([each.score or 0 for each in old.values()] or [0])
        for variant in self._backend.variants():
            score = self.score(variant)
            same = variant.digest == self.incumbent.digest
            if score is not None and not (same or self._backend.is_barred(variant)):
                new = self._rollouts.known(variant, self.validation)
                pairs = [(old[key], new[key]) for key in old]
                if score > base or (score >= base - gate.MARGIN and gate.is_cheaper(pairs)):
                    ranked.append(((score, -(gate.cost_ratio(pairs) or 0)), variant))
        return max(ranked, key=lambda each: each[0])[1] if ranked else None


def _crashed(outcomes: Outcomes) -> bool:
    return any(each.crashed for each in outcomes.values())


def require_scores(outcomes: Mapping[Any, Outcome]) -> None:
    """Raise TasksUntried if too many of the outcomes have no score."""
    unscored = [each for each in outcomes.values() if each.score is None]
    if len(unscored) > _MAX_UNSCORED * len(outcomes):
        count = f"{len(unscored)} of {len(outcomes)}"
        raise TasksUntried(f"{count} tasks could not be tried. {unscored[0].feedback}")
