"""A round's data comes from the user's sessions at first, and then from practice on a suite."""

import asyncio
import time

from prime.learning.retries import retry_count
from prime.training.adapters import why_unservable
from prime.training.buffer.buffer import TrainingBuffer
from prime.training.buffer.build import buffer_of_sessions, empty_buffer
from prime.training.context import TrainingContext
from prime.training.practice import PracticeRound

GROUP = 4  # rollouts of one task, whose rewards are compared
TASKS_A_ROUND = 16
_A_YEAR = 365 * 86400


async def collect(context: TrainingContext) -> TrainingBuffer | None:
    """Return the round's buffer, or None once there is nothing new to train on."""
    run = context.run
    runner = context.runner
    teacher = context.backend.teacher_name
    if run.round:
        adapters = [run.adapter, context.start.id if context.start else None]
        buffer = empty_buffer(runner, adapters, teacher)
    else:
        buffer = await asyncio.to_thread(buffer_of_sessions, runner, context.start, teacher)
    # Half of the time that is left stays for training on it.
    seconds_left = min(max(context.budget.left().seconds, 0), _A_YEAR)
    with context.budget.reserving(0, seconds_left / 2):
        practised = context.plan.practises and await _practise(context, buffer)
    run.collected = time.time()
    await asyncio.to_thread(buffer.add_examples)
    is_usable = any(buffer.counts[each] for each in runner.settings.train_objectives)
    return buffer if practised or (is_usable and not run.round) else None


async def _practise(context: TrainingContext, buffer: TrainingBuffer) -> bool:
    """Add rollouts of the next training tasks to the buffer, and return whether any was made."""
    run = context.run
    runner = context.runner
    # Only the first task of a day stands alone.
    tasks = [day[0] for day in context.search.part("train")]
    only_examples = runner.settings.train_objectives == ("examples",)
    group = 1 if context.server.merges or only_examples else GROUP
    waves = _retry_waves(context)
    if not run.drawn:
        count = min(context.budget.affordable() // max(group, waves), TASKS_A_ROUND, len(tasks))
        run.drawn = [tasks[(run.practised + n) % len(tasks)].id for n in range(int(count))]
    if not (drawn := [task for task in tasks if task.id in run.drawn]):
        return False
    context.backend.mark_seen([[task] for task in drawn])
    latest = None if context.server.merges else run.adapter
    if latest and await why_unservable(context, latest):
        return False
    practice = PracticeRound(
        rollouts=context.budget,
        lessons=runner.runtime.store.lessons,
        models=runner.models,
        buffer=buffer,
        variant=context.draft(latest) if latest else runner.variant,
        suite=tasks,
        draws=[f"{run.search.seed} {run.round} {n}" for n in range(group)],
        model=run.model,
        teacher=context.backend.teacher_name,
    )
    retries = dict(run.retries)  # It is kept only at the end, so that a resume makes the same ones.
    reward = await practice.run(drawn, waves, retries)
    if reward is None:
        return False
    run.retries = retries
    run.rewards = run.rewards[: run.round]
    if len(drawn) >= min(
        len(tasks), TASKS_A_ROUND // 2
    ):  # A tiny last round would be mostly noise.
        run.rewards.append(round(reward, 3))
    return True


def _retry_waves(context: TrainingContext) -> int:
    runner = context.runner
    if runner.settings.train_objectives == ("rewards",):
        return 0
    retries = retry_count(runner.settings, is_small=runner.model.profile.small)
    return retries + 1 if context.backend.teacher_name else retries
