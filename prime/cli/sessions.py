"""`prime sessions`."""

import sys
from pathlib import Path

import click

import prime
from prime.cli import options
from prime.cli.terminal import moment, print_json, print_table, write
from prime.cli.transcript import Transcript
from prime.core.errors import UsageError
from prime.core.events import TurnEnded

_FORMATS = {".md": "markdown", ".jsonl": "jsonl", ".ipynb": "notebook"}


@click.group()
def sessions() -> None:
    """List, read, export, stop and remove sessions. An ID may be cut to its first characters."""


@sessions.command("list")
@click.option("--here", is_flag=True, help="Only this folder's.")
@click.option("--limit", type=click.IntRange(1, 10**9), metavar="N", help="Only the latest.")
@options.as_json
def list_(here: bool, limit: int | None, as_json: bool) -> None:
    """List sessions, the most recent first."""
    with prime.Client() as client:
        found = client.sessions(here=here, limit=limit)
    if as_json:
        print_json(found)
    elif not found:
        write(sys.stderr, 'No sessions yet. Start one with: prime run "your task"\n')
    else:
        rows = [(s.id, moment(s.updated), s.status, Path(s.workspace).name, s.title) for s in found]
        print_table(["ID", "UPDATED", "STATUS", "FOLDER", "TASK"], rows)


@sessions.command()
@options.session
@options.as_json
def show(session: str, as_json: bool) -> None:
    """Print a session's steps, outputs and answers."""
    from prime.app.export import to_jsonl

    with prime.Client() as client:
        info, records = client.info(session), client.events(session)
    if as_json:
        write(sys.stdout, to_jsonl(records))
        return
    transcript = Transcript(sys.stdout)
    transcript.line(f"Session {info.id} ({info.status}) in {info.workspace}", "dim")
    for record in records:
        transcript.show(record)
        if isinstance(ending := record.event, TurnEnded):
            transcript.line(f"{ending.status}: {ending.reason or ending.answer}", "bold")


@sessions.command()
@options.session
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where to write. Default: stdout.",
)
@click.option(
    "--format",
    "form",
    type=click.Choice([*_FORMATS.values(), "md", "ipynb"], case_sensitive=False),
    help="Default: by the file's ending, else markdown.",
)
def export(session: str, output: Path | None, form: str | None) -> None:
    """Write a session as Markdown, JSON Lines or a Jupyter notebook."""
    from prime.app.export import to_jsonl, to_markdown, to_notebook

    writers = {"markdown": to_markdown, "jsonl": to_jsonl, "notebook": to_notebook}
    ending = f".{form}" if form else output.suffix.lower() if output else ".md"
    if not (name := _FORMATS.get(ending, form)):
        raise UsageError(f"{output} ends in none of {', '.join(_FORMATS)}. Give --format.")
    with prime.Client() as client:
        text = writers[name](client.events(session))
    if output:
        output.write_text(text, "utf-8")
    else:
        write(sys.stdout, text)


@sessions.command()
@options.session
def stop(session: str) -> None:
    """Interrupt a session that another process is running."""
    with prime.Client() as client:
        client.stop(session)


@sessions.command()
@click.argument(
    "ids", metavar="ID...", nargs=-1, required=True, shell_complete=options.complete_session
)
def rm(ids: tuple[str, ...]) -> None:
    """Delete sessions for good. The workspace's files stay."""
    with prime.Client() as client:
        for session in dict.fromkeys(client.info(prefix).id for prefix in ids):
            client.remove(session)
            write(sys.stderr, f"Removed {session}.\n")
