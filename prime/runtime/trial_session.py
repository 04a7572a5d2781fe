"""Sessions in scratch folders, which measure and change nothing: a suite's tasks, and retries."""

import contextlib
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from prime.agent.spending_limits import SpendingLimit
from prime.app.client import Client
from prime.core.events import Listener
from prime.core.home import Home
from prime.core.settings import Settings
from prime.sessions.approvals import NO_GRANTS
from prime.sessions.session import Session
from prime.sessions.trial import Trial

# Whatever the user's settings say, a trial is granted nothing and asks nobody.
_SEALED: dict[str, Any] = {"mode": "auto", "wait_for_approval": False, "outwait": False}
_SEALED |= NO_GRANTS


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="prime-task-", ignore_cleanup_errors=True) as folder:
        (workspace := Path(folder, "work").resolve()).mkdir()
        yield workspace


class TrialClient(Client):
    def __init__(self, workspace: Path, trial: Trial, settings: Settings, home: Home) -> None:
        """These `settings` are all that count: no variable or file adds to them."""
        self._home, self._fixed = home, replace(settings, **trial.settings() | _SEALED)
        super().__init__(workspace, database_url=settings.database_url)
        self._trial, self.workspace = trial, workspace

    def _find_home(self) -> Home:
        return self._home

    def _settings(self, *_: object, **__: object) -> Settings:
        return self._fixed

    @contextlib.asynccontextmanager
    async def start(
        self, purpose: str, on_event: Listener | None = None, limits: Sequence[SpendingLimit] = ()
    ) -> AsyncIterator[Session]:
        """Open a session that spends from `limits` too. Its log stays, and its snapshots go."""
        session = self._store.create(self.workspace, purpose=purpose)
        try:
            async with self.open(session, on_event=on_event) as opened:
                opened.share(limits)
                yield opened
        finally:
            shutil.rmtree(self._home.session_folder(session), ignore_errors=True)
