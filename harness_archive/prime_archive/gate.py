"""The gate compares a challenger with the incumbent by their outcomes on the same sealed tasks."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal

import msgspec
from msgspec.structs import replace

from prime_archive.splits import related_groups
from prime_archive.statistics import ONE_SIDED_Z, chance_of_gain, gain_bounds, spread
from prime_archive.tasks import Day, Outcome

ALPHA = 0.05
MARGIN = 0.05  # the score that a cheaper variant may lose
CHEAPER = 0.8  # A cheaper variant has at most this share of the incumbent's cost.
MIN_TASKS = 5  # With fewer tasks, not even a win on each would pass.
MAX_TASKS = 200  # the most tasks in one test
_FEWEST_FOR_COST = 62  # so many ties bound the loss at the margin
_WORTH_FINDING = 0.15
_POWER_Z = 0.84  # A test of the size that is asked for is then decisive four times in five.
_ASSUMED_VARIANCE = 0.3  # of the gains, when no task was scored

Outcomes = Mapping[str, Outcome]


class Verdict(msgspec.Struct, frozen=True):
    """A verdict gives the gate's finding, and the figures that it rests on."""

    finding: Literal["better", "cheaper", "no better", "not enough evidence"]
    tasks: int  # the number of independent ones
    gain: float = 0
    bounds: tuple[float, float] = (-1, 1)
    chance: float = 1  # the p-value
    cost: float | None = None  # as a ratio to the incumbent's
    needed: int = 0  # fresh sealed tasks that would decide it

    @property
    def passed(self) -> bool:
        return self.finding in ("better", "cheaper")

    def __str__(self) -> str:
        text = f"{self.finding.capitalize()}: {100 * self.gain:+.0f} points on {self.tasks} sealed"
        text += f" tasks (p = {self.chance:.2g})"
        text += "." if self.cost is None else f", at {self.cost:.0%} of the cost."
        if self.finding == "cheaper":
            text += f" It loses at most {100 * max(-self.bounds[0], 0):.1f} points."
        if not self.tasks:
            text = "Not enough evidence: too few sealed tasks could be used for a test."
        if self.needed:
            text += f" About {self.needed} fresh sealed tasks would settle it"
            text += f", and one look takes at most {MAX_TASKS}." if self.needed > MAX_TASKS else "."
        return text


def too_early(tasks: int, pairs: Sequence[tuple[Outcome, Outcome]]) -> Verdict | None:
    """Return a verdict if a test on so few sealed tasks would only use them up, or else None.

    `pairs` are the outcomes of the incumbent and the challenger on other tasks.
    """
    gains = [(new.score or 0) - (old.score or 0) for old, new in pairs]
    gain = fmean(gains or [0])
    saves = is_cheaper(pairs)
    if tasks * gain >= MIN_TASKS or (saves and tasks >= _FEWEST_FOR_COST):
        return None
    sought = max(gain, MARGIN)
    needed = max(_tasks_needed(spread(gains), sought), math.ceil(MIN_TASKS / sought), tasks + 1)
    return Verdict(
        "not enough evidence", 0, needed=min(needed, _FEWEST_FOR_COST) if saves else needed
    )


def judge(sealed: list[Day], incumbent: Outcomes, challenger: Outcomes) -> Verdict:
    """Compare the outcomes of the two variants on the sealed days.

    A task that only the challenger left unscored counts against it, so errors hide nothing.
    """
    groups = [
        [
            (incumbent[task.id], challenger[task.id])
            for day in group
            for task in day
            if task.id in challenger and task.id in incumbent
            if incumbent[task.id].score is not None
        ]
        for group in related_groups(sealed)
    ]
    if not (groups := list(filter(None, groups))):
        return Verdict(
            "not enough evidence",
            0,
            needed=_tasks_needed(math.sqrt(_ASSUMED_VARIANCE), _WORTH_FINDING),
        )
    gains = [fmean((new.score or 0) - (old.score or 0) for old, new in each) for each in groups]
    pairs = [pair for each in groups for pair in each]
    gain = fmean(gains)
    lower, upper = gain_bounds(gains)
    chance = chance_of_gain(gains)
    saves = is_cheaper(pairs)
    undecided = Verdict(
        "not enough evidence", len(gains), gain, (lower, upper), chance, cost_ratio(pairs)
    )
    if any(new.crashed for _, new in pairs):
        return replace(undecided, finding="no better")
    if chance <= ALPHA:
        return replace(undecided, finding="better")
    if saves and lower >= -MARGIN:
        return replace(undecided, finding="cheaper")
    if upper < (-MARGIN if saves else MARGIN) or chance_of_gain([-each for each in gains]) <= ALPHA:
        return replace(undecided, finding="no better")
    sought = gain + MARGIN if saves else gain
    needed = _tasks_needed(spread(gains), max(sought, MARGIN))
    return replace(undecided, needed=max(needed, len(gains) + 1))


def cost_ratio(pairs: Sequence[tuple[Outcome, Outcome]]) -> float | None:
    """Return the challenger's cost divided by the incumbent's, or None if that is unknown."""
    costs = _costs(pairs)
    old_total = sum(old for old, _ in costs)
    return sum(new for _, new in costs) / old_total if old_total else None


def is_cheaper(pairs: Sequence[tuple[Outcome, Outcome]]) -> bool:
    """Return whether the challenger costs clearly less, and on too many tasks for chance."""
    ratio = cost_ratio(pairs)
    if ratio is None or ratio > CHEAPER:
        return False
    signs = [1 if new < old else -1 for old, new in _costs(pairs) if new != old]
    return chance_of_gain(signs) <= ALPHA


def _costs(pairs: Sequence[tuple[Outcome, Outcome]]) -> list[tuple[float, float]]:
    """Return each pair's costs in USD or, with no prices, in tokens if the model is the same."""
    pairs = [pair for pair in pairs if None not in (pair[0].score, pair[1].score)]
    priced = all(each.cost is not None for pair in pairs for each in pair)
    if priced and any(each.cost for pair in pairs for each in pair):
        return [(old.cost or 0, new.cost or 0) for old, new in pairs]
    same = all(old.model == new.model for old, new in pairs)
    return [(old.tokens, new.tokens) for old, new in pairs] if same else []


def _tasks_needed(deviation: float, gain: float) -> int:
    """Return how many tasks a test needs to detect such a gain."""
    return math.ceil(((ONE_SIDED_Z + _POWER_Z) * deviation / gain) ** 2)
