"""`prime run`: its options, and where the task comes from."""

import sys
from typing import Any

import click

import prime
from prime.cli import options
from prime.core.errors import UsageError


@click.command()
@click.argument("task", required=False)
@options.cwd
@options.as_json
@click.option("--check", metavar="COMMAND", help="Go on until this command passes.")
@click.option(
    "--resume",
    metavar="ID",
    help="Go on with this session.",
    shell_complete=options.complete_session,
)
@click.option("--continue", "latest", is_flag=True, help="Go on with this folder's latest session.")
@options.model
@options.base_url
@click.option("--context-window", type=int, metavar="N", help="The model's window, in tokens.")
@click.option("--max-steps", type=int, metavar="N", help="Stop after so many replies.")
@click.option("--max-tokens", type=int, metavar="N", help="Stop after so many tokens, in and out.")
@click.option("--max-cost", type=float, metavar="USD", help="Stop once this much is spent.")
@click.option("--max-time", metavar="TIME", help="Stop after a time such as 90s, 10m or 2h.")
@click.option("--cell-timeout", metavar="SECONDS", help="For one cell or check. Default: 600.")
@click.option(
    "--sandbox",
    type=click.Choice(["off", "workspace", "strict"], case_sensitive=False),
    help="Confine writes to the workspace; strict also cuts the network. Default: off.",
)
@click.option(
    "--allow-write",
    multiple=True,
    type=click.Path(exists=True, resolve_path=True),
    metavar="DIR",
    help="Let sandboxed cells write here too.",
)
@click.option("--env", multiple=True, metavar="NAME", help="Let cells see this secret variable.")
# Accepted for scripts that must keep their meaning: Prime neither learns nor has skills yet.
@click.option("--no-learn", is_flag=True, hidden=True, expose_value=False)
@click.option("--no-skills", is_flag=True, hidden=True, expose_value=False)
def run(
    task: str | None,
    cwd: str | None,
    as_json: bool,
    resume: str | None,
    latest: bool,
    **settings: Any,
) -> None:
    """Do a task. The answer goes to stdout, and progress to stderr.

    A TASK of - is read from stdin.

    Exit status: 0 done, 1 failed, 2 wrong usage, 3 limit reached, 4 error, 130 or 143 interrupted.
    """
    from prime.cli.headless import run_headless
    from prime.store.inbox import MAX_MESSAGE_CHARACTERS, check_message

    if latest and resume is not None:
        raise UsageError("--resume and --continue each name a session. Give only one.")
    if task == "-":
        task = _read_stdin(MAX_MESSAGE_CHARACTERS + 1)
    if task is not None:
        check_message(task)
    elif not latest and resume is None:
        raise UsageError('No task was given. Try: prime run "Summarise README.md"')
    given = {name: value for name, value in settings.items() if value != ()}
    with prime.Client(cwd, **given) as client:
        if latest:
            if not (here := client.sessions(here=True, limit=1)):
                raise UsageError("This folder has no session to continue. Leave out --continue.")
            resume = here[0].id
        sys.exit(run_headless(client, resume, task, as_json))


def _read_stdin(most: int) -> str:
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stdin:
            return stdin.read(most)
    except UnicodeError as error:
        raise UsageError(f"Stdin cannot be read: {error}. Send it as UTF-8.") from error
