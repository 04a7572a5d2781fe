"""A hinted retry does a failed task again, with its feedback as a hint.

Learning, evolution and training all retry this often and in this way.
"""

from collections.abc import Awaitable, Callable

from prime.core.settings import Settings
from prime.learning.episode import Episode
from prime.sessions.trial_options import Trial

_RETRIES = 1
_SMALL_MODEL_RETRIES = 12  # A small model needs luck, and costs little.
_TEMPERATURE = 0.7

Replay = Callable[[Episode, Trial], Awaitable[tuple[str, float] | None]]
"""A replay redoes an episode's task in a scratch copy, and returns its session and score."""


def retry_count(settings: Settings, *, is_small: bool) -> int:
    """Return how often a failed task is retried."""
    if settings.hinted_retries is not None:
        return settings.hinted_retries
    return _SMALL_MODEL_RETRIES if is_small else _RETRIES


def hinted_retry(number: int, task: str, *, failed_code: str, hint: str, is_small: bool) -> Trial:
    """Return the setup of a task's retry. They are numbered from 1.

    A small model seldom recovers within a turn, so it gets many tries of one step. It mends its
    own cell and starts afresh by turns, as each way solves tasks that the other does not.
    """
    if not is_small:
        return Trial(hint=hint)
    starts = [(task, failed_code), None] if hint and failed_code else [None]
    cycle, place = divmod(number - 1, len(starts))
    temperature = None if hint and cycle == 0 else _TEMPERATURE
    return Trial(hint=hint, failure=starts[place], temperature=temperature, max_steps=1)
