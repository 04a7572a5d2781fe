"""The `prime` command. Commands import what they need when they run, so that help is quick."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from prime.cli import reports, run, sessions
from prime.cli.terminal import complain
from prime.core.errors import PrimeError, UsageError

app = typer.Typer(
    help="An agent that does its work in a persistent IPython kernel, on any model.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.add_typer(sessions.app, name="sessions")
app.command()(reports.usage)
app.command()(reports.doctor)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"prime {metadata.version('prime-harness')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the caller; a socket must not take its place
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    try:
        app(prog_name="prime")
    except (PrimeError, OSError) as error:
        complain(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 4)
