"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated

import typer


def complete_session(incomplete: str) -> list[tuple[str, str]]:
    from prime.app.client import Client

    with Client() as client:
        found = [info for info in client.sessions(limit=200) if info.id.startswith(incomplete)]
    # Shells evaluate the help beside a completion, so only harmless characters go there.
    return [(info.id, re.sub(r"[^\w .,/-]", "", info.title)[:60]) for info in found]


Model = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="A litellm name, or local/<hub id or folder>. Default: what is found.",
        rich_help_panel="Model",
    ),
]
BaseUrl = Annotated[
    str | None,
    typer.Option(metavar="URL", help="The server that has the model.", rich_help_panel="Model"),
]
Cwd = Annotated[Path | None, typer.Option(metavar="DIR", help="The workspace. Default: here.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]
SessionId = Annotated[
    str,
    typer.Argument(
        metavar="ID", help="Its id, or the start of it.", autocompletion=complete_session
    ),
]
