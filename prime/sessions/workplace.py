"""Where a session's cells run: the environment, the folders and the sandbox that settings ask."""

import shutil
from collections.abc import Callable
from pathlib import Path

from prime.core.errors import UsageError
from prime.core.home import Home
from prime.core.settings import Settings
from prime_kernels.environment import find_project_environment, prepare_environment
from prime_kernels.launcher import Launcher
from prime_kernels.sandbox import Sandbox


def project_environment(settings: Settings, workspace: Path) -> Path | None:
    if settings.venv is None:
        return find_project_environment(workspace)
    return None if settings.venv == "none" else workspace / Path(settings.venv).expanduser()


async def start_launcher(
    settings: Settings, home: Home, workspace: Path, session: str, announce: Callable[[str], None]
) -> Launcher:
    folder = home.session_folder(session)
    project = project_environment(settings, workspace)
    environment = await prepare_environment(
        project, folder / "scratch", home.cache / "kernels", announce
    )
    return Launcher(
        environment,
        workspace=workspace,
        scratch=folder / "scratch",
        outputs=folder / "outputs",
        inputs=folder / "inputs",
        sandbox=_sandbox(settings, home, workspace),
        passed=settings.env,
        secret=[settings.api_key_env or ""],
    )


def remove_folder(folder: Path) -> list[Path]:
    """Delete a session's folder, all but its worktrees, which are returned."""
    worktrees = sorted(folder.glob("scratch/worktrees/*"))
    doomed = [*folder.iterdir(), *folder.glob("scratch/*")] if worktrees else [folder]
    for path in doomed:
        if worktrees and worktrees[0].is_relative_to(path):
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    return worktrees


def _sandbox(settings: Settings, home: Home, workspace: Path) -> Sandbox | None:
    if settings.sandbox == "off":
        return None
    writable = tuple(
        (workspace / Path(path).expanduser()).resolve() for path in settings.allow_write
    )
    if missing := [path for path in writable if not path.exists()]:
        raise UsageError(f"--allow-write names {missing[0]}, which does not exist. Create it.")
    hidden = home.data, home.config, home.cache
    return Sandbox(settings.sandbox == "workspace", hidden, writable)
