"""Run a suite: in parallel to measure, or in order to learn from its feedback."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from prime.agent.budget import Budget
from prime.agent.prompts import Prompts
from prime.app.client import Client
from prime.app.trials import TrialClient, scratch
from prime.core import events as e
from prime.core.errors import PrimeError, UsageError
from prime.core.events import Report
from prime.core.text import counted
from prime.learning.episode import Episode
from prime.learning.learner import Learner
from prime.learning.library import Library
from prime.learning.teachers import Teachers
from prime.learning.trial import Trial
from prime.learning.wording import headline
from prime.models.choice import choose
from prime.models.model import Model
from prime.sessions.session import Session, options_for
from prime.sessions.workplace import Workplace
from prime_archive.tasks import Suite, Task, days

TASK_STEPS = 30
_FORMAT = 1
OUTAGES = 5  # tasks in a row that could not be tried, after which the rest would be none better
_GUESS = 6, 2500, 250  # steps a task, and tokens in and out a step
_WHOLE_RUN = "max_cost", "max_tokens", "max_time"


class Outcome(msgspec.Struct, frozen=True, tag="task", tag_field="kind"):
    id: str
    family: str
    session: str
    score: float | None = None
    answer: str | None = None
    feedback: str = ""  # or why it is unscored
    steps: int = 0
    tokens: int = 0
    cost: float | None = None


@dataclass
class Progress:
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    stopped: str | None = None  # why tasks are left
    outages: int = 0


class Evaluation(Client):
    def __init__(self, suite: Suite, tell: Report, *, learns: bool = False, **flags: Any) -> None:
        super().__init__(None, **flags)
        self._suite, self._tell, self._learns = suite, tell, learns
        self.settings = self._settings(self._workspace(None), None)
        self.budget = Budget(replace(self.settings, max_steps=None), self._store.spent_today)
        self.progress = Progress()
        self._began = self._store.lessons.spent_today()[1]

    async def run(
        self, on_outcome: Callable[[Outcome], None], jobs: int = 1, *, resume: bool = False
    ) -> None:
        address, _ = await choose(self.settings)
        self._place = options_for(address, self.settings)
        self.settings = replace(self.settings, **self._place)
        strict = replace(self.settings, sandbox=self._flags.get("sandbox", "strict"))
        Workplace.find(strict, self._home, self._workspace(None)).check("auto")
        self._library = Library(self._home, self._store, self.settings, None, self._notify)
        async with contextlib.aclosing(Teachers(self._library, self._tell)) as self._teachers:
            model = await self._teachers.model()  # which also keeps an engine loaded
            queue = iter(left := self._days_left(resume, on_outcome))
            self._notify(self._estimate(model, [task for day in left for task in day]))

            async def work() -> None:
                for day in queue:
                    if not self._is_over():
                        await self._day(day, on_outcome)

            workers = [asyncio.create_task(work()) for _ in range(1 if self._learns else jobs)]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.wait(workers)

    @property
    def cost(self) -> float | None:
        learning = self._store.lessons.spent_today()[1] - self._began if self._learns else 0
        costs = [each.cost for each in self.progress.outcomes.values()]
        return None if None in costs else round(sum(filter(None, costs)) + max(learning, 0), 8)

    def _days_left(self, resume: bool, on_outcome: Callable[[Outcome], None]) -> list[list[Task]]:
        about = [_FORMAT, self._suite.tasks, self._place, self._learns, self.settings.skills]
        about += [self.settings.max_steps, self._flags.get("sandbox")]
        self._file = (
            self._home.data
            / "evals"
            / f"{hashlib.sha256(msgspec.json.encode(about)).hexdigest()[:16]}.jsonl"
        )
        self._file.parent.mkdir(exist_ok=True)
        if resume and not self._file.exists():
            raise UsageError(
                "No run of this suite with these settings can be resumed. Leave out --resume."
            )
        lines = self._file.read_bytes().split(b"\n")[:-1] if resume else []  # less a torn one
        earlier = {each.id: each for each in (msgspec.json.decode(x, type=Outcome) for x in lines)}
        self._kept: list[bytes] | None = lines  # the last run's file stays until this one scores
        left = []
        for day in days(self._suite.tasks):
            if all(task.id in earlier and earlier[task.id].score is not None for task in day):
                for task in day:
                    on_outcome(self.progress.outcomes.setdefault(task.id, earlier[task.id]))
            else:
                left.append(day)
        return left

    def _estimate(self, model: Model, tasks: list[Task]) -> str:
        steps, read, written = _GUESS
        steps = min(steps, self.settings.max_steps or steps)
        tokens = (
            sum(steps * (read + len(task.prompt) // 4) for task in tasks),
            len(tasks) * steps * written,
        )
        price = model.profile.price
        cost = (
            f"${tokens[0] * price.input + tokens[1] * price.output:,.2f}"
            if price
            else "an unknown cost"
        )
        more = " Learning adds up to learn_cost." * self._learns
        guess = f"At {steps} steps each, that is about {sum(tokens):,} tokens and {cost}."
        return f"{counted(len(tasks), 'task')} on {model.name}. {guess}{more}"

    def _is_over(self) -> bool:
        self.progress.stopped = self.progress.stopped or self.budget.exhausted(steps=False)
        return bool(self.progress.stopped)

    def _client(self, workspace: Path, trial: Trial) -> TrialClient:
        settings, left = self.settings, self.budget.left()
        flags = asdict(settings) | {
            "min_time": None,
            "min_tokens": None,
            "check": "",
        }
        flags |= {
            "sandbox": self._flags.get("sandbox", "strict"),
            "venv": "none",
            "track_files": False,
        }
        flags |= {
            "hide": [*settings.hide, *map(str, self._suite.sources)],
            "max_steps": settings.max_steps or TASK_STEPS,
        }
        limits = left["cost"], left["tokens"], left["seconds"]
        flags |= {name: each or None for name, each in zip(_WHOLE_RUN, limits, strict=True)}
        return TrialClient(workspace, trial, **flags)

    async def _day(self, tasks: list[Task], on_outcome: Callable[[Outcome], None]) -> None:
        async with self._session(tasks[0], Trial(), self._hear) as (client, session):
            feedback = ""
            for task in tasks:
                if self._is_over():
                    return
                prompt = task.prompt
                if feedback:
                    prompt = Prompts().say("last_feedback", feedback=feedback, task=prompt)
                outcome = await self._attempt(client, session, task, prompt)
                if outcome.score is not None:
                    session.record(e.Scored(task.id, outcome.score, outcome.feedback))
                    if self._learns:
                        feedback = outcome.feedback
                        await self._learn(session.id, task if task is tasks[0] else None)
                if "command not found" in outcome.feedback:
                    self._notify(f"The check of {task.id} may be broken: {outcome.feedback}")
                self._keep(outcome)
                on_outcome(outcome)

    @contextlib.asynccontextmanager
    async def _session(
        self, first: Task, trial: Trial, hear: e.Listener | None = None
    ) -> AsyncIterator[tuple[TrialClient, Session]]:
        """One that nobody hears is a retry, which learning pays for."""
        with scratch() as workspace, self._client(workspace, trial) as client:
            with contextlib.suppress(OSError):  # the attempt reports it
                client.lay(first)  # now, as it may bring an AGENTS.md
            async with client.start("eval" if hear else "retry", hear) as session:
                yield client, session

    async def _attempt(
        self, client: TrialClient, session: Session, task: Task, prompt: str
    ) -> Outcome:
        unscored = Outcome(task.id, task.family, session.id)
        try:
            client.lay(task)
        except OSError as error:
            return replace(unscored, feedback=f"Its files cannot be laid out: {error}")
        result = await session.run(prompt)
        unscored = replace(unscored, steps=result.steps, tokens=result.tokens, cost=result.cost)
        cut_short = result.status == "limit" and self._is_over()
        if cut_short or result.status in ("error", "interrupted"):
            return replace(unscored, feedback=result.reason or "")
        score = await client.score(self._suite, task, result.answer)
        return replace(unscored, score=score.value, answer=result.answer, feedback=score.feedback)

    async def _learn(self, session: str, task: Task | None) -> None:
        """With no `task`, it built on earlier ones of its day, and cannot be replayed alone."""

        async def replay(_: Episode, trial: Trial) -> tuple[str, float] | None:
            if not task or self._is_over():
                return None
            async with self._session(task, trial) as (client, retry):
                outcome = await self._attempt(client, retry, task, trial.prompt(task.prompt))
            return None if outcome.score is None else (retry.id, outcome.score)

        changes, lessons = self._store.changes, self._store.lessons
        since = next((change.time for change in changes.latest(1)), 0)
        lessons.want(session, waits=False)
        try:
            await Learner(self._library, self._teachers).study(session, replay)
        except PrimeError as error:
            self._notify(f"Nothing was learned from session {session}: {error}")
        for change in reversed(changes.latest(since=since, session=session)):
            self._notify(headline(change))

    def _keep(self, outcome: Outcome) -> None:
        progress = self.progress
        progress.outcomes[outcome.id] = outcome
        with self._file.open("ab" if self._kept is None else "wb") as file:
            lines, self._kept = [*(self._kept or []), msgspec.json.encode(outcome)], None
            file.writelines(line + b"\n" for line in lines)
        progress.outages = progress.outages + 1 if outcome.score is None else 0
        if progress.outages >= OUTAGES:
            progress.stopped = progress.stopped or f"{OUTAGES} tasks in a row could not be tried."

    def _hear(self, news: e.Record | e.Live) -> None:
        if isinstance(news, e.Record):
            self.budget.apply(news.event)

    def _notify(self, text: str) -> None:
        self._tell(e.Notice(text))
