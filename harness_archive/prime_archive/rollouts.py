"""The only way that a search spends: from the cache if it can, and never past its budget."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any, TypeVar

from prime_archive.backend import Attempt, OutOfBudget, SearchBackend, SearchLimits, SearchState
from prime_archive.tasks import Day, Outcome
from prime_archive.variant import Variant

T = TypeVar("T")

PLAIN = Attempt()
_A_YEAR = 365 * 86400
_CAUTION = 1.3  # on what rollouts that are reserved will take


class RolloutBudget:
    def __init__(
        self, backend: SearchBackend, state: SearchState, limits: SearchLimits, jobs: int
    ) -> None:
        self._backend, self._state, self._limits, self.jobs = backend, state, limits, jobs
        self._began = time.monotonic() - state.seconds
        self._places = asyncio.Semaphore(jobs)
        self._reserved, self._spare_seconds = 0, 0.0
        self._priced: dict[str, Outcome] = {}  # the incumbent's, to guess what a rollout takes
        self._under_way: set[asyncio.Future[Any]] = set()
        self.scored = self.unscored = 0

    def known(self, variant: Variant, days: list[Day]) -> dict[str, Outcome]:
        found = (self._backend.recall(variant, day, PLAIN) or [] for day in days)
        return {outcome.id: outcome for day in found for outcome in day}

    async def measure(
        self, variant: Variant, days: list[Day], attempt: Attempt = PLAIN
    ) -> dict[str, Outcome]:
        found = [self._backend.recall(variant, day, attempt) for day in days]
        new = [day for day, known in zip(days, found, strict=True) if not known]
        if new:
            self.require(sum(map(len, new)))
            found += await together(self._run(variant, day, attempt) for day in new)
        outcomes = {outcome.id: outcome for day in found for outcome in day or []}
        if variant.id == self._state.incumbent and attempt == PLAIN:
            self._priced |= outcomes
        return outcomes

    async def consult(self, key: str, ask: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Ask the teacher, once for each key in a round. `ask` pays with `charge`."""
        if key not in self._state.replies:
            self.require(0)
            self._state.replies[key] = await self._within_budget(ask())
            self.charge()
        reply: T = self._state.replies[key]
        return reply

    def charge(self, cost: float = 0, rollouts: int = 0) -> None:
        state = self._state
        state.cost, state.rollouts = state.cost + cost, state.rollouts + rollouts
        state.seconds = time.monotonic() - self._began
        self._backend.save(state)
        if cost and self.left().cost <= 0:
            for work in self._under_way:
                work.cancel()

    def left(self) -> SearchLimits:
        """Less what is reserved."""
        state, (cost, seconds) = self._state, self._each()
        passed = time.monotonic() - self._began
        return SearchLimits(
            self._limits.rollouts - state.rollouts - self._reserved,
            self._limits.cost - state.cost - self._reserved * cost,
            self._limits.seconds - passed - self._reserved * seconds - self._spare_seconds,
        )

    def affordable(self) -> float:
        """How many more rollouts all three limits are likely to allow."""
        left, each = self.left(), self._each()
        rated = zip((left.cost, left.seconds), each, strict=True)
        return min([left.rollouts, *(amount / rate for amount, rate in rated if rate)])

    def require(self, rollouts: int) -> None:
        left = self.left()
        if left.rollouts < rollouts or min(left.cost, left.seconds) <= 0:
            raise OutOfBudget

    @contextlib.contextmanager
    def reserving(self, rollouts: int, seconds: float = 0) -> Iterator[None]:
        self._reserved += rollouts
        self._spare_seconds += seconds
        try:
            yield
        finally:
            self._reserved -= rollouts
            self._spare_seconds -= seconds

    def _each(self) -> tuple[float, float]:
        if not (self._priced and min(self._limits[1:]) < float("inf")):
            return 0, 0
        share, outcomes = _CAUTION / len(self._priced), self._priced.values()
        seconds = sum(each.seconds for each in outcomes) / self.jobs
        return share * sum(each.cost or 0 for each in outcomes), share * seconds

    async def _within_budget(self, work: Coroutine[Any, Any, T]) -> T:
        self._under_way.add(task := asyncio.create_task(work))
        try:
            await asyncio.wait([task], timeout=min(self.left().seconds, _A_YEAR))
        finally:
            self._under_way.remove(task)
            if not (task.done() or task.cancelling()):
                task.cancel()
            if not task.done():
                await asyncio.wait([task])
        if task.cancelled():
            raise OutOfBudget
        return task.result()

    async def _run(self, variant: Variant, day: Day, attempt: Attempt) -> list[Outcome]:
        async with self._places:
            self.require(len(day))
            self.charge(rollouts=len(day))  # first, so that the budget holds through a kill
            outcomes = await self._within_budget(
                self._backend.run(variant, day, attempt, self.charge)
            )
        if any(each.cut_short for each in outcomes):
            raise OutOfBudget
        unscored = sum(each.score is None for each in outcomes)
        self.scored, self.unscored = (
            self.scored + len(outcomes) - unscored,
            self.unscored + unscored,
        )
        return outcomes


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """All of it ends before a failure is raised, so that what is paid for is kept."""
    results = []
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
