"""Options that several commands share."""

import re

import click
from click.shell_completion import CompletionItem

import prime


def complete_session(_context: object, _parameter: object, start: str) -> list[CompletionItem]:
    with prime.Client() as client:
        found = [info for info in client.sessions(limit=200) if info.id.startswith(start)]
    # A title is the user's text, and the shell shows it as it is.
    return [CompletionItem(s.id, help=re.sub(r"[^\w .,/-]", "", s.title)[:60]) for s in found]


model = click.option(
    "--model",
    metavar="NAME",
    help="A litellm name, or local/<hub id or folder>. Default: as found.",
)
base_url = click.option("--base-url", metavar="URL", help="The server that has the model.")
cwd = click.option(
    "--cwd",
    type=click.Path(exists=True, file_okay=False),
    metavar="DIR",
    help="The workspace. Default: here.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
session = click.argument("session", metavar="ID", shell_complete=complete_session)
