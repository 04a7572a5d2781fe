"""This module runs one round. Stopped or killed at any moment, it resumes to the same weights."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean

from transformers import AutoTokenizer

from prime_trainer.batches import plan_batches
from prime_trainer.episodes import ProgressPoint, TrainingJob
from prime_trainer.learner import Learner, Stopped
from prime_trainer.rows import TokenRow, lessons, rehearsal_rows

SAVE_SECONDS = 30


def fit(
    job: TrainingJob,
    folder: Path,
    is_stopped: Callable[[], bool],
    notify: Callable[[str], None] = print,
) -> Iterator[ProgressPoint]:
    """Train on a job, and yield a point for each step.

    Whether it ends or is stopped, any adapter so far is then in the job's target.
    """
    tokenizer = AutoTokenizer.from_pretrained(job.checkpoint)
    rehearsals = [rehearsal_rows(each, tokenizer) for each in job.rehearsals]
    try:
        learner = _learner(job, folder, [*itertools.chain(*rehearsals)], is_stopped, notify)
    except Stopped:
        return
    batches = plan_batches(job, lessons(job, tokenizer), rehearsals)
    done = learner.restore()
    last_saved = time.monotonic()
    with contextlib.suppress(Stopped):
        for batch in batches[done:]:
            began = time.monotonic()
            measures = learner.step(batch.rows, batch.rate)
            done += 1
            if time.monotonic() - last_saved >= SAVE_SECONDS:
                learner.save(done)
                last_saved = time.monotonic()
            yield ProgressPoint(
                job.round,
                done,
                len(batches),
                round(measures.loss, 4),
                round(fmean(batch.outcomes), 3) if batch.outcomes else None,
                round(measures.drift / measures.sampled, 4) if measures.sampled else None,
                measures.tokens,
                round(time.monotonic() - began, 2),
                measures.skipped,
            )
    learner.save(done)
    learner.finish()


def _learner(
    job: TrainingJob,
    folder: Path,
    rehearsed: list[TokenRow],
    is_stopped: Callable[[], bool],
    notify: Callable[[str], None],
) -> Learner:
    """Return the learner that the job asks for. Each needs libraries that the other does not."""
    if job.server:
        from prime_trainer.tinker_api.learner import TinkerLearner

        return TinkerLearner(job, job.server, folder, is_stopped)
    from prime_trainer.local_learner import LocalLearner

    return LocalLearner(job, folder, rehearsed, is_stopped, notify)
