"""What is known of each variant, for people to read."""

from collections.abc import Iterable
from statistics import fmean
from typing import Literal

import msgspec

from prime.agent.history import as_text
from prime.core import events as e
from prime.core.errors import UsageError
from prime.store.store import Store
from prime.variants.archive import Archive
from prime.variants.promotions import staleness
from prime_archive.tasks import Outcome
from prime_archive.variant import Variant


class ScoreFigures(msgspec.Struct, frozen=True):
    """Means for a task."""

    model: str
    tasks: int
    score: float
    tokens: float
    seconds: float
    cost: float | None
    joules: float | None


class Evidence(msgspec.Struct, frozen=True):
    suite: str
    figures: ScoreFigures
    stale: str | None  # why


class VariantRow(msgspec.Struct, frozen=True):
    id: str
    name: str
    parent: str | None
    active: bool
    standing: Literal["proven", "unproven", "stale"] | None  # None unless it is promoted
    code: bool
    operator: str
    reason: str
    created: float
    evidence: list[Evidence]  # the latest first


def figures(outcomes: Iterable[Outcome]) -> ScoreFigures | None:
    if not (scored := [each for each in outcomes if each.score is not None]):
        return None

    def mean(name: str) -> float:
        return fmean(getattr(each, name) for each in scored)

    known = {n: all(getattr(each, n) is not None for each in scored) for n in ("cost", "joules")}
    cost, joules = (mean(name) if is_known else None for name, is_known in known.items())
    return ScoreFigures(
        scored[0].model, len(scored), mean("score"), mean("tokens"), mean("seconds"), cost, joules
    )


def row(archive: Archive, variant: Variant, model: str | None) -> VariantRow:
    """`model` is the one that the variant would now run on, if that is known."""
    stack = archive.promotions.all()
    standing: Literal["proven", "unproven", "stale"] | None = None
    for promotion in (each for each in stack if each.variant == variant.id and variant.parent):
        stale = promotion.staleness(model)
        standing = "stale" if stale else "proven" if promotion.model else "unproven"
    evidence = [
        Evidence(suite, found, staleness(measured, root, model))
        for (suite, measured, root), outcomes in _runs(archive.store, variant).items()
        if (found := figures(outcomes.values()))
    ]
    return VariantRow(
        variant.id,
        variant.name,
        variant.parent,
        variant.id == (stack[-1].variant if stack else "root"),
        standing,
        bool(variant.code),
        variant.operator,
        variant.reason,
        variant.created,
        sorted(evidence, key=lambda each: bool(each.stale)),
    )


def compare(store: Store, old: Variant, new: Variant) -> tuple[str, list[tuple[Outcome, Outcome]]]:
    """The latest suite that both have done, on one model if they can be, and their tasks there."""
    theirs = _runs(store, old)
    shared = [
        (key != other, key[0], [(before[k], after[k]) for k in after if k in before])
        for key, after in _runs(store, new).items()
        for other, before in theirs.items()
        if key[0] == other[0] and before.keys() & after.keys()
    ]
    if not shared:
        raise UsageError(
            f"{old.name} and {new.name} have done no task in common. "
            "Run `prime eval SUITE --variant NAME` for each."
        )
    _, suite, pairs = min(shared, key=lambda each: each[0])
    return suite, sorted(pairs, key=lambda pair: (-abs(gain(pair)), gain(pair), pair[0].id))


def gain(pair: tuple[Outcome, Outcome]) -> float:
    return (pair[1].score or 0) - (pair[0].score or 0)


def transcript(store: Store, outcome: Outcome) -> list[str]:
    """Of its task, and not of the others of that day."""
    said: list[str] = []
    for record in store.read(outcome.session):
        if isinstance(record.event, e.Scored):
            if record.event.task == outcome.id:
                break
            said = []
        elif isinstance(record.event, e.TurnEnded) and record.event.reason:
            said.append(f"Ended: {record.event.reason}")
        elif text := as_text(record.event):
            said.append(text)
    return said


def _runs(store: Store, variant: Variant) -> dict[tuple[str, str, str], dict[str, Outcome]]:
    """By suite, model and root, the latest first, with the latest outcome of each task."""
    runs: dict[tuple[str, str, str], dict[str, Outcome]] = {}
    for suite, root, outcome in reversed(store.variants.results(variant.digest)):
        runs.setdefault((suite, outcome.model, root), {}).setdefault(outcome.id, outcome)
    return runs
