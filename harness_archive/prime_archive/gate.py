"""The gate repeats pairs of rollouts on sealed tasks, until they show which variant is better."""

import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import NormalDist, fmean

from msgspec.structs import replace

from prime_archive.backend import Attempt, GuardTasks, OutOfBudget, SearchBackend
from prime_archive.guard import find_harm
from prime_archive.pairs import Pair, cost_ratio, is_cheaper, mean_gains, scored, step_ratio
from prime_archive.rollouts import RolloutBudget, require_scores
from prime_archive.splits import related_groups
from prime_archive.statistics import gain_bounds, spread
from prime_archive.tasks import Day, Outcome
from prime_archive.variant import Variant
from prime_archive.verdict import Comparison, Finding, Look, Verdict

ALPHA = 0.05  # for all the challengers of any 30 days
MARGIN = 0.05  # the score that a cheaper variant may lose, and the least gain worth finding
MIN_TASKS = 6  # With fewer tasks, not even a win on each would pass.
MAX_TASKS = 200  # in one test
MAX_PAIRS = 400
_WINDOW_SECONDS = 30 * 86400
_COST_SHARE = 0.05  # of a test's level, for finding a saving where there is none
_BATCH = 10  # groups that each side does before the other catches up
_GUARD_SHARE = 0.25  # of a small budget may be held back for the guard
_COMPARED_FIRST = 200  # rollouts. Of a larger budget, all but these may be held back.
_FAMILY_TASKS = 3  # The guard sees at least so many of each family.
_PROMISING = 0.2  # the p-value up to which an unproven gain is worth a try
_POWER_Z = 0.84  # A test of the size that is asked for is then decisive four times in five.
_LOOKS_Z = 0.9  # In simulation, repeated looks and uneven gains need about so much more evidence.
_ASSUMED_VARIANCE = 0.3  # of a pair's gain


def next_level(earlier: Sequence[Comparison]) -> float:
    """Return the chance of an error that a new challenger is allowed. They add up to ALPHA."""
    since = time.time() - _WINDOW_SECONDS
    number = 1 + len([each for each in earlier if each.looks and each.began > since])
    return ALPHA / (number * (number + 1))


def detectable_gain(tasks: int, pairs: int, most_pairs: int, level: float) -> float:
    """Return a gain that a test finds at least four times in five, or infinity.

    A test spreads its chance of an error over `most_pairs`, so a run with fewer has only a part.
    """
    pairs = min(pairs, most_pairs)
    if not pairs or min(tasks, pairs) < (fewest := _fewest_tasks(level * pairs / most_pairs)):
        return math.inf
    by_noise = _z(level * pairs / most_pairs) * math.sqrt(_ASSUMED_VARIANCE / pairs)
    by_tasks = math.sqrt(1 + fewest / tasks)  # The signs of a few tasks make a coarse test.
    return min(max(by_noise * by_tasks, fewest / tasks if pairs <= tasks else 0), 1)


def guard_rollouts(backend: SearchBackend, budget: float = math.inf) -> int:
    """Return the rollouts that the guard takes if it sees no loss, up to its share of a budget."""
    tasks = sum(len(day) for each in backend.guard_tasks() for day in each.first)
    return int(min(2 * tasks, max(_GUARD_SHARE * budget, budget - _COMPARED_FIRST)))


class Gate:
    """The gate decides on one challenger, and goes on from the evidence of earlier runs."""

    def __init__(
        self,
        backend: SearchBackend,
        rollouts: RolloutBudget,
        variants: tuple[Variant, Variant],
        sealed: list[Day],
    ) -> None:
        self._backend = backend
        self._rollouts = rollouts
        self._variants = variants
        self._groups = {group[0][0].digest: group for group in related_groups(sealed)}
        self._group_of = {t.id: key for key, days in self._groups.items() for d in days for t in d}
        self._repeats = any(map(backend.is_sampled, variants))
        self.comparison = self._open_comparison()
        self._runs = Counter(pair.old.id for look in self.comparison.looks for pair in look.pairs)

    async def decide(self) -> Verdict:
        """Test the challenger for as long as the budget lasts, and store the verdict."""
        comparison = self.comparison
        if dropped := self._backend.dropped_capabilities(*self._variants):
            harm = f"Its prompt drops {', '.join(dropped)}."
            comparison.verdict = Verdict("harmful", 0, harm=harm)
            self._backend.keep(comparison)
            return comparison.verdict
        if len(self._groups) < (fewest := _fewest_tasks(comparison.level)):
            return Verdict("not enough evidence", 0, needed=fewest)
        sealed = len(self._group_of)
        self._backend.notify(f"{self._variants[1].name} goes to the gate, on {sealed} tasks.")
        with self._rollouts.reserving(guard_rollouts(self._backend, self._rollouts.affordable())):
            chance = await self._compare()
        verdict = self._summary(chance)
        if verdict.passed or verdict.is_promising:
            verdict = await self._guarded(verdict)
        comparison.verdict = verdict
        if comparison.looks:
            self._backend.keep(comparison)
        return verdict

    def _open_comparison(self) -> Comparison:
        """Return the challenger's unfinished comparison if it still has its tasks, or a new one."""
        earlier = self._backend.comparisons()
        digest = self._variants[1].digest
        for each in (each for each in earlier if each.challenger == digest and each.is_open):
            if all(self._group_of.get(pair.old.id) == pair.group for pair in each.pairs):
                return each
            each.verdict = Verdict("not enough evidence", 0, needed=MIN_TASKS)
            self._backend.keep(each)
            self._backend.notify("Its tasks have changed, so its test begins again.")
        return Comparison(digest, time.time(), next_level(earlier))

    async def _compare(self) -> float:
        """Take looks until there is a finding or no budget. Return the p-value."""
        from prime_archive.sign_flips import SignFlipTest

        comparison = self.comparison
        test = SignFlipTest()
        pairs: list[Pair] = []

        def add(look: Look) -> bool:
            pairs.extend(scored(look.pairs))
            return test.look(_group_gains(pairs), look.share)

        for look in comparison.looks:
            add(look)
        with contextlib.suppress(OutOfBudget):
            while not comparison.finding:
                was_complete = self._runs.keys() >= self._group_of.keys()
                look = await self._next_look(pairs)
                comparison.looks.append(look)
                if add(look):
                    comparison.finding = "better"
                elif look.pairs:
                    comparison.finding = self._other_finding(pairs, was_complete=was_complete)
                else:
                    comparison.finding = "not enough evidence"
                if any(pair.new.crashed for pair in look.pairs):
                    comparison.finding = "no better"
                self._backend.keep(comparison)
        return test.chance

    async def _next_look(self, pairs: list[Pair]) -> Look:
        """Run the next batch. If no more can be learned, the look uses all that is left."""
        level = self.comparison.level * (1 - _COST_SHARE)
        most = MAX_PAIRS if self._repeats else len(self._group_of)
        if len(pairs) >= MAX_PAIRS or not (keys := self._due_groups(pairs)):
            return Look([], level)
        new = await self._run([day for key in keys for day in self._groups[key]])
        return Look(new, level * min((len(pairs) + len(new)) / most, 1))

    def _due_groups(self, pairs: list[Pair]) -> list[str]:
        """Return the groups to run next. One that always ties is run ever more seldom."""
        results: dict[str, set[tuple[str, float | None, float | None]]] = defaultdict(set)
        for old, new, key in pairs:
            results[key].add((old.id, old.score, new.score))
        due = {}
        varies = False
        for key, days in self._groups.items():
            runs = self._runs[days[0][0].id]
            is_constant = len(results[key]) <= sum(map(len, days))
            always_ties = is_constant and all(old == new for _, old, new in results[key])
            varies |= runs < 2 or not is_constant
            if not runs or (self._repeats and results[key]):
                due[key] = 2**runs - 1 if always_ties else runs
        first = min(due.values(), default=0)
        keys = [key for key in due if due[key] == first] if varies else []
        # A batch counts only once both sides have done it, so the budget must cover both.
        affordable = self._rollouts.affordable() * len(self._groups) / (2 * len(self._group_of))
        return keys[: max(_BATCH, int(min(self._rollouts.jobs, affordable)))]

    def _other_finding(self, pairs: list[Pair], *, was_complete: bool) -> Finding | None:
        """Return whether the challenger is cheaper, or can no longer be expected to win."""
        _, upper = gain_bounds([pair.gain for pair in pairs])
        if upper >= MARGIN and was_complete:
            return None
        saves = is_cheaper(pairs, self.comparison.level * _COST_SHARE)
        if saves and not was_complete:
            is_complete = self._runs.keys() >= self._group_of.keys()
            # This bound holds for one look, which is when each task has been done once.
            if is_complete and gain_bounds([*_group_gains(pairs).values()])[0] >= -MARGIN:
                return "cheaper"
            return "no better" if upper < -MARGIN else None
        if upper >= MARGIN:
            return None
        return "not enough evidence" if saves and upper >= 0 else "no better"

    async def _guarded(self, verdict: Verdict) -> Verdict:
        """Look for harm outside the suite and, if the challenger has won, in each family."""
        kinds: list[tuple[GuardTasks, list[Pair]]] = [(x, []) for x in self._backend.guard_tasks()]
        sealed = [day for days in self._groups.values() for day in days]
        families: dict[str, list[Day]] = defaultdict(list)
        for day in sealed:
            families[day[0].family].append(day)
        if verdict.passed and len(families) > 1:
            first = [day for days in families.values() for day in days[:_FAMILY_TASKS]]
            kinds.append((GuardTasks("this suite", first, sealed), self.comparison.pairs))
        # The spare tasks are left out of the score, as only a losing family gets them.
        counted = {task.id for each, _ in kinds for day in each.first for task in day}
        outside: list[Pair] = []

        async def run(days: list[Day]) -> list[Pair]:
            pairs = await self._run(days)
            outside.extend(x for x in scored(pairs) if not x.group and x.old.id in counted)
            return pairs

        for tasks, known in kinds:
            try:
                harm = await find_harm(tasks, known, run)
            except OutOfBudget:
                unsure = replace(verdict, finding="not enough evidence", is_promising=False)
                is_open = verdict.is_open or verdict.passed
                return replace(unsure, is_open=is_open, awaits_guard=verdict.passed)
            if harm:
                harmful = replace(verdict, finding="harmful", harm=harm)
                return replace(harmful, is_open=False, is_promising=False)
        gains = [*mean_gains((pair.old.id, pair) for pair in outside).values()]
        return replace(verdict, other_tasks=len(gains), other_gain=fmean(gains or [0]))

    async def _run(self, days: list[Day]) -> list[Pair]:
        """Run one more pair of each day. The two take turns, so both meet the same conditions."""
        repeats = [Attempt(repeat=self._runs[day[0].id] + 1) for day in days]
        sides = []
        for variant in self._variants:
            sides.append(await self._rollouts.measure_each(variant, days, repeats))
            require_scores(sides[-1], spare=1)
        old, new = ({key: _without_texts(each) for key, each in side.items()} for side in sides)
        self._runs.update(old.keys())
        return [Pair(old[key], new[key], self._group_of.get(key, "")) for key in old]

    def _summary(self, chance: float) -> Verdict:
        comparison = self.comparison
        pairs = comparison.pairs
        gains = [*_group_gains(pairs).values()]
        gain = fmean(gains or [0])
        by_task = mean_gains((pair.old.id, pair) for pair in pairs)
        changed = sorted(by_task, key=lambda task: -abs(by_task[task]))
        verdict = Verdict(
            comparison.finding or "not enough evidence",
            len(gains),
            gain,
            gain_bounds(gains),
            chance,
            cost_ratio(pairs),
            steps=step_ratio(pairs),
            pairs=len(pairs),
            won=[task for task in changed if by_task[task] > 0],
            lost=[task for task in changed if by_task[task] < 0],
            is_open=not comparison.finding,
        )
        if verdict.finding != "not enough evidence":
            return verdict
        saves = is_cheaper(pairs)
        sought = max(gain + MARGIN if saves else gain, MARGIN)
        needed = math.ceil((_z(comparison.level) * spread(gains) / sought) ** 2)
        is_promising = chance <= _PROMISING or (saves and gain >= 0)
        return replace(verdict, needed=max(needed, len(gains) + 1), is_promising=is_promising)


def _group_gains(pairs: Sequence[Pair]) -> dict[str, float]:
    return mean_gains((pair.group, pair) for pair in pairs)


def _without_texts(outcome: Outcome) -> Outcome:
    return replace(outcome, answer=None, feedback="", prompt="")


def _fewest_tasks(level: float) -> int:
    """Return how many tasks must all be won for a test at this level to pass."""
    return math.ceil(-math.log2(level * (1 - _COST_SHARE)))


def _z(level: float) -> float:
    return NormalDist().inv_cdf(1 - level) + _LOOKS_Z + _POWER_Z
