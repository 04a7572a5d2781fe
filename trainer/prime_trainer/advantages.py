"""Each sample's advantage comes from its episode's outcome and the judge's votes."""

import itertools
from collections.abc import Sequence
from statistics import fmean, pstdev

from prime_trainer.episodes import TrainingEpisode

_VOTE_SHARE = 0.25  # of the least gap between two outcomes, so that votes never reorder them


def advantages(episodes: Sequence[TrainingEpisode]) -> list[list[float]]:
    """Return, for each episode, the advantage of each of its samples, thread by thread."""
    outcomes: dict[str, list[float]] = {}
    for episode in episodes:
        if episode.group is not None and episode.outcome is not None:
            outcomes.setdefault(episode.group, []).append(episode.outcome)
    return [_with_votes(each, *_base_and_cap(each, outcomes)) for each in episodes]


def _base_and_cap(
    episode: TrainingEpisode, outcomes: dict[str, list[float]]
) -> tuple[float, float]:
    """Return the advantage of an episode's outcome, and the most that its votes may add to that."""
    if episode.group is None:
        return (0, 1) if episode.outcome is None else (2 * episode.outcome - 1, _VOTE_SHARE)
    group = outcomes.get(episode.group, [])
    if episode.outcome is None or len(distinct := sorted(set(group))) < 2:
        return 0, 0
    gap = min(high - low for low, high in itertools.pairwise(distinct))
    return (episode.outcome - fmean(group)) / pstdev(group), _VOTE_SHARE * gap / pstdev(group)


def _with_votes(episode: TrainingEpisode, base: float, cap: float) -> list[float]:
    """Return `base` plus each sample's vote.

    Votes share the cap, so that a hundred idle steps earn no more than one.
    """
    votes = [sample.vote or 0 for thread in episode.threads for sample in thread.samples]
    cast = max(sum(map(abs, votes)), 1)
    return [base + cap * vote / cast for vote in votes]
