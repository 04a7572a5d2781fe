"""Suites by name, and the one that is built from the user's own work."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from msgspec.structs import replace

from prime.agent.prompts import Prompts
from prime.app.client import Client
from prime.core.errors import UsageError
from prime.core.locks import alone
from prime.evaluation.commit_tasks import CommitTasks
from prime.evaluation.session_tasks import SessionTasks
from prime.evaluation.suite_builder import SuiteBuilder
from prime.learning.models import LearningModels
from prime.library.library import Library
from prime.sessions.approvals import NO_GRANTS
from prime_archive.suites import load_suite
from prime_archive.tasks import Suite, SuiteError

MINE = "mine"
Tell = Callable[[str], None]


class Suites(Client):
    async def load(self, name: str, tell: Tell) -> Suite:
        try:
            if name.lower() != MINE or Path(name).is_file():
                return await asyncio.to_thread(load_suite, name)
            if not (await self.add_sessions(None, None, tell))[0].tasks:
                raise UsageError(
                    "You have no tasks yet. Run sessions with --check, rate them with /good, "
                    "or add a repository's commits with `prime suite history`."
                )
            return dataclasses.replace(load_suite(str(self._file(None))), name=MINE)
        except SuiteError as error:
            raise UsageError(str(error)) from error

    def as_it_stands(self, name: str) -> Suite:
        """Quickly: the user's own is not brought up to date, and may be empty."""
        mine = name.lower() == MINE and not Path(name).is_file()
        if mine and not (self._file(None).is_file() and self._file(None).stat().st_size):
            return Suite([], (), name=MINE)
        try:
            found = load_suite(str(self._file(None)) if mine else name)
        except SuiteError as error:
            raise UsageError(str(error)) from error
        return dataclasses.replace(found, name=MINE) if mine else found

    def gate_name(self) -> str:
        """Of the suite that tests an adapter which was trained on sessions."""
        return self._settings(self._workspace(None), None).train_suite

    async def for_the_gate(self, tell: Tell) -> Suite:
        if (name := self.gate_name()).lower() == MINE:
            await self.add_sessions(None, None, tell)
        return await asyncio.to_thread(self.as_it_stands, name)

    async def add_sessions(
        self, file: Path | None, setup: str | None, tell: Tell, *, again: bool = False
    ) -> tuple[SuiteBuilder, int]:
        settings = self._settings(self._workspace(None), None)
        library = Library(self._home, self._store, settings, None, tell)
        models = LearningModels(library, Prompts(self._archive.find(settings.variant)))
        async with self._collection(file) as collection, contextlib.aclosing(models):
            work = SessionTasks(self._store, self._home, setup, prunes=not file, again=again)
            return collection, await work.collect(collection, models, tell)

    async def add_commits(
        self, file: Path | None, history: CommitTasks, limit: int, depth: int, tell: Tell
    ) -> tuple[SuiteBuilder, int]:
        async with self._collection(file) as collection:
            return collection, await history.collect(collection, limit, depth, tell)

    def _file(self, file: Path | None) -> Path:
        return file.expanduser().resolve() if file else self._home.data / "suites" / "mine.jsonl"

    @contextlib.asynccontextmanager
    async def _collection(self, file: Path | None) -> AsyncIterator[SuiteBuilder]:
        settings = self._settings(self._workspace(None), None)
        settings = replace(settings, sandbox="strict", venv="none", **NO_GRANTS)
        async with alone(self._home.data / "suites.lock"):
            try:
                yield SuiteBuilder(self._file(file), settings, self._home)
            except SuiteError as error:
                raise UsageError(str(error)) from error
