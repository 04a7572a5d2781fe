"""`prime changes`."""

import asyncio
import sys
import time

import click

from prime.cli import options
from prime.cli.context import open_runtime, users_editor
from prime.cli.library import announce
from prime.cli.terminal import complain, moment, print_lines, print_listing, remark

_change = click.argument("change", metavar="ID")


@click.group()
def changes() -> None:
    """All that Prime has learned: see it, approve it, undo it."""


@changes.command("list")
@click.option(
    "--limit", type=click.IntRange(1, 10**9), metavar="N", help="Only the latest so many."
)
@options.as_json
def list_(limit: int | None, as_json: bool) -> None:
    """List them, the latest first."""
    from prime.library.wording import headline

    with users_editor(None) as editor:
        found = editor.library.store.changes.latest(limit)
    rows = [(c.id, moment(c.time), c.status, c.by, headline(c)) for c in found]
    print_listing(found, ["ID", "TIME", "STATUS", "BY", "CHANGE"], rows, as_json)


@changes.command()
@_change
def show(change: str) -> None:
    """Print where one came from, its record, and what it altered."""
    from prime.library.change_details import diff, story

    with users_editor(None) as editor:
        found = editor.library.store.changes.find(change)
        print_lines(*story(editor.library, found), "", *diff(editor.library, found))


@changes.command()
@_change
def approve(change: str) -> None:
    """Apply one that is proposed."""
    with users_editor(None) as editor:
        editor.approve(editor.library.store.changes.find(change))
        announce(editor.library.store.changes.find(change))


@changes.command()
@_change
def undo(change: str) -> None:
    """Take one back, or decline one that is proposed."""
    with users_editor(None) as editor:
        announce(editor.undo(editor.library.store.changes.find(change)))


@changes.command()
def learn() -> None:
    """Finish now what earlier runs left to learn."""
    sys.exit(0 if study() else 4)


def study(session: str | None = None) -> bool:
    """Returns whether nothing is left waiting."""
    from prime.learning.worker import study_backlog

    async def problems() -> list[str]:
        with open_runtime() as runtime:
            return [problem async for problem in study_backlog(runtime, session) if problem]

    started, failed = time.time(), asyncio.run(problems())
    with users_editor(None) as editor:
        made = editor.library.store.changes.latest(since=started)
    for change in reversed(made):
        announce(change)
    if not (made or failed):
        causes = "there was no new lesson, or the session has learning off"
        remark(f"Nothing was learned: {causes}.")
    for problem in failed:
        complain(problem)
    return not failed
