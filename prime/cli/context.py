"""These functions open what a command works on: this home, its store or library, or a server."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prime.cli.terminal import print_error
from prime.core.errors import UsageError
from prime.core.home import Home

if TYPE_CHECKING:
    from prime.app.controls import SessionControls
    from prime.library.editor import LibraryEditor
    from prime.runtime.runtime import Runtime
    from prime.store.store import Store


def open_runtime(cwd: str | None = None, flags: dict[str, Any] | None = None) -> "Runtime":
    """Open this home. The import is made here, so that `--help` does not wait for it."""
    from prime.runtime.runtime import Runtime

    return Runtime(cwd, flags)


@contextlib.contextmanager
def users_editor(cwd: str | None) -> Iterator["LibraryEditor"]:
    """Yield an editor of the library, whose errors become those of wrong usage."""
    from prime_skills.entry import SkillError

    with open_runtime(cwd) as runtime:
        try:
            yield runtime.users_editor(None, print_error)
        except SkillError as error:
            raise UsageError(str(error)) from error


@contextlib.contextmanager
def opened_store() -> Iterator["Store"]:
    """Yield this home's store."""
    with open_runtime() as runtime:
        yield runtime.store


def server_url(flags: dict[str, Any]) -> str | None:
    """Return the URL of the server that the flags or the settings name, if any."""
    from prime.core.settings import load_settings

    url = load_settings(Home.find(), Path.cwd(), flags).server or None
    if "audience" in flags and not url:
        raise UsageError("--audience is for a team's server. Give --server too, or leave it out.")
    return url


@contextlib.contextmanager
def open_controls(
    cwd: str | None = None, flags: dict[str, Any] | None = None
) -> Iterator["SessionControls"]:
    """Yield the controls of this home, or of the server that the flags or the settings name."""
    controls: SessionControls
    if url := server_url(flags or {}):
        from prime.app.remote.controls import RemoteControls

        controls = RemoteControls(url, cwd, flags or {})
    else:
        from prime.app.local_controls import LocalControls

        controls = LocalControls(open_runtime(cwd, flags))
    with contextlib.closing(controls):
        yield controls


def session_to_resume(controls: "SessionControls", resume: str | None, latest: bool) -> str | None:
    """Return the session that `--resume` or `--continue` names, or None for a new one."""
    if not latest:
        return resume
    if resume is not None:
        raise UsageError("--resume and --continue each name a session. Give only one.")
    if not (here := controls.sessions(here=True, limit=1)):
        raise UsageError("This folder has no session to continue. Leave out --continue.")
    return here[0].id
