"""A comparison is the gate's record of one challenger, and a verdict is what that shows."""

from typing import Literal

import msgspec

from prime_archive.pairs import Pair, scored

Finding = Literal["better", "cheaper", "no better", "harmful", "not enough evidence"]


class Verdict(msgspec.Struct, frozen=True):
    """A verdict gives the gate's finding, and the figures that it rests on."""

    finding: Finding
    tasks: int  # the number of independent ones
    gain: float = 0
    bounds: tuple[float, float] = (-1, 1)
    chance: float = 1  # the p-value, before any allowance for other looks and challengers
    cost: float | None = None  # as a ratio to the incumbent's
    needed: int = 0  # fresh sealed tasks that would decide it
    steps: float | None = None  # as a ratio too
    pairs: int = 0
    won: list[str] = []  # the ids of the tasks that it did better on, the clearest first
    lost: list[str] = []
    harm: str = ""
    is_open: bool = False  # More rollouts of the same tasks may decide it.
    is_promising: bool = False  # It is unproven, but worth a try on real work.
    awaits_guard: bool = False  # It has won, but the guard has not ended.
    other_tasks: int = 0  # outside the suite, on which the guard found no harm
    other_gain: float = 0

    @property
    def passed(self) -> bool:
        return self.finding in ("better", "cheaper")

    def __str__(self) -> str:
        text = f"{self.finding.capitalize()}: {100 * self.gain:+.0f} points on {self.tasks} sealed"
        text += f" tasks, in {self.pairs} pairs of rollouts" if self.pairs else " tasks"
        text += f" (p = {self.chance:.2g})"
        text += "." if self.cost is None else f", at {self.cost:.0%} of the cost."
        if self.finding == "cheaper":
            text += f" It loses at most {100 * max(-self.bounds[0], 0):.1f} points."
        if self.other_tasks:
            points = 100 * self.other_gain
            text += f" On the guard's {self.other_tasks} tasks: {points:+.1f} points."
        if not self.tasks:
            text = "Not enough evidence: too few sealed tasks could be used for a test."
        if self.harm:
            return f"{text} {self.harm}" if self.tasks else f"Harmful. {self.harm}"
        if self.awaits_guard:
            return f"{text} It has won, but the budget ran out before the guard could end."
        if self.is_open:
            return f"{text} The budget ran out, and a later run can go on with this test."
        return f"{text} About {self.needed} sealed tasks would settle it." if self.needed else text


class Look(msgspec.Struct, frozen=True):
    """A look adds some pairs. By then the test had used `share` of its chance of an error."""

    pairs: list[Pair]
    share: float


class Comparison(msgspec.Struct):
    """A comparison holds the evidence on one challenger, which later runs add to."""

    challenger: str  # its digest
    began: float
    level: float  # the chance of an error that this test is allowed
    looks: list[Look] = []
    finding: Finding | None = None  # of the sealed tasks alone, once those have decided
    verdict: Verdict | None = None

    @property
    def pairs(self) -> list[Pair]:
        return scored(pair for look in self.looks for pair in look.pairs)

    @property
    def is_open(self) -> bool:
        return not self.verdict or self.verdict.is_open
