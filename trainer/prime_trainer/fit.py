"""This module runs one round. Stopped or killed at any moment, it resumes to the same weights."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from statistics import fmean

import torch
from transformers import AutoTokenizer

from prime_trainer.episodes import STATE, ProgressPoint, TrainerError, TrainingJob
from prime_trainer.policy import Policy
from prime_trainer.processes import ProcessGroup
from prime_trainer.rows import EpisodeRows, lessons
from prime_trainer.step import Stepper, Stopped

SAVE_SECONDS = 30
_MAX_GRADIENT_NORM = 1


def fit(
    job: TrainingJob,
    folder: Path,
    is_stopped: Callable[[], bool],
    notify: Callable[[str], None] = print,
) -> Iterator[ProgressPoint]:
    """Train on a job, and yield a point for each step.

    Whether it ends or is stopped, the adapter so far is then in the job's target.
    """
    recipe = job.recipe
    processes = ProcessGroup()
    torch.manual_seed(recipe.seed)
    policy = Policy(job.checkpoint, job.start, recipe.rank, bits=recipe.bits)
    if policy.slow_path_notice and not job.round:
        notify(policy.slow_path_notice)
    optimiser = torch.optim.AdamW(policy.weights.values(), recipe.rate, weight_decay=0)
    stepper = Stepper(policy, is_stopped)
    batches = _batches(job, lessons(job, AutoTokenizer.from_pretrained(job.checkpoint)))
    done = _restore(folder, job, policy, optimiser)
    last_saved = time.monotonic()
    with contextlib.suppress(Stopped):
        for batch in batches[done:]:
            began = time.monotonic()
            measures = stepper.backward([row for lesson in batch for row in lesson.rows])
            norm = torch.nn.utils.clip_grad_norm_(policy.weights.values(), _MAX_GRADIENT_NORM)
            if not norm.isfinite():
                raise TrainerError("A gradient is not finite. Lower train_rate, and use --restart.")
            optimiser.step()
            done += 1
            if processes.leads and time.monotonic() - last_saved >= SAVE_SECONDS:
                _save(folder, job, done, policy, optimiser)
                last_saved = time.monotonic()
            outcomes = [lesson.outcome for lesson in batch if lesson.outcome is not None]
            yield ProgressPoint(
                job.round,
                done,
                len(batches),
                round(measures.loss, 4),
                round(fmean(outcomes), 3) if outcomes else None,
                round(measures.drift / measures.sampled, 4) if measures.sampled else None,
                measures.tokens,
                round(time.monotonic() - began, 2),
                measures.skipped,
            )
    if processes.leads:
        _save(folder, job, done, policy, optimiser)
        policy.save(job.target)
    processes.close()


def _batches(job: TrainingJob, found: list[EpisodeRows]) -> list[list[EpisodeRows]]:
    """Shuffle the episodes and the repeated examples into batches of about equal size.

    A group's episodes follow each other, so that its prompt is computed once or twice.
    """
    recipe = job.recipe
    groups: dict[str | int, list[EpisodeRows]] = {}
    repeated = [each for each in found if each.rows[0].supervised] * (recipe.repeats - 1)
    for at, each in enumerate(found + repeated):
        groups.setdefault(each.group or at, []).append(each)
    shuffled = list(groups.values())
    Random(f"{recipe.seed} {job.round}").shuffle(shuffled)
    order = [each for group in shuffled for each in group]
    count = math.ceil(len(order) / recipe.batch)
    return [order[n * len(order) // count : (n + 1) * len(order) // count] for n in range(count)]


def _save(
    folder: Path, job: TrainingJob, done: int, policy: Policy, optimiser: torch.optim.AdamW
) -> None:
    state = {"round": job.round, "done": done, "weights": policy.weights}
    draft = folder / f"{STATE}.new"
    torch.save(state | {"optimiser": optimiser.state_dict()}, draft)
    draft.replace(folder / STATE)


def _restore(folder: Path, job: TrainingJob, policy: Policy, optimiser: torch.optim.AdamW) -> int:
    """Load any saved weights and optimiser, and return how many steps of this round are done."""
    if not (folder / STATE).exists():
        return 0
    state = torch.load(folder / STATE, policy.device)
    policy.model.load_state_dict(state["weights"], strict=False)
    optimiser.load_state_dict(state["optimiser"])
    return int(state["done"]) if state["round"] == job.round else 0
