"""One variant does one day's tasks, in a fresh folder. It is the same here and on a cluster."""

import contextlib
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from prime.agent.budget import out_of_steps
from prime.agent.limits import Limit
from prime.agent.prompts import Prompts
from prime.app.trials import TrialClient, scratch
from prime.core import events as e
from prime.core.home import Home
from prime.core.settings import Settings
from prime.lab.energy import Meter
from prime.lab.workroom import Unready, Workroom
from prime.learning.trial import Trial
from prime.sessions.session import Session
from prime_archive.tasks import Outcome, Suite, Task
from prime_archive.variant import Variant


@dataclass(frozen=True)
class Sitting:
    suite: Suite  # with this day's tasks only
    variant: Variant
    settings: Settings
    trial: Trial = field(default_factory=Trial)
    purpose: str = "eval"
    tells_feedback: bool = False  # on each task, with the next
    teacher: str | None = None  # a model that the variant must do without


async def sit(
    sitting: Sitting, home: Home, hear: e.Listener, meter: Meter, limits: Sequence[Limit] = ()
) -> AsyncGenerator[Outcome]:
    prompts, faults, feedback = Prompts(sitting.variant), [], ""

    def listen(news: e.Record | e.Live) -> None:
        match news.event if isinstance(news, e.Record) else None:
            case e.Crashed(hook, error):
                faults.append(f"The variant's code crashed in {hook}:\n{error}")
            case e.Spent(model) if model == sitting.teacher != sitting.settings.model:
                faults.append(f"The variant called {model}, which it must do without.")
        hear(news)

    async with contextlib.AsyncExitStack() as stack:
        room = Workroom(stack.enter_context(scratch()), sitting.settings, home)
        session: Session | None = None
        for task in sitting.suite.tasks:
            try:
                await room.furnish(task)  # first, as it may bring an AGENTS.md
            except Unready as error:
                yield Outcome(task.id, task.family, feedback=str(error), cost=0)
                continue
            if not session:
                client = TrialClient(room.folder, sitting.trial, room.settings, home)
                start = stack.enter_context(client).start(sitting.purpose, listen, limits)
                session = await stack.enter_async_context(start)
            prompt = sitting.trial.prompt(prompts, task.prompt)
            if feedback:
                prompt = prompts.say("last_feedback", feedback=feedback, task=prompt)
            outcome = await _attempt(sitting, room, session, task, prompt, meter)
            if faults:
                outcome = replace(outcome, score=0, feedback=faults[0], crashed=True)
            if outcome.score is not None:
                is_output = outcome.feedback not in ("", task.feedback)
                session.record(e.Scored(task.id, outcome.score, outcome.feedback, is_output))
                feedback = outcome.feedback if sitting.tells_feedback else ""
            yield outcome


async def _attempt(
    sitting: Sitting, room: Workroom, session: Session, task: Task, prompt: str, meter: Meter
) -> Outcome:
    started, steps = time.monotonic(), sitting.trial.max_steps or sitting.settings.max_steps
    with meter.share() as share:
        result = await session.run(prompt)
    unscored = Outcome(
        task.id,
        task.family,
        session.id,
        feedback=result.reason or "",
        steps=result.steps,
        tokens=result.tokens,
        cost=result.cost,
        seconds=round(time.monotonic() - started, 3),
        joules=share.joules,
        model=sitting.settings.model or "",
        cut_short=result.status == "limit" and result.reason != out_of_steps(steps or 0),
    )
    if unscored.cut_short or result.status in ("error", "interrupted"):
        return unscored
    score = await room.score(sitting.suite, task, result.answer)
    return replace(unscored, score=score.value, answer=result.answer, feedback=score.feedback)
