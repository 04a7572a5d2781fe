"""What a search found, and what that took."""

import itertools
from collections.abc import Iterable

import msgspec

from prime.store.changes import Change
from prime.variants.evidence import ScoreFigures, figures
from prime_archive.backend import SearchState
from prime_archive.gate import Outcomes, Verdict
from prime_archive.rollouts import RolloutBudget
from prime_archive.search import Search
from prime_archive.variant import Variant


class OperatorResult(msgspec.Struct, frozen=True):
    tries: int
    proposed: int
    improved: int
    rollouts: int
    gain: float  # on the validation tasks, of its steps on the way to the finalist
    complaint: str


class EvolutionReport(msgspec.Struct, frozen=True, tag="result", tag_field="kind"):
    promoted: bool
    incumbent: str
    finalist: str | None
    variant: str | None  # the finalist's name
    verdict: str  # in words, or empty if nothing came to the gate
    gate: Verdict | None
    change: Change | None
    split: str  # that `figures` are of
    figures: dict[str, ScoreFigures]  # before, after and teacher
    operators: dict[str, OperatorResult]
    rollouts: int
    cost: float  # of what had a known price
    seconds: float


def report(
    search: Search,
    rollouts: RolloutBudget,
    state: SearchState,
    finalist: Variant | None,
    taught: Outcomes,
    change: Change | None,
) -> EvolutionReport:
    looked = state.verdict and state.verdict.tasks
    days = search.part("sealed") if looked else search.validation
    outcomes = {"before": rollouts.known(search.incumbent, days)}
    outcomes["after"] = rollouts.known(finalist, days) if finalist else {}
    gains = dict.fromkeys(state.tallies, 0.0)
    for child, parent in itertools.pairwise(_line(search, finalist)):
        new, old = search.score(child), search.score(parent)
        if child.operator in gains and new is not None and old is not None:
            gains[child.operator] += new - old
    return EvolutionReport(
        bool(change and change.status == "applied"),
        state.incumbent,
        finalist.id if finalist else None,
        finalist.name if finalist else None,
        str(state.verdict or ""),
        state.verdict,
        change,
        "sealed" if looked else "validation",
        {
            name: found
            for name, each in (outcomes | {"teacher": taught}).items()
            if (found := figures(each.values()))
        },
        {
            name: OperatorResult(
                t.tries, t.proposed, t.improved, t.rollouts, gains[name], t.complaint
            )
            for name, t in state.tallies.items()
        },
        state.rollouts,
        round(state.cost, 8),
        round(state.seconds, 1),
    )


def _line(search: Search, variant: Variant | None) -> Iterable[Variant]:
    while variant:
        yield variant
        last = not variant.parent or variant.id == search.incumbent.id
        variant = None if last else search.variant(str(variant.parent))
