"""Rehearsal holds the model to what it did before on general tasks, so that it does not forget."""

import contextlib
from collections import ChainMap
from random import Random

from prime.training.buffer.buffer import TrainingBuffer
from prime.training.context import TrainingContext
from prime_archive.backend import Attempt, OutOfBudget
from prime_archive.rollouts import gather_all, require_scores
from prime_archive.suites.rehearsal import rehearsal_tasks
from prime_archive.tasks import Outcome, Task

_BUDGET_SHARE = 0.2


async def rehearse(context: TrainingContext, buffer: TrainingBuffer, random: Random) -> None:
    """Add the incumbent's rollouts of general tasks to the buffer. They are run only once."""
    if not context.runner.settings.train_rehearsal:
        return
    run = context.run
    tasks = rehearsal_tasks()

    async def attempt(task: Task) -> dict[str, Outcome]:
        with contextlib.suppress(OutOfBudget):
            variant = context.runner.variant
            return await context.budget.measure(variant, [[task]], Attempt(is_rehearsal=True))
        return {}

    if not run.rehearsed:
        count = int(max(min(len(tasks), _BUDGET_SHARE * context.budget.affordable()), 0))
        found = dict(ChainMap(*await gather_all(map(attempt, tasks[:count]))))
        require_scores(found, spare=1)
        run.rehearsed = [each.session for each in found.values() if each.score is not None]
    sessions = [*filter(context.runner.runtime.store.exists, run.rehearsed)]
    random.shuffle(sessions)
    for session in sessions:
        buffer.add_rehearsal(session)
    if not (buffer.rehearsals or run.round):
        context.runner.notify("No general task could be rehearsed, so the model may forget more.")
