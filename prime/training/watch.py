"""The watcher trains whenever the user is away and there is enough to learn from."""

import asyncio
import time
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from prime.core import events as e
from prime.core.errors import PrimeError
from prime.evaluation.runner import RolloutRunner
from prime.evaluation.splits import splits_of
from prime.evaluation.suites import adapter_gate_suite
from prime.runtime.runtime import Runtime
from prime.training.context import TrainingPlan
from prime.training.process_state import TrainingState
from prime.training.status import schedule_of, training_status
from prime.training.train import train
from prime_archive.gate import MIN_TASKS
from prime_archive.splits import related_groups

T = TypeVar("T")

ENOUGH = 8  # new episodes and examples
POLL_SECONDS = 1  # between checks of the window while it trains
_BUFFER_CHECK_SECONDS = 600  # between checks of the buffer
_CLOSED_SECONDS = 5  # between checks of the window while it does not train


async def while_allowed(work: Coroutine[Any, Any, T], allowed: Callable[[], bool]) -> T | None:
    """Run `work` while `allowed` holds. If that ends, cancel it, await it, and return None."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=POLL_SECONDS))[0]:
            if not await asyncio.to_thread(allowed):
                return None
        return task.result()
    finally:
        if task.cancel():
            await asyncio.wait([task])


async def watch(runtime: Runtime, notify: Callable[[str], None]) -> None:
    """Train in each window, and stop within a step when the user comes back. It never returns."""
    schedule = schedule_of(runtime)
    state = TrainingState(runtime.home)
    with state.watcher.claim():
        last_reason = ""
        due = 0.0

        def allowed() -> bool:
            nonlocal last_reason
            window = schedule.window()
            why = "Training is paused." if state.paused else window.why
            if why != last_reason:
                last_reason = why
                notify(why)
            return window.open and not state.paused

        if state.left_asleep:
            await state.wake()
        while True:
            if await asyncio.to_thread(allowed) and time.monotonic() >= due:
                try:
                    outcome = await while_allowed(_train_if_due(runtime, notify), allowed)
                except PrimeError as error:
                    outcome = str(error)
                except Exception as error:  # noqa: BLE001 - a service goes on
                    traceback.print_exc()
                    outcome = f"Training met a bug in Prime: {error!r}"
                notify("It has stopped, and will go on." if outcome is None else outcome)
                due = 0 if outcome is None else time.monotonic() + _BUFFER_CHECK_SECONDS
            await asyncio.sleep(_CLOSED_SECONDS)


async def _train_if_due(runtime: Runtime, notify: Callable[[str], None]) -> str:
    def report(news: e.Notice | e.Live) -> None:
        if isinstance(news, e.Notice):
            notify(news.text)

    if runtime.settings().learn == "off":
        return "Learning is off."
    status = await training_status(runtime)
    if not status.trainable:
        return status.readiness
    was_stopped = any(run.stage != "ended" for run in status.runs[:1])
    if status.new + status.unjudged < ENOUGH and not was_stopped:
        return f"{status.new} lessons are new, and training begins at {ENOUGH}."
    suite = await adapter_gate_suite(runtime, notify)
    if (
        len(related_groups(splits_of(runtime.store, suite)["sealed"])) < MIN_TASKS
        and not was_stopped
    ):
        return f"The gate needs {MIN_TASKS} sealed tasks. Add some with `prime suite history`."
    run = await train(RolloutRunner(runtime, suite, report), TrainingPlan())
    outcome = f"{run.variant} is promoted" if run.promoted else run.variant or "No adapter"
    return f"{outcome}: {run.verdict}"
