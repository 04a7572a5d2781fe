"""Sessions in scratch folders, which measure and change nothing: a suite's tasks, and retries."""

import asyncio
import contextlib
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from prime.app.client import Client
from prime.core.events import Listener
from prime.core.text import clip
from prime.learning.trial import Trial
from prime.sessions.session import Session
from prime.sessions.workplace import Workplace
from prime_archive.tasks import Score, Suite, Task
from prime_kernels import nofollow

# Whatever the user's settings say, a trial is granted nothing and asks nobody.
_SEALED: dict[str, Any] = {"mode": "auto", "wait_for_approval": False, "outwait": False}
_SEALED |= dict.fromkeys(["allow_read", "allow_write", "allow_command", "env"], ())
_FEEDBACK_CHARACTERS = 2000


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="prime-task-", ignore_cleanup_errors=True) as folder:
        (workspace := Path(folder, "work").resolve()).mkdir()
        yield workspace


class TrialClient(Client):
    def __init__(self, workspace: Path, trial: Trial, **settings: Any) -> None:
        super().__init__(workspace, **{"sandbox": "strict"} | settings | trial.settings() | _SEALED)
        self._trial, self.workspace = trial, workspace

    @contextlib.asynccontextmanager
    async def start(self, purpose: str, on_event: Listener | None = None) -> AsyncIterator[Session]:
        """Its log stays, and its snapshots go."""
        session = self._store.create(self.workspace, purpose=purpose)
        try:
            async with self.open(session, on_event=on_event) as opened:
                yield opened
        finally:
            shutil.rmtree(self._home.session_folder(session), ignore_errors=True)

    def lay(self, task: Task) -> None:
        for path, text in task.files.items():
            nofollow.write(self.workspace, path, text.encode())

    async def score(self, suite: Suite, task: Task, answer: str | None) -> Score:
        if not task.check:
            value = 0 if answer is None else await asyncio.to_thread(suite.grade, task, answer)
            return Score(value, "" if value == 1 else task.feedback)
        # In a copy and a sandbox of its own, so that no job or later task meets the checker.
        with scratch() as copy:
            try:
                await asyncio.to_thread(nofollow.copy_tree, self.workspace, copy)
                for path, text in task.check_files.items():
                    nofollow.write(copy, path, text.encode())
            except (NotADirectoryError, PermissionError) as error:
                return Score(0, f"The workspace could not be checked: {error.strerror}.")
            settings, name = self._settings(self.workspace, None), copy.parent.name
            place = await asyncio.to_thread(Workplace.find, settings, self._home, copy)
            launcher = await place.start(name, place.terms("auto"), lambda _: None)
            try:
                ran = await launcher.run(task.check, settings.cell_timeout, _FEEDBACK_CHARACTERS)
            finally:
                await launcher.close()
                shutil.rmtree(self._home.session_folder(name), ignore_errors=True)
        if ran.exit_code == 0:
            return Score(1)
        output = clip(ran.output.strip(), _FEEDBACK_CHARACTERS)
        return Score(
            0, task.feedback or (output if ran.exit_code else "The check ran out of time.")
        )
