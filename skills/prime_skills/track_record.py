"""What a skill has done: outcomes with it and without it, and whether they decide its probation."""

from dataclasses import dataclass
from math import comb
from typing import Literal

_CHANCE = 0.05


@dataclass(frozen=True)
class TrackRecord:
    uses: int = 0
    passed_with: int = 0
    tried_with: int = 0
    passed_without: int = 0
    tried_without: int = 0

    @property
    def verdict(self) -> Literal["helps", "harms"] | None:
        """By Fisher's exact test, one-sided. Three of three against none of three is enough."""
        passed, tried = self.passed_with + self.passed_without, self.tried_with + self.tried_without

        def chance(counts: range) -> float:
            ways = (comb(self.tried_with, n) * comb(self.tried_without, passed - n) for n in counts)
            return sum(ways) / comb(tried, passed)

        if chance(range(self.passed_with, passed + 1)) <= _CHANCE:
            return "helps"
        return "harms" if chance(range(self.passed_with + 1)) <= _CHANCE else None

    def __str__(self) -> str:
        uses = f"used {self.uses:,} time{'s' * (self.uses != 1)}"
        if not self.tried_with + self.tried_without:
            return uses
        return (
            f"{uses}; passed {self.passed_with} of {self.tried_with} with it, "
            f"{self.passed_without} of {self.tried_without} without"
        )
