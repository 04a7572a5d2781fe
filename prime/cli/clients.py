"""What a command works on: this home, its store or its library, or a server."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import prime
from prime.cli.terminal import complain
from prime.core.errors import UsageError
from prime.core.home import Home

if TYPE_CHECKING:
    from prime.app.local_controls import LocalControls
    from prime.library.editor import LibraryEditor
    from prime.store.store import Store


def frontend(cwd: str | None = None) -> "LocalControls":
    from prime.app.local_controls import LocalControls

    return LocalControls(cwd, None)


@contextlib.contextmanager
def users_editor(cwd: str | None) -> Iterator["LibraryEditor"]:
    from prime_skills.entry import SkillError

    with frontend(cwd) as opened:
        try:
            yield opened.editor(None, complain)
        except SkillError as error:
            raise UsageError(str(error)) from error


@contextlib.contextmanager
def opened_store() -> Iterator["Store"]:
    from prime.core.settings import load_settings
    from prime.store.database import Database
    from prime.store.store import Store

    (home := Home.find()).create()
    url = load_settings(home, Path.cwd(), {}).database_url
    with contextlib.closing(Database(home.data, url)) as database:
        yield Store(database)


def server_url(flags: dict[str, Any]) -> str | None:
    from prime.core.settings import load_settings

    url = load_settings(Home.find(), Path.cwd(), flags).server or None
    if "audience" in flags and not url:
        raise UsageError("--audience is for a team's server. Give --server too, or leave it out.")
    return url


def any_client(cwd: str | None, flags: dict[str, Any]) -> "prime.Client":
    """Of this home, or of the server that the flags or the settings name."""
    if not (url := server_url(flags)):
        return prime.Client(cwd, **flags)
    from prime.app.remote.controls import RemoteControls

    return RemoteControls(url, cwd, flags)


def session_to_resume(client: "prime.Client", resume: str | None, latest: bool) -> str | None:
    if not latest:
        return resume
    if resume is not None:
        raise UsageError("--resume and --continue each name a session. Give only one.")
    if not (here := client.sessions(here=True, limit=1)):
        raise UsageError("This folder has no session to continue. Leave out --continue.")
    return here[0].id
