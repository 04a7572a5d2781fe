"""A report sums up what a search found, and what that took."""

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
    """This result shows what one operator tried, spent and gained in a search."""

    tries: int
    proposed: int
    improved: int
    rollouts: int
    gain: float  # on the validation tasks, of its steps on the way to the finalist
    complaint: str


class EvolutionReport(msgspec.Struct, frozen=True, tag="result", tag_field="kind"):
    """The report is the result of `prime evolve`, and the last line of its JSON output."""

    promoted: bool
    incumbent: str
    finalist: str | None
    variant: str | None  # the finalist's name
    verdict: str  # in words, or empty if nothing came to the gate
    gate: Verdict | None
    change: Change | None
    split: str  # the split that `figures` were measured on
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
    teacher_outcomes: Outcomes,
    change: Change | None,
) -> EvolutionReport:
    """Sum up a search that has ended."""
    was_gated = state.verdict and state.verdict.tasks
    days = search.part("sealed") if was_gated else search.validation
    outcomes = {"before": rollouts.known(search.incumbent, days)}
    outcomes["after"] = rollouts.known(finalist, days) if finalist else {}
    gains = dict.fromkeys(state.tallies, 0.0)
    for child, parent in itertools.pairwise(_lineage(search, finalist)):
        new = search.score(child)
        old = search.score(parent)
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
        "sealed" if was_gated else "validation",
        {
            name: found
            for name, each in (outcomes | {"teacher": teacher_outcomes}).items()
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


def _lineage(search: Search, variant: Variant | None) -> Iterable[Variant]:
    """Yield a variant and its ancestors, back to the incumbent or the root."""
    while variant:
        yield variant
        last = not variant.parent or variant.id == search.incumbent.id
        variant = None if last else search.variant(str(variant.parent))
