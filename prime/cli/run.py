"""`prime run`: its options."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from prime.cli import options
from prime.core.errors import UsageError


def _option(metavar: str, panel: str, text: str) -> Any:
    return typer.Option(metavar=metavar, rich_help_panel=panel, help=text)


def run(
    task: Annotated[
        str | None, typer.Argument(metavar="[TASK]", help="What to do, or - to read it from stdin.")
    ] = None,
    cwd: options.Cwd = None,
    as_json: options.AsJson = False,
    check: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Go on until this command passes.")
    ] = None,
    resume: Annotated[
        str | None,
        typer.Option(
            metavar="ID", help="Go on with this session.", autocompletion=options.complete_session
        ),
    ] = None,
    latest: Annotated[
        bool, typer.Option("--continue", help="Go on with this folder's latest session.")
    ] = False,
    no_learn: Annotated[bool, typer.Option("--no-learn", hidden=True)] = False,
    no_skills: Annotated[bool, typer.Option("--no-skills", hidden=True)] = False,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    context_window: Annotated[int | None, _option("N", "Model", "Its window, in tokens.")] = None,
    max_steps: Annotated[int | None, _option("N", "Limits", "Replies from the model.")] = None,
    max_tokens: Annotated[int | None, _option("N", "Limits", "Tokens, in and out.")] = None,
    max_cost: Annotated[float | None, _option("USD", "Limits", "Money.")] = None,
    max_time: Annotated[str | None, _option("TIME", "Limits", "Such as 90s, 10m or 2h.")] = None,
    cell_timeout: Annotated[
        str | None, _option("SECONDS", "Limits", "For one cell or check. Default: 600.")
    ] = None,
    sandbox: Annotated[
        str | None, _option("MODE", "Access", "off (default), workspace, or strict: no network.")
    ] = None,
    allow_write: Annotated[
        list[str] | None, _option("DIR", "Access", "Let a sandboxed cell write here too.")
    ] = None,
    env: Annotated[
        list[str] | None, _option("NAME", "Access", "Let cells see this secret variable.")
    ] = None,
) -> None:
    """Do a task. The answer goes to stdout, and progress to stderr.

    Exit status: 0 done, 1 failed, 2 wrong usage, 3 limit reached, 4 error, 130 or 143 interrupted.
    """
    from prime.app.client import Client
    from prime.cli.headless import run_headless
    from prime.store.inbox import MAX_MESSAGE_CHARACTERS, check_message

    if latest and resume is not None:
        raise UsageError("--resume and --continue each name a session. Give only one.")
    if task == "-":
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
        try:
            task = sys.stdin.read(MAX_MESSAGE_CHARACTERS + 1)
        except UnicodeError as error:
            raise UsageError(f"Stdin cannot be read: {error}. Send it as UTF-8.") from error
    if task is not None:
        check_message(task)
    elif not latest and resume is None:
        raise UsageError('No task was given. Try: prime run "Summarise README.md"')
    with Client(
        cwd,
        model=model,
        base_url=base_url,
        context_window=context_window,
        check=check,
        max_steps=max_steps,
        max_tokens=max_tokens,
        max_cost=max_cost,
        max_time=max_time,
        cell_timeout=cell_timeout,
        sandbox=sandbox,
        allow_write=[str(Path(path).expanduser().resolve()) for path in allow_write or []] or None,
        env=env,
    ) as client:
        if latest:
            if not (here := client.sessions(here=True, limit=1)):
                raise UsageError("This folder has no session to continue. Leave out --continue.")
            resume = here[0].id
        raise typer.Exit(run_headless(client, resume, task, as_json))
