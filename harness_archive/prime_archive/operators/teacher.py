"""What the operators need of a model, and the evidence that they show it."""

import asyncio
import concurrent.futures
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

from prime_archive.backend import NoProposal
from prime_archive.search import SearchRound
from prime_archive.tasks import Outcome, Task
from prime_archive.variant import Variant, digest_of

T = TypeVar("T")
Wait = Callable[[Coroutine[Any, Any, Any]], Any]


class Teacher(Protocol):
    """The model that was named as such, or else the agent's own."""

    @property
    def name(self) -> str:
        """Empty for the agent's own."""

    def text(self, variant: Variant, file: str) -> str: ...

    def system_prompt(self, variant: Variant) -> str:
        """The file that the agent's model is given."""

    def describe_agent(self) -> str:
        """Its model."""

    def trace(self, task: Task, outcome: Outcome) -> str: ...

    def redact(self, text: str) -> str: ...

    def solution(self, outcome: Outcome) -> str:
        """The code that ran."""

    async def ask(self, program: str, instructions: str, inputs: dict[str, str]) -> dict[str, str]:
        """Raises NoProposal if the reply cannot be read."""

    async def rewrite(self, variant: Variant, traces: list[str]) -> dict[str, Any]:
        """Have the agent work on the variant's files. Returns the `changes` and the `reason`."""


async def ask(
    round: SearchRound, teacher: Teacher, program: str, instructions: str, **inputs: str
) -> dict[str, str]:
    key = digest_of([program, instructions, inputs])
    return await round.rollouts.consult(key, lambda: teacher.ask(program, instructions, inputs))


async def study(round: SearchRound, teacher: Teacher, count: int) -> list[str]:
    """The parent's traces on some training tasks, failures first."""
    days = round.random.sample(round.training, min(count, len(round.training)))
    outcomes = await round.rollouts.measure(round.parent, days)
    tried = [(t, outcomes[t.id]) for day in days for t in day if outcomes[t.id].score is not None]
    if all(outcome.score == 1 for _, outcome in tried):
        raise NoProposal("The parent failed none of the tasks that were drawn.")
    return [teacher.trace(*each) for each in sorted(tried, key=lambda each: each[1].score or 0)]


async def in_thread(work: Callable[[Wait], T]) -> T:
    """For optimisers that block. With the function that it is given, `work` awaits in this loop."""
    loop, ended = asyncio.get_running_loop(), False
    waiting: list[concurrent.futures.Future[Any]] = []

    def wait(coroutine: Coroutine[Any, Any, Any]) -> Any:
        waiting.append(future := asyncio.run_coroutine_threadsafe(coroutine, loop))
        if ended:
            future.cancel()
        return future.result()

    # Not one of the loop's few threads, which what it waits for may need.
    own = concurrent.futures.ThreadPoolExecutor(1)
    try:
        return await loop.run_in_executor(own, contextvars.copy_context().run, work, wait)
    finally:
        own.shutdown(wait=False)
        ended = True
        for future in waiting:
            future.cancel()
