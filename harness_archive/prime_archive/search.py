"""Pick a parent from the whole archive, change it, measure the child, and gate one finalist."""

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
from prime_archive.splits import Split, first_tasks, kin, unquoted
from prime_archive.tasks import Day, Outcome, Task, days
from prime_archive.variant import Variant

MOST_TRAINING, MOST_VALIDATION = 500, 100  # tasks in one search
TEACHER_TASKS = 20  # of the sealed ones, for the report
_FIRST_STAGE, _GROWTH = 8, 3
_TURN = 10  # days that each side of the gate does before the other catches up
_EXPLORE = 0.15  # how often a parent is one that has no score yet
_REFUSALS = 3  # in a row, after which an operator rests
_OUTAGES = 3  # rounds in a row
_IDLE_ROUNDS = 20
_UNSCORED = 0.2


@dataclass(frozen=True)
class SearchRound:
    """What an operator has to work with. It never sees a task but those for training."""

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
    training, validation = splits["train"], splits["validation"]
    if not (training and validation):  # of a handful of tasks, all may fall on one side
        spare = kin(training + validation)
        training, validation = ([day for each in spare[at::2] for day in each] for at in (0, 1))
    most = min(max(rollouts // 10, _FIRST_STAGE), MOST_VALIDATION)
    chosen = {
        "train": first_tasks(training, MOST_TRAINING) or training[:1],
        "validation": first_tasks(validation, most) or validation[:1],
        "sealed": first_tasks(splits["sealed"], gate.MOST),
    }
    ids = {part: [day[0].id for day in each] for part, each in chosen.items()}
    digests = {task.id: task.digest for each in chosen.values() for day in each for task in day}
    return SearchState(incumbent.id, seed, ids, digests)


class Search:
    def __init__(
        self, backend: SearchBackend, tasks: list[Task], state: SearchState, rollouts: RolloutBudget
    ) -> None:
        self._backend, self._tasks, self._state, self._rollouts = backend, tasks, state, rollouts
        self._days = {day[0].id: day for day in days(tasks)}
        self.validation = self.part("validation")
        self.incumbent = self.variant(state.incumbent)

    def part(self, split: Split) -> list[Day]:
        return [self._days[key] for key in self._state.splits[split]]

    def variant(self, key: str) -> Variant:
        return next(each for each in self._backend.variants() if each.id == key)

    async def explore(self, operators: Mapping[str, Operator], spare: int = 0) -> Variant | None:
        """Returns the finalist, if any beat the incumbent. `spare` rollouts are left over."""
        state, rollouts = self._state, self._rollouts
        if state.finalist:
            return self.variant(state.finalist)
        self._backend.mark_seen(self.part("train") + self.validation)
        with contextlib.suppress(OutOfBudget):
            require_scores(await rollouts.measure(self.incumbent, self.validation))
            if not state.sized:  # the gate gets at most half, with two rollouts a task
                look = first_tasks(self.part("sealed"), int(rollouts.affordable() / 4))
                state.splits["sealed"], state.sized = [day[0].id for day in look], True
            sealed = sum(map(len, self.part("sealed")))
            with rollouts.reserving(2 * sealed + min(spare, sealed)):
                await self._rounds(operators)
        return self._finalist()

    async def decide(self, finalist: Variant, *, insist: bool = False) -> Verdict:
        """One look, after which its tasks are sealed no more."""
        state, rollouts = self._state, self._rollouts
        look = unquoted(self.part("sealed"), self._tasks, finalist)
        look = look if len(kin(look)) >= gate.FEWEST else []
        old, new = (rollouts.known(each, self.validation) for each in (self.incumbent, finalist))
        pairs = [(old[key], new[key]) for key in old.keys() & new.keys()]
        if not insist and (early := gate.too_early(len(kin(look)), pairs)):
            state.verdict = early
            return early
        state.finalist, state.splits["sealed"] = finalist.id, [day[0].id for day in look]
        rollouts.charge()
        if look:
            self._backend.tell(f"{finalist.name} goes to the gate, on {sum(map(len, look))} tasks.")
        old, new = {}, {}
        try:
            for at in range(0, len(look), _TURN):  # in turns, so that both meet the same weather
                for variant, outcomes in (self.incumbent, old), (finalist, new):
                    outcomes |= (turn := await rollouts.measure(variant, look[at : at + _TURN]))
                    require_scores(turn)
                self._backend.mark_seen(look[at : at + _TURN])
        except OutOfBudget:
            self._backend.tell(f"The budget ran out after {len(new)}. The others are still sealed.")
        state.verdict = gate.judge(look, old, new)
        return state.verdict

    async def sample_teacher(self, name: str) -> Outcomes:
        """On tasks that are not sealed, or no longer."""
        look = self.part("sealed") if self._state.verdict else []
        sample = first_tasks(look or self.validation, TEACHER_TASKS)
        sample = first_tasks(sample, int(self._rollouts.left().rollouts))
        with contextlib.suppress(OutOfBudget):
            return await self._rollouts.measure(self.incumbent, sample, Attempt(by_teacher=name))
        return {}

    def score(self, variant: Variant) -> float | None:
        """None unless it has done all validation tasks that the incumbent has, without a crash."""
        own, wanted = (self._rollouts.known(v, self.validation) for v in (variant, self.incumbent))
        whole = wanted and own.keys() >= wanted.keys() and not _crashed(own)
        return fmean(own[key].score or 0 for key in wanted) if whole else None

    async def _rounds(self, operators: Mapping[str, Operator]) -> None:
        state, rollouts = self._state, self._rollouts
        for name in operators:
            state.tallies.setdefault(name, OperatorTally())
        idle = outages = 0
        while idle < _IDLE_ROUNDS:
            rollouts.require(min(len(self.validation), _FIRST_STAGE))
            if not (state.plan and state.plan[1] in operators):
                random = Random(f"{state.seed} plan {state.round}")
                if not (picked := self._pick_operator(list(operators), random)):
                    return
                state.plan = self._pick_parent(random).id, picked
                state.tallies[picked].tries += 1
                rollouts.charge()
            parent, name = self.variant(state.plan[0]), state.plan[1]
            spent, scored, unscored = state.rollouts, rollouts.scored, rollouts.unscored
            try:
                await self._round(parent, name, operators[name])
            finally:
                state.tallies[name].rollouts += state.rollouts - spent
            state.round, state.plan, state.replies = state.round + 1, None, {}
            rollouts.charge()
            idle = idle + 1 if state.rollouts == spent else 0
            outages = 0 if rollouts.scored > scored else outages + (rollouts.unscored > unscored)
            if outages >= _OUTAGES:
                raise TasksUntried(f"No task could be tried in {_OUTAGES} rounds.")

    async def _round(self, parent: Variant, name: str, operator: Operator) -> None:
        state, rollouts, tally = self._state, self._rollouts, self._state.tallies[name]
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
            tally.refusals, tally.complaint = tally.refusals + 1, str(refusal)
            self._backend.tell(f"{heading} no proposal. {refusal}")
            return
        gain, how = await self._race(child, parent)
        tally.proposed, tally.refusals = tally.proposed + 1, 0
        tally.improved += gain > 0
        state.raced.append(child.digest)
        self._backend.tell(f"{heading} {child.name} {how}. {child.reason}")

    async def _race(self, child: Variant, parent: Variant) -> tuple[float, str]:
        """On more and more validation tasks, for as long as the child keeps up."""
        size = _FIRST_STAGE
        while True:
            stage = self.validation[: size if size * 1.5 < len(self.validation) else None]
            new = await self._rollouts.measure(child, stage)
            if _crashed(new):
                return 0, "crashed"
            old = await self._rollouts.measure(parent, stage)
            pairs = [(old[key], new[key]) for key in new if old[key].score is not None]
            gain = sum((b.score or 0) - (a.score or 0) for a, b in pairs) / max(len(pairs), 1)
            how = f"{100 * gain:+.0f} points on {len(pairs)} tasks"
            if len(stage) == len(self.validation):
                return gain, f"scores {how}"
            alike = all((a.score, a.answer) == (b.score, b.answer) for a, b in pairs)
            if gain < 0 or (alike and not gate.is_cheaper(pairs)):
                return 0, f"is dropped at {how}"
            size *= _GROWTH

    def _pick_operator(self, names: list[str], random: Random) -> str | None:
        """Each once, and then by Thompson sampling on how often each has improved a variant."""
        tallies = {n: t for n in names if (t := self._state.tallies[n]).refusals < _REFUSALS}
        draws = {
            name: random.betavariate(1 + each.improved, 1 + each.tries - each.improved)
            for name, each in tallies.items()
        }
        untried = [name for name, each in tallies.items() if not each.tries]
        return untried[0] if untried else max(draws, key=draws.__getitem__, default=None)

    def _pick_parent(self, random: Random) -> Variant:
        """By Thompson sampling on the pooled scores of each variant and its descendants."""
        variants = {each.id: each for each in self._backend.variants()}
        known = {key: self._rollouts.known(each, self.validation) for key, each in variants.items()}
        clades: dict[str, list[float]] = {key: [] for key in variants}
        for key in reversed(variants):
            clades[key] += [outcome.score or 0 for outcome in known[key].values()]
            if (parent := variants[key].parent) in clades:
                clades[parent] += clades[key]
        unmeasured = [key for key in variants if not known[key]]
        if unmeasured and random.random() < _EXPLORE:
            return variants[random.choice(unmeasured)]
        draws = {
            key: random.betavariate(1 + sum(scores), 1 + len(scores) - sum(scores))
            for key, scores in clades.items()
            if self.score(variants[key]) is not None and not self._backend.is_barred(variants[key])
        }
        return variants[max(draws, key=draws.__getitem__, default=self.incumbent.id)]

    def _finalist(self) -> Variant | None:
        old, ranked = self._rollouts.known(self.incumbent, self.validation), []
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
    unscored = [each for each in outcomes.values() if each.score is None]
    if len(unscored) > _UNSCORED * len(outcomes):
        count = f"{len(unscored)} of {len(outcomes)}"
        raise TasksUntried(f"{count} tasks could not be tried. {unscored[0].feedback}")
