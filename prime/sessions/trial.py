"""A session that measures the library or tries a hint, and so must leave the library as it is."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prime.agent.prompts import Prompts

SMALL_RETRIES = 12  # a small model needs luck, and costs little
_RETRY_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Trial:
    project: Path | None = None  # whose lessons it sees
    without: Collection[str] = ()  # skills
    hint: str = ""
    failure: tuple[str, str] | None = None  # the task and a wrong cell, shown as the turn before
    examples: tuple[tuple[str, str], ...] = ()  # solved tasks, shown as demonstrations
    temperature: float | None = None
    max_steps: int | None = None

    def prompt(self, prompts: Prompts, task: str) -> str:
        return prompts.render("mend" if self.failure else "retry", task=task, hint=self.hint)

    def settings(self) -> dict[str, Any]:
        chosen = {"temperature": self.temperature, "max_steps": self.max_steps}
        return {name: value for name, value in chosen.items() if value}


def long_shots(task: str, failure: str, hint: str) -> Iterator[Trial]:
    """A small model seldom recovers within a turn, so it gets many tries of one step.

    In turn it mends its own cell and starts afresh, as each way solves what the other does not.
    """
    failures = [(task, failure)] if hint and failure else []
    for temperature in itertools.chain([None] * bool(hint), itertools.repeat(_RETRY_TEMPERATURE)):
        for each in (*failures, None):
            yield Trial(hint=hint, failure=each, temperature=temperature, max_steps=1)
