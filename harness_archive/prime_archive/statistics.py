"""These functions give the uncertainty of a mean score, and of a difference between two runs."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, quantiles

_Z = 1.96
ONE_SIDED_Z = 1.645
_RESAMPLES = 10_000


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """Return Wilson's 95% interval for the mean. With partial credit it is wider than need be."""
    count = len(scores)
    mean = fmean(scores)
    centre = mean + _Z**2 / (2 * count)
    scale = 1 + _Z**2 / count
    half = _Z * math.sqrt(mean * (1 - mean) / count + (_Z / (2 * count)) ** 2)
    return max((centre - half) / scale, 0), min((centre + half) / scale, 1)


def paired_gain(before: Sequence[float], after: Sequence[float]) -> tuple[float, float, float]:
    """Return the mean gain on the same tasks, and the ends of its 95% bootstrap interval."""
    gains = [new - old for old, new in zip(before, after, strict=True)]
    draw = random.Random(0).choices
    cuts = quantiles((fmean(draw(gains, k=len(gains))) for _ in range(_RESAMPLES)), n=40)
    return fmean(gains), cuts[0], cuts[-1]


def chance_of_gain(gains: Sequence[float]) -> float:
    """Return the chance that the gains, with random signs, would add up to at least as much.

    For wins and losses, this is the sign test.
    """
    points = [round(100 * gain) for gain in gains]
    sums = Counter({0: 1})
    for size in filter(None, map(abs, points)):
        sums += Counter({total + size: ways for total, ways in sums.items()})
    observed = sum(point for point in points if point > 0)
    return sum(ways for total, ways in sums.items() if total >= observed) / sums.total()


def gain_bounds(gains: Sequence[float]) -> tuple[float, float]:
    """Return a lower and an upper bound on the mean gain, each of which holds at 95%.

    Two wins and two losses are added, or a few ties would look certain.
    """
    padded = [*gains, 1, 1, -1, -1]
    half = ONE_SIDED_Z * spread(gains) / math.sqrt(len(padded))
    return fmean(padded) - half, fmean(padded) + half


def spread(gains: Sequence[float]) -> float:
    """Return the standard deviation of the gains, with two wins and two losses added."""
    padded = [*gains, 1, 1, -1, -1]
    return math.sqrt(fmean(gain**2 for gain in padded) - fmean(padded) ** 2)


def chance_of_rise(before: Sequence[bool], after: Sequence[bool]) -> float:
    """Return the chance that so many of the failures would fall into `after` at random.

    This is Fisher's exact test, one-sided.
    """
    failures = before.count(True) + after.count(True)
    count = len(before) + len(after)
    ways = (
        math.comb(failures, some) * math.comb(count - failures, len(after) - some)
        for some in range(after.count(True), min(failures, len(after)) + 1)
    )
    return sum(ways) / math.comb(count, len(after))
