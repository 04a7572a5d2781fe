"""The one way to start a kernel or a command, in a sandbox that can change as a session goes on."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from prime_kernels.environment import Environment, repository_of
from prime_kernels.fork_server import ForkServer
from prime_kernels.git import GitFolders, spell_settings
from prime_kernels.programs import search_path
from prime_kernels.sandbox import git_settings, home, resource_limits
from prime_kernels.sandbox.hook_guard import HookGuard
from prime_kernels.sandbox.policy import Confinement, Rules, Sandbox, access, make_rules
from prime_kernels.sandbox.repository import SandboxedRepository
from prime_kernels.writes import WriteLog, Writes

SNAPSHOTS = "snapshots"  # in the scratch folder, with a folder for each kernel's name
WRITE_LOG = "writes"  # in the session's folder
_PACKAGE = Path(__file__).parent


@dataclass(frozen=True)
class CommandResult:
    output: str
    exit_code: int | None  # None if it ran out of time


@dataclass(frozen=True)
class LaunchOptions:
    """Cells see no variable that is named as keys are, or in `secret`, unless it is `passed`."""

    sandbox: Sandbox | None = None
    passed: Collection[str] = ()
    secret: Collection[str] = ()
    skills: tuple[Path, ...] = ()  # folders of skills, whose Python cells can import


class Launcher:
    def __init__(
        self,
        environment: Environment,
        workspace: Path,
        folder: Path,
        terms: LaunchOptions,
        tell: Callable[[str], None],
    ) -> None:
        """In `folder`, cells may write `scratch`, and read `inputs` and long `outputs`."""
        self.workspace, self.scratch, self.outputs = (
            workspace,
            folder / "scratch",
            folder / "outputs",
        )
        self._environment, self._folder, self._tell = environment, folder, tell
        for name in ("scratch", "inputs", "outputs"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        self.terms = terms
        self.writes = WriteLog(folder / WRITE_LOG, self._process_ids)
        self._guard = HookGuard(workspace)
        self._unswept = self.writes.reader()
        self._git_folders = GitFolders([])
        self._rules: list[Rules] = []  # of the sandboxes that may still run; the current one last
        self._first_git = _git_of(workspace)
        self._retired: list[ForkServer] = []
        self._watchers: list[asyncio.Task[None]] = []
        self._fork_server: ForkServer | None = None
        self._fork_server = self._start()

    @property
    def has_new_repository(self) -> bool:
        """Whether a cell may have written the settings and hooks that git finds here."""
        return bool(self.terms.sandbox) and _git_of(self.workspace) != self._first_git

    def fork_server(self) -> ForkServer:
        self._retire_if_lapsed()
        if self._fork_server and self._fork_server.process.poll() is not None:  # a cell killed it
            self._retire()
        self._fork_server = self._fork_server or self._start()
        return self._fork_server

    def is_current(self, fork_server: ForkServer) -> bool:
        self._retire_if_lapsed()
        return fork_server is self._fork_server

    @contextlib.contextmanager
    def host_at_work(self) -> Iterator[None]:
        """Around a command outside, which must not run on what a cell has planted."""
        self.sweep()
        try:
            with self.writes.running(outside=True):
                yield
        finally:
            self._sweep(Writes(self._unswept().paths))  # the user has allowed what it did

    def confine(self, terms: LaunchOptions) -> None:
        """For all that starts from now on. What runs has the old terms until `dismiss`."""
        if terms != self.terms:
            self.terms = terms
            self._retire()

    async def dismiss(self) -> None:
        """End all that was started under earlier terms."""
        self._retire_if_lapsed()
        while self._retired:
            await self._retired.pop().close()
        self.sweep()
        self._rules = self._rules[-1:] if self._fork_server else []
        self._guard.forget_old_sandboxes()

    def sweep(self) -> None:
        """Set aside what cells have written that would run outside the sandbox."""
        writes = self._unswept()
        if self._rules:
            writes.ran |= not self.writes.is_kept  # a job could have written at any time
            self._sweep(writes)

    async def run(self, command: str, timeout: float, limit: int) -> CommandResult:
        """Run a shell command in the workspace, as confined as a cell."""
        spawned = await self.fork_server().spawn({"command": command}, self.outputs)
        with contextlib.closing(spawned) as process:
            self.sweep()
            with self.writes.running():
                ended, _ = await asyncio.wait([process.exit_code], timeout=timeout)
            self.sweep()
            exit_code = process.exit_code.result() if ended else None
            return CommandResult(process.take_output(limit), exit_code)

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        self._retire()
        await self.dismiss()

    def _sweep(self, writes: Writes) -> None:
        found = self._git_folders.find(writes.paths)
        writable = [x for x in found if any(access(rules, x) == "write" for rules in self._rules)]
        for line in self._guard.sweep(writes, writable):
            self._tell(line)

    def _process_ids(self) -> list[int]:
        return [each.process.pid for each in (*self._retired, self._fork_server) if each]

    def _retire_if_lapsed(self) -> None:
        if self.terms.sandbox and self._guard.has_lapsed:
            self._retire()

    def _retire(self) -> None:
        self._retired += filter(None, [self._fork_server])
        self._fork_server = None

    def _start(self) -> ForkServer:
        environment, sandbox = self._environment, self.terms.sandbox
        variables = environment.variables(self.terms.passed, self.terms.secret) | {
            "PRIME_SCRATCH": str(self.scratch),
            "PRIME_WORKSPACE": str(self.workspace),
            "PRIME_SKILL_PATH": os.pathsep.join(map(str, self.terms.skills)),
            "IPYTHONDIR": str(self.scratch),  # the user's startup files are no part of the task
        }
        boot = [str(environment.python), str(_PACKAGE / "inside" / "boot.py")]
        boot += [str(environment.lent or ""), "fork_server"]

        def command(sockets: Path) -> list[str]:
            confined = self._wrap(sandbox, sockets, variables) if sandbox else []
            return [*confined, *boot, str(sockets)]

        self.writes.is_kept = bool(sandbox and sandbox.backend.logs_writes)
        fork_server = ForkServer(command, self.workspace, variables)
        if sandbox and (sandbox.memory or sandbox.processes) and not sandbox.backend.caps:
            watcher = resource_limits.enforce(fork_server.process.pid, sandbox, self._tell)
            self._watchers.append(asyncio.create_task(watcher))
        return fork_server

    def _wrap(self, sandbox: Sandbox, sockets: Path, variables: dict[str, str]) -> list[str]:
        environment, folder = self._environment, self._folder
        top = repository_of(self.workspace) if sandbox.knows_git else self.workspace
        self.sweep()
        tops = [top, *(path for path in sandbox.writable if (path / ".git").is_dir())]
        repositories = [
            SandboxedRepository.around(each, self.scratch) for each in tops if sandbox.knows_git
        ]
        repository = next(iter(repositories), SandboxedRepository())
        (folder / "gitconfig").write_bytes(spell_settings(repository.settings))
        own = [self.scratch, sockets, *filter(None, [sandbox.caches])]
        own += [] if environment.lent else [environment.prefix]
        work = [self.workspace, *repository.folders, *sandbox.writable]
        shown = [self.outputs, folder / "inputs", folder / "gitconfig", *sandbox.readable]
        shown += [top, _PACKAGE, *environment.folders(), *home.tools()]
        shown += git_settings.files_named(repository.settings)
        # Not through a link that a cell could have planted.
        shown += [path for path in self.terms.skills if path.resolve() == path]
        if sandbox.network:
            shown.append(Path("/etc/resolv.conf").resolve())  # often a link into /run
        frozen = [*sandbox.frozen, Path(sys.prefix), _PACKAGE]
        frozen += [path for each in repositories for path in each.frozen]
        packs = [pack for each in repositories for pack in each.packs]
        writable = own if sandbox.read_only else own + work
        rules = make_rules(sandbox.hidden, shown + work, writable, frozen + packs)
        mounted = filter(os.path.isfile, {path.resolve() for path in frozen} & rules.keys())
        absent = [*sandbox.forbidden, *(path for each in repositories for path in each.absent)]
        self._guard.watch([*mounted, *absent], git_settings.template_hooks(repository.settings))
        self._git_folders = GitFolders(work if sandbox.knows_git else [])
        self._rules.append(rules)
        self._sweep(Writes())  # whatever is there before the first cell is the user's
        inside = home.cache_variables(sandbox.caches or self.scratch / "caches")
        inside["PLAYWRIGHT_BROWSERS_PATH"] = str(home.browsers())
        inside["GIT_CONFIG_GLOBAL"] = str(folder / "gitconfig")
        confinement = Confinement(
            sandbox, rules, self.workspace, sockets, [*variables], self.writes.file, tuple(work)
        )
        # Set past the wrapper, which has its own use for the user's folders.
        settings = [f"{name}={value}" for name, value in inside.items()]
        settings.append(f"PATH={variables['PATH']}")
        variables["PATH"] = search_path([self.workspace, *writable])
        return [*sandbox.backend.wrap(confinement), "/usr/bin/env", *settings]


def _git_of(workspace: Path) -> Path | None:
    return found if os.path.lexists(found := repository_of(workspace) / ".git") else None
