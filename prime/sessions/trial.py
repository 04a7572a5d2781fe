"""A session that measures the library or tries a hint, and so must leave the library as it is."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prime.agent.prompts import Prompts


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
