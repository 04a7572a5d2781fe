"""Work through learning's backlog. As `python -m prime.learning.worker`, it is the learning process."""

import asyncio
import contextlib
import dataclasses
import os
import subprocess
import sys
import time
import traceback
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from prime.agent.prompts import Prompts
from prime.app.client import Client
from prime.core.errors import PrimeError
from prime.core.events import UserMessage
from prime.core.locks import alone
from prime.core.settings import Settings
from prime.learning import probation
from prime.learning.episode import Episode
from prime.learning.models import LearningModels
from prime.learning.pipeline import Learner
from prime.library.editor import LibraryEditor
from prime.library.library import Library
from prime.runtime.trial_session import TrialClient, scratch
from prime.sessions.files.entries import files_after
from prime.sessions.fork import lay_out
from prime.sessions.sandboxing import Sandboxing, project_environment
from prime.sessions.trial import Trial
from prime_skills.entry import SkillError

_NICENESS = 10  # the embedded engine also has a niced process wait for the others
_ATTEMPTS = 3  # with models, after which rules stand in
_EVOLUTION_SECONDS = 86400
_REPLAYED_STEPS = 30  # a longer turn costs too much to do twice
_SPARE_STEPS = 5


class LearningWorker(Client):
    async def work(self, only: str | None = None) -> AsyncIterator[str]:
        """Yields for each session what kept it from being studied, or else an empty line."""
        lessons, failed = self._store.lessons, set()
        while waiting := [s for s in lessons.backlog() if s not in failed and only in (None, s)]:
            urgent = [each for each in lessons.backlog(urgent=True) if each in waiting]
            problem = await self._try(session := (urgent or waiting)[0])
            if problem and lessons.fail(session) >= _ATTEMPTS:
                problem = await self._try(session, by_rules=True)
                if problem:
                    lessons.mark(session, self._store.read(session, limit=-1)[0].number)
                    problem += " It is not tried again."
            failed |= {session} if problem else set()
            yield " ".join(problem.split())

    async def _try(self, session: str, *, by_rules: bool = False) -> str:
        try:
            async with alone(self._home.data / "learning.lock"):
                await self._study(session, by_rules)
        except (PrimeError, SkillError, OSError) as error:
            return f"Learning from session {session} waits: {error}"
        except Exception as error:  # noqa: BLE001 - the other sessions are still studied
            traceback.print_exc()
            return f"Learning from session {session} met a bug in Prime: {error!r}"
        return ""

    async def _study(self, session: str, by_rules: bool) -> None:
        workspace = Path(self.info(session).workspace)
        settings = self._settings(workspace, session)
        if by_rules:
            settings = msgspec.structs.replace(settings, learn_tokens=0)
        library = Library(self._home, self._store, settings, workspace, lambda _: None)
        prompts = Prompts(self._archive.find(settings.variant))
        async with contextlib.aclosing(LearningModels(library, prompts)) as models:
            await Learner(library, models).study(session, _Replay(library, models, workspace))
        probation.retire_unused(LibraryEditor(library, "learning"))
        self._evolve_if_due(settings)

    def _evolve_if_due(self, settings: Settings) -> None:
        """Once a day, on the user's own work, in a process that outlives this one."""
        log = self._home.data / "evolve.log"
        recent = log.exists() and time.time() - log.stat().st_mtime < _EVOLUTION_SECONDS
        if settings.evolve_rollouts and not recent:
            words = [
                f"--max-rollouts={settings.evolve_rollouts}",
                f"--max-cost={settings.evolve_cost}",
            ]
            variables = {"PRIME_DATABASE_URL": self._store.url}
            with log.open("wb") as file:
                subprocess.Popen(
                    [sys.executable, "-P", "-m", "prime", "evolve", "mine", *words],
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    cwd="/",
                    env=os.environ | variables,
                    start_new_session=True,
                )


class _Replay:
    """A session's first turn can be done again, if it had a check and its files were kept."""

    def __init__(self, library: Library, models: LearningModels, workspace: Path) -> None:
        self._library, self._models, self._workspace = library, models, workspace

    async def __call__(self, episode: Episode, trial: Trial) -> tuple[str, float] | None:
        home, store, settings = self._library.home, self._library.store, self._library.settings
        [reply] = store.read(episode.session, "replied", limit=1)
        past = store.read(episode.session, until=reply.number)
        asked = [record for record in past if isinstance(record.event, UserMessage)]
        files = files_after(past, self._workspace, home)
        if not (
            settings.check
            and settings.track_files
            and [r.number for r in asked] == [episode.number]
        ):
            return None
        task = asked[0].event
        assert isinstance(task, UserMessage)
        whole = not any(entry.startswith("untracked") for entry in files.values())
        if task.inputs or not whole or len(episode.steps) > _REPLAYED_STEPS:
            return None
        # Its code is the model's, and runs with nobody watching.
        if not Sandboxing.find(settings, home, self._workspace).backend:
            return None
        settings = msgspec.structs.replace(
            settings,
            sandbox="strict",
            check_attempts=1,
            max_tokens=None,
            max_cost=None,
            max_steps=len(episode.steps) + _SPARE_STEPS,
            min_time=None,
            min_tokens=None,
            database_url=store.url or None,
            venv=str(project_environment(settings, self._workspace) or "none"),
            track_files=False,
        )
        trial = dataclasses.replace(trial, project=self._workspace)
        with scratch() as copy, TrialClient(copy, trial, settings, home) as client:
            if not lay_out(past, self._workspace, copy, home):
                return None
            async with client.start("retry", limits=self._models.own_limits()) as session:
                result = await session.run(trial.prompt(self._models.prompts, task.text))
        tried = result.status in ("done", "failed") or (
            result.status == "limit" and trial.max_steps
        )
        return (result.session, float(result.status == "done")) if tried else None


async def _serve() -> None:
    """It ends with its stdin, and so with the Prime that started it."""
    url, task = sys.stdin.readline().strip(), asyncio.current_task()
    assert task
    loop = asyncio.get_running_loop()
    loop.add_reader(sys.stdin, lambda: loop.remove_reader(sys.stdin) and task.cancel())
    with (
        LearningWorker(database_url=url or None) as student,
        contextlib.suppress(asyncio.CancelledError),
    ):
        async for problem in student.work():
            print(problem, flush=True)


if __name__ == "__main__":
    os.nice(_NICENESS)
    asyncio.run(_serve())
