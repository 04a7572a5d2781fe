"""A job's episodes, examples and rehearsals are dealt into small batches, one for each step."""

import itertools
from dataclasses import dataclass
from random import Random

from prime_trainer.episodes import TrainingJob
from prime_trainer.rows import EpisodeRows, TokenRow

_REWARD_RATE = 0.3  # of the recipe's. One group's rewards are far noisier than an example.
_REHEARSED_TOGETHER = 4  # sessions in each step


@dataclass(frozen=True)
class Batch:
    """A batch holds the rows of one step, their episodes' outcomes, and the learning rate."""

    rows: list[TokenRow]
    outcomes: list[float]
    rate: float


def plan_batches(
    job: TrainingJob, lessons: list[EpisodeRows], rehearsals: list[list[TokenRow]]
) -> list[Batch]:
    """Return the job's batches, in an order that its seed and round decide."""
    in_turn = itertools.cycle(rehearsals)
    count = min(_REHEARSED_TOGETHER, len(rehearsals))
    batches = []
    for dealt in _deal(job, lessons):
        rows = [row for each in dealt for row in each.rows]
        only_rewards = not any(row.supervised or row.teacher for row in rows)
        rate = job.recipe.rate * (_REWARD_RATE if only_rewards else 1)
        rows += [row for each in itertools.islice(in_turn, count) for row in each]
        outcomes = [each.outcome for each in dealt if each.outcome is not None]
        batches.append(Batch(rows, outcomes, rate))
    return batches


def _deal(job: TrainingJob, found: list[EpisodeRows]) -> list[list[EpisodeRows]]:
    """Give each group a batch, in which its advantages cancel out, and divide the rest evenly."""
    random = Random(f"{job.recipe.seed} {job.round}")
    groups: dict[str, list[EpisodeRows]] = {}
    singles = []
    for each in found:
        if each.group:
            groups.setdefault(each.group, []).append(each)
        else:
            singles += [each] * each.repeats
    random.shuffle(singles)
    count = -(-len(singles) // job.recipe.batch)
    dealt = [*groups.values(), *(singles[at::count] for at in range(count))]
    random.shuffle(dealt)
    return dealt
