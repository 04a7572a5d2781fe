"""`prime changes` lists, approves and undoes what Prime has learned."""

import asyncio
import sys
import time

import click

from prime.cli import exit_codes, options
from prime.cli.context import open_runtime, users_editor
from prime.cli.library import announce_change
from prime.cli.terminal import format_time, print_error, print_lines, print_listing, print_remark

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
    rows = [
        (each.id, format_time(each.time), each.status, each.by, headline(each)) for each in found
    ]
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
        announce_change(editor.library.store.changes.find(change))


@changes.command()
@_change
def undo(change: str) -> None:
    """Take one back, or decline one that is proposed."""
    with users_editor(None) as editor:
        announce_change(editor.undo(editor.library.store.changes.find(change)))


@changes.command()
def learn() -> None:
    """Finish now what earlier runs left to learn."""
    sys.exit(0 if learn_from_backlog() else exit_codes.ERROR)


def learn_from_backlog(session: str | None = None) -> bool:
    """Learn from the backlog, of one session or of all, and print the changes.

    Return False if there was a problem, so that some of it is still waiting.
    """
    from prime.learning.worker import study_backlog

    async def problems() -> list[str]:
        with open_runtime() as runtime:
            return [problem async for problem in study_backlog(runtime, session) if problem]

    started = time.time()
    failed = asyncio.run(problems())
    with users_editor(None) as editor:
        made = editor.library.store.changes.latest(since=started)
    for change in reversed(made):
        announce_change(change)
    if not (made or failed):
        causes = "there was no new lesson, or the session has learning off"
        print_remark(f"Nothing was learned: {causes}.")
    for problem in failed:
        print_error(problem)
    return not failed
