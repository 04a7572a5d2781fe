"""The archive in words, for every front end."""

from collections import Counter
from pathlib import PurePath

from prime.core.text import counted
from prime.store.store import Store
from prime.variants.evidence import Evidence, ScoreFigures, VariantRow, gain, transcript
from prime_archive.statistics import paired_gain
from prime_archive.tasks import Outcome
from prime_archive.variant import Variant

_DEEPEST = 12  # levels that are drawn


def branches(rows: list[VariantRow]) -> list[str]:
    """What stands before each name, so that the rows make a tree."""
    left, stems, leads = Counter(row.parent for row in rows), dict[str | None, str](), []
    for row in rows:
        left[row.parent] -= 1
        stem, more = stems.get(row.parent, ""), left[row.parent] > 0
        leads.append(stem + ("├ " if more else "└ ") if row.parent else "")
        stems[row.id] = (stem + ("│ " if more else "  "))[-2 * _DEEPEST :] if row.parent else ""
    return leads


def status(row: VariantRow) -> str:
    return ", ".join(filter(None, ["active" * row.active, row.standing]))


def price(figures: ScoreFigures) -> str:
    return f"${figures.cost:.4f}" if figures.cost else f"{figures.tokens:,.0f} tokens"


def score(evidence: Evidence) -> str:
    figures = evidence.figures
    return f"{figures.score:.0%} of {figures.tasks}{' (stale)' * bool(evidence.stale)}"


def suite_name(suite: str) -> str:
    return PurePath(suite).name if suite.startswith("/") else suite


def story(row: VariantRow, parent: str) -> list[str]:
    ways = {"user": "Made by you", "import": "Imported", "train": "Trained"}
    made = ways.get(row.operator, "Found by a search")
    lines = [f"{row.name} ({row.id}) {status(row)}".strip(), row.reason]
    lines += [f"{made}, from {parent}."] * bool(row.parent)
    if row.code and not row.standing:
        lines.append("It has code, which runs only in a strict sandbox until it is promoted.")
    for each in row.evidence:
        figures, stale = each.figures, f" Stale: {each.stale}." * bool(each.stale)
        lines.append(
            f"{suite_name(each.suite)} on {figures.model}: {figures.score:.0%} of "
            f"{counted(figures.tasks, 'task')}, {price(figures)} and {figures.seconds:.1f} s "
            f"a task.{stale}"
        )
    return lines + ["It has not been evaluated."] * (not row.evidence)


def tally(suite: str, pairs: list[tuple[Outcome, Outcome]]) -> str:
    old, new = ([each.score or 0 for each in side] for side in zip(*pairs, strict=True))
    points = [f"{100 * each:+.0f}" for each in paired_gain(old, new)]
    wins, losses = (sum(sign * gain(pair) > 0 for pair in pairs) for sign in (1, -1))
    models = dict.fromkeys(each.model for each in pairs[0])
    return (
        f"{points[0]} points (95%: {points[1]} to {points[2]}): better on {wins} and worse on "
        f"{losses} of {counted(len(pairs), 'task')} of {suite_name(suite)}, "
        f"with {' against '.join(reversed(models))}."
    )


def attempt(store: Store, variant: Variant, outcome: Outcome) -> list[str]:
    """A heading, and the transcript."""
    heading = f"{variant.name} scored {outcome.score:.2g}, in session {outcome.session}."
    feedback = [f"Feedback: {outcome.feedback}"] * bool(outcome.feedback)
    return [heading, *(transcript(store, outcome) or ["The session has been removed."]), *feedback]
