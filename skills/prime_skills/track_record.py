"""A skill's outcomes, with it and without it, decide its probation."""

from dataclasses import dataclass
from math import comb
from typing import Literal

_ALPHA = 0.05


@dataclass(frozen=True)
class TrackRecord:
    """A track record counts a skill's uses, and the tasks that passed with and without it."""

    uses: int = 0
    passed_with: int = 0
    tried_with: int = 0
    passed_without: int = 0
    tried_without: int = 0

    @property
    def verdict(self) -> Literal["helps", "harms"] | None:
        """Return whether the skill helps or harms, or None while that is not clear.

        It uses Fisher's exact test, one-sided. Three of three against none of three is enough.
        """
        passed = self.passed_with + self.passed_without
        tried = self.tried_with + self.tried_without

        def chance(counts: range) -> float:
            ways = (comb(self.tried_with, n) * comb(self.tried_without, passed - n) for n in counts)
            return sum(ways) / comb(tried, passed)

        if chance(range(self.passed_with, passed + 1)) <= _ALPHA:
            return "helps"
        return "harms" if chance(range(self.passed_with + 1)) <= _ALPHA else None

    def __str__(self) -> str:
        uses = "used 1 time" if self.uses == 1 else f"used {self.uses:,} times"
        if not self.tried_with + self.tried_without:
            return uses
        return (
            f"{uses}; passed {self.passed_with} of {self.tried_with} with it, "
            f"{self.passed_without} of {self.tried_without} without"
        )
