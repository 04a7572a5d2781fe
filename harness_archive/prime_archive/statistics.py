"""How sure a mean score is, and a difference between two runs."""

import math
import random
from collections.abc import Sequence
from statistics import fmean, quantiles

_Z = 1.96
_RESAMPLES = 10_000


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """Wilson's, at 95%. With partial credit it is wider than it need be."""
    count, mean = len(scores), fmean(scores)
    centre, scale = mean + _Z**2 / (2 * count), 1 + _Z**2 / count
    half = _Z * math.sqrt(mean * (1 - mean) / count + (_Z / (2 * count)) ** 2)
    return max((centre - half) / scale, 0), min((centre + half) / scale, 1)


def paired_gain(before: Sequence[float], after: Sequence[float]) -> tuple[float, float, float]:
    """The mean gain on the same tasks, and its 95% bootstrap interval."""
    gains = [new - old for old, new in zip(before, after, strict=True)]
    draw = random.Random(0).choices
    cuts = quantiles((fmean(draw(gains, k=len(gains))) for _ in range(_RESAMPLES)), n=40)
    return fmean(gains), cuts[0], cuts[-1]
