"""`prime sessions`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

import prime
from prime.cli import options
from prime.cli.terminal import moment, print_json, print_table, write
from prime.cli.transcript import Transcript
from prime.core.errors import UsageError
from prime.core.events import TurnEnded

app = typer.Typer(help="List, read, export, stop and remove sessions.", no_args_is_help=True)

_FORMATS = {".md": "markdown", ".jsonl": "jsonl", ".ipynb": "notebook"}


@app.command("list")
def list_(
    here: Annotated[bool, typer.Option("--here", help="Only this folder's.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the latest.")] = None,
    as_json: options.AsJson = False,
) -> None:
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


@app.command()
def show(session: options.SessionId, as_json: options.AsJson = False) -> None:
    """Print a session's steps, outputs and answers."""
    if as_json:
        export(session, form="jsonl")
        return
    with prime.Client() as client:
        info, records = client.info(session), client.events(session)
    transcript = Transcript(sys.stdout)
    transcript.line(f"Session {info.id} ({info.status}) in {info.workspace}", "dim")
    for record in records:
        transcript.show(record)
        if isinstance(ending := record.event, TurnEnded):
            transcript.line(f"{ending.status}: {ending.reason or ending.answer}", "bold")


@app.command()
def export(
    session: options.SessionId,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: stdout.")
    ] = None,
    form: Annotated[
        Literal["markdown", "jsonl", "notebook", "md", "ipynb"] | None,
        typer.Option("--format", help="Default: by the file's ending, else markdown."),
    ] = None,
) -> None:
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


@app.command()
def stop(session: options.SessionId) -> None:
    """Interrupt a session that another process is running."""
    with prime.Client() as client:
        client.stop(session)


@app.command()
def rm(
    sessions: Annotated[
        list[str], typer.Argument(metavar="ID...", autocompletion=options.complete_session)
    ],
) -> None:
    """Delete sessions for good. The workspace's files stay."""
    with prime.Client() as client:
        for session in dict.fromkeys(client.info(prefix).id for prefix in sessions):
            client.remove(session)
            write(sys.stderr, f"Removed {session}.\n")
