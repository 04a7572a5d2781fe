"""`prime space` shows what uses disk space in Prime's home, and frees what can go."""

from pathlib import Path

import click

from prime.cli import options
from prime.cli.context import opened_store
from prime.cli.terminal import print_json, print_remark, print_table
from prime.core.home import Home
from prime.core.text import shortened

_LISTED_SESSIONS = 5
_LARGE_BYTES = 100 * 1024**2


@click.command()
@click.option(
    "--free",
    "frees",
    is_flag=True,
    help="Remove idle caches, and all but the latest variables of each closed session.",
)
@options.as_json
def space(frees: bool, as_json: bool) -> None:
    """Show what takes room in Prime's home, and free what can go.

    Conversations, lessons, open sessions and each session's latest variables always stay.
    """
    from prime.core.settings import load_settings
    from prime.sessions.space import format_size, free, largest_sessions, measure

    home = Home.find()
    settings = load_settings(home, Path("/"), {})  # a project sets no bound for the whole home
    with opened_store() as store:
        parts = measure(home, store, settings, free(home, store) if frees else None)
        if as_json:
            print_json(parts)
            return
        largest = largest_sessions(home, store, _LISTED_SESSIONS)
    total = sum(part.size for part in parts)
    freeable = sum(part.freeable for part in parts)
    rows = [
        (part.name, format_size(part.size), format_size(part.freeable), part.kept) for part in parts
    ]
    rows.append(("total", format_size(total), format_size(freeable), ""))
    print_table(["WHAT", "SIZE", "CAN GO", "KEPT"], rows)
    for info, size in largest:
        if size >= _LARGE_BYTES:
            print_remark(
                f"Session {info.id} takes {format_size(size)}: {shortened(info.title, 60)}"
            )
    if frees:
        print_remark(f"Freed {format_size(sum(part.freed for part in parts))}.")
    elif freeable:
        print_remark(
            f"To free {format_size(freeable)}: prime space --free",
            "A rewind or a fork to an earlier step then has its files, but not its variables.",
        )
