"""What Prime finds on this machine, tried for real. It asks no model anything."""

import contextlib
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from prime.agent.instructions import find_instructions
from prime.core.errors import PrimeError, install
from prime.core.home import Home
from prime.core.project import ProjectConfig
from prime.core.settings import Settings, load_settings
from prime.engine.process import has_extra
from prime.library.library import Library
from prime.models.model import Model
from prime.models.selection import PROVIDERS, chat_models, choose
from prime.sessions.sandboxing import Sandboxing, project_environment
from prime.store.database import Database
from prime.store.grants import GrantTable
from prime.store.store import Store
from prime.tools import claude_code, web_search
from prime.tools.extension import has_browser
from prime.tools.mcp_servers import find_servers
from prime.tools.user_messages import find_commands
from prime_kernels.environment import repository_of
from prime_kernels.errors import KernelError
from prime_kernels.kernel import Kernel

_LEAST_FREE_MIB = 100
Verdict = tuple[Literal["ok", "note", "problem"], str]


@dataclass(frozen=True)
class Diagnosis:
    """The outcome of one check."""

    name: str
    status: str
    detail: str


async def examine(workspace: Path, flags: dict[str, Any]) -> AsyncIterator[Diagnosis]:
    home = Home.find()
    version = metadata.version("prime-harness")
    yield Diagnosis("prime", "ok", f"{version} on Python {platform.python_version()}")
    try:
        patient = _Patient(home, workspace, settings_of(home, workspace, flags))
    except PrimeError as error:
        yield Diagnosis("settings", "problem", str(error))
        return
    checks: dict[str, Callable[[], Awaitable[Verdict]]] = {
        "settings": patient.settings_files,
        "log": patient.log,
        "disk": patient.disk,
        "instructions": patient.instructions,
        "commands": patient.commands,
        "roles": patient.roles,
        "mcp": patient.mcp,
        "ignored": patient.ignored,
        "search": patient.search,
        "browser": patient.browser,
        "sandbox": patient.sandbox,
        "kernel": patient.kernel,
        "keys": patient.keys,
        "engine": patient.engine,
        "model": patient.model,
    }
    for name, check in checks.items():
        try:
            yield Diagnosis(name, *await check())
        except (PrimeError, KernelError, OSError) as error:
            yield Diagnosis(name, "problem", str(error))


@dataclass(frozen=True)
class _Patient:
    home: Home
    workspace: Path
    settings: Settings

    async def settings_files(self) -> Verdict:
        if (project := ProjectConfig.find(self.home, self.workspace)) and not self._counts(project):
            return "note", f"{project.file} is ignored until you run `prime approvals trust`"
        file = self.home.config_file
        return "ok", str(file) if file.exists() else f"none; they would go in {file}"

    async def log(self) -> Verdict:
        self.home.create()
        with contextlib.closing(Database(self.home.data, self.settings.database_url)) as database:
            return "ok", database.name

    async def disk(self) -> Verdict:
        free = shutil.disk_usage(self.home.data).free // 2**20
        if free < _LEAST_FREE_MIB:
            return "problem", f"{self.home.data} has only {free} MiB left. Make room there."
        return "ok", f"{free:,} MiB free"

    async def instructions(self) -> Verdict:
        problems: list[str] = []
        files = claude_code.personal_instructions(problems.append) | find_instructions(
            self.workspace
        )
        return _listing([*map(str, files)] or ["no AGENTS.md"], problems)

    async def commands(self) -> Verdict:
        problems: list[str] = []
        return _listing([f"/{x}" for x in find_commands(self.workspace, problems.append)], problems)

    async def roles(self) -> Verdict:
        problems: list[str] = []
        with contextlib.closing(Database(self.home.data, self.settings.database_url)) as database:
            library = Library(
                self.home, Store(database), self.settings, self.workspace, problems.append
            )
            return _listing([each.entry.name for each in library.all("role")], problems)

    async def mcp(self) -> Verdict:
        found, names = find_servers(self.home, self.workspace), []
        for name, server in found.servers.items():
            remedy = (
                "" if self._counts(server.project) else ", after `prime approvals trust .mcp.json`"
            )
            names.append(f"{name} ({server.file}{remedy})")
        return _listing(names + [f"{name} (turned off)" for name in found.disabled], found.problems)

    async def ignored(self) -> Verdict:
        if found := claude_code.ignored(repository_of(self.workspace)):
            return "note", f"of Claude Code's: {'; '.join(found)}"
        return "ok", "nothing"

    async def search(self) -> Verdict:
        if self.settings.search and (why := web_search.obstacle(self.settings)):
            return "problem", why
        return "ok", self.settings.search or "none set"

    async def browser(self) -> Verdict:
        if has_browser():
            return "ok", "Playwright is installed"
        return "note", f"for `browser`, {install('browser')}, and `playwright install chromium`"

    def _counts(self, project: ProjectConfig | None) -> bool:
        return not project or _trusts(self.home, self.settings, project)

    async def sandbox(self) -> Verdict:
        place = Sandboxing.find(self.settings, self.home, self.workspace)
        place.check(self.settings.mode)
        if place.backend and place.confined:
            return "ok", f"{self.settings.sandbox or 'workspace'}, with {place.backend.name}"
        if self.settings.sandbox_backend == "outer":
            return "ok", "the container around Prime, as you have declared"
        return "note", "off, so cells can do all that you can"

    async def kernel(self) -> Verdict:
        with tempfile.TemporaryDirectory() as folder:
            home = Home(Path(folder), self.home.config, self.home.cache)
            sandboxing = Sandboxing.find(self.settings, home, self.workspace)
            launcher = await sandboxing.start("doctor", sandboxing.terms("auto"), _announce)
            try:
                with contextlib.closing(Kernel(launcher, {})) as kernel:
                    code = "import platform; print(platform.python_version())"
                    result = await kernel.execute(code, 30, 1000)
            finally:
                await launcher.close()
        if result.status != "ok":
            return "problem", f"a trial cell failed: {result.output or result.death}"
        place = project_environment(self.settings, self.workspace) or "an environment of its own"
        return "ok", f"Python {result.output.strip()} in {place}"

    async def keys(self) -> Verdict:
        return "ok", ", ".join(filter(os.environ.get, PROVIDERS)) or "none set"

    async def engine(self) -> Verdict:
        if has_extra():
            return "ok", "installed"
        return "note", f"for local/ models, {install('local')}"

    async def model(self) -> Verdict:
        address, why = await choose(self.settings)
        if address.provider == "local":  # connecting would download and load it
            return "ok", f"{address.name}, {why}"
        if address.served_at:
            await chat_models(address.served_at, address.key)  # fails on a wrong key or path
        model = Model(address, self.settings, self.home)
        try:
            profile = await model.connect(lambda _: None)
        finally:
            await model.close()
        window = f"{profile.window:,} tokens" if profile.window else "unknown"
        detail = f"{address.name}, {why}; window {window}"
        return ("note", f"{detail}; only good for a try-out") if profile.small else ("ok", detail)


def _listing(names: list[str], problems: list[str]) -> Verdict:
    return "problem" if problems else "ok", "\n".join([", ".join(names) or "none", *problems])


def settings_of(home: Home, workspace: Path, flags: dict[str, Any]) -> Settings:
    own = load_settings(home, workspace, flags)
    return load_settings(home, workspace, flags, {}, lambda project: _trusts(home, own, project))


def _trusts(home: Home, settings: Settings, project: ProjectConfig) -> bool:
    home.create()
    with contextlib.closing(Database(home.data, settings.database_url)) as database:
        return project.is_trusted(settings.trusted, GrantTable(database).held(project.folder))


def _announce(text: str) -> None:
    print(text, file=sys.stderr)
