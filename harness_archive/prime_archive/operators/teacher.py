"""Operators use these helpers to ask the teacher model, and to gather the traces that it reads."""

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
    """A teacher proposes changes. It is the model that the user named, or else the agent's own."""

    @property
    def name(self) -> str:
        """Return the model's name, or an empty string if it is the agent's own."""

    def text(self, variant: Variant, file: str) -> str:
        """Return the text of one of the variant's files, which may be the root's."""

    def system_prompt(self, variant: Variant) -> str:
        """Return the name of the file that is the variant's system prompt."""

    def describe_agent(self) -> str:
        """Describe the agent's model in a few words."""

    def trace(self, task: Task, outcome: Outcome) -> str:
        """Describe a rollout for the teacher to read: its files, steps and score."""

    def redact(self, text: str) -> str:
        """Return the text with its secrets masked."""

    def solution(self, outcome: Outcome) -> str:
        """Return the code that ran without an error in a rollout."""

    async def ask(self, program: str, instructions: str, inputs: dict[str, str]) -> dict[str, str]:
        """Return the fields of the model's reply. Raise NoProposal if it cannot be read."""

    async def rewrite(self, variant: Variant, traces: list[str]) -> dict[str, Any]:
        """Have the agent work on the variant's files. Return the `changes` and the `reason`."""


async def ask(
    round: SearchRound, teacher: Teacher, program: str, instructions: str, **inputs: str
) -> dict[str, str]:
    """Ask the teacher within the budget. A question that this round has asked is not sent again."""
    key = digest_of([program, instructions, inputs])
    return await round.rollouts.consult(key, lambda: teacher.ask(program, instructions, inputs))


async def study(round: SearchRound, teacher: Teacher, count: int) -> list[str]:
    """Return the parent's traces on a sample of the training tasks, failures first."""
    days = round.random.sample(round.training, min(count, len(round.training)))
    outcomes = await round.rollouts.measure(round.parent, days)
    tried = [(t, outcomes[t.id]) for day in days for t in day if outcomes[t.id].score is not None]
    if all(outcome.score == 1 for _, outcome in tried):
        raise NoProposal("The parent failed none of the tasks that were drawn.")
    return [teacher.trace(*each) for each in sorted(tried, key=lambda each: each[1].score or 0)]


async def in_thread(work: Callable[[Wait], T]) -> T:
    """Run a blocking optimiser in a thread, and return its result.

    `work` is given a function that runs a coroutine in this event loop and waits for it.
    """
    loop = asyncio.get_running_loop()
    ended = False
    waiting: list[concurrent.futures.Future[Any]] = []

    def wait(coroutine: Coroutine[Any, Any, Any]) -> Any:
        future = asyncio.run_coroutine_threadsafe(coroutine, loop)
        waiting.append(future)
        if ended:
            future.cancel()
        return future.result()

    # It gets its own thread, as the coroutines that it waits for may need the loop's few.
    executor = concurrent.futures.ThreadPoolExecutor(1)
    try:
        return await loop.run_in_executor(executor, contextvars.copy_context().run, work, wait)
    finally:
        executor.shutdown(wait=False)
        ended = True
        for future in waiting:
            future.cancel()
