"""What a search needs of the harness, and what it keeps so that it can be resumed."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import msgspec

from prime_archive.gate import Verdict
from prime_archive.tasks import Day, Outcome
from prime_archive.variant import Variant


class NoProposal(Exception):
    """An operator has nothing fit to offer. The message says why."""


class OutOfBudget(Exception):
    pass


class TasksUntried(Exception):
    """Too many tasks could not be tried. The search can be resumed."""


class SearchLimits(NamedTuple):
    rollouts: float
    cost: float = float("inf")
    seconds: float = float("inf")


class Attempt(NamedTuple):
    """How a rollout differs from the variant's own first try."""

    number: int = 0  # tells retries apart
    hint: str = ""
    failure: str = ""  # the code that failed
    by_teacher: str = ""  # its name
    examples: tuple[tuple[str, str], ...] = ()  # solved tasks to show
    draw: str = ""  # tells apart the sampled rollouts of a group


class OperatorTally(msgspec.Struct):
    """Of one operator."""

    tries: int = 0
    proposed: int = 0
    improved: int = 0  # on its parent, over all validation tasks
    rollouts: int = 0
    refusals: int = 0  # in a row
    complaint: str = ""  # the latest reason for no proposal


class SearchState(msgspec.Struct):
    incumbent: str
    seed: int
    splits: dict[str, list[str]]  # days, each by its first task's id
    digests: dict[str, str]  # of their tasks, which must be the same for a resume
    raced: list[str] = []  # digests of the children so far
    rollouts: int = 0
    cost: float = 0
    seconds: float = 0
    round: int = 0
    plan: tuple[str, str] | None = None  # this round's parent and operator
    replies: dict[str, Any] = {}  # what the teacher has said in this round
    solved: dict[str, tuple[str, str]] = {}  # training tasks, with code that passed
    tallies: dict[str, OperatorTally] = {}
    sized: bool = False  # whether the gate's tasks have been fitted to the budget
    finalist: str | None = None
    verdict: Verdict | None = None


class SearchBackend(Protocol):
    def variants(self) -> list[Variant]:
        """All that can run, each after its parent."""

    def derive(
        self, parent: Variant, changes: Mapping[str, str], reason: str, operator: str
    ) -> Variant:
        """Keep a child. An empty text takes a file back. Raises NoProposal if it is unfit."""

    def recall(self, variant: Variant, day: Day, attempt: Attempt) -> list[Outcome] | None:
        """What `run` has scored before."""

    async def run(
        self, variant: Variant, day: Day, attempt: Attempt, pay: Callable[[float], None]
    ) -> list[Outcome]:
        """It pays for each request as that ends, and is cancelled when the money has run out."""

    def is_barred(self, variant: Variant) -> bool:
        """Whether it has been taken back before, so that only a person may promote it."""

    def mark_seen(self, days: list[Day]) -> None:
        """They are never to be sealed again."""

    def save(self, state: SearchState) -> None: ...

    def tell(self, text: str) -> None: ...
