"""Write commands.md from the CLI's own help. Run this with `make docs`."""

import inspect
from collections.abc import Iterator
from pathlib import Path

import click

from prime.cli.main import cli

INTRODUCTION = """\
# Commands

This page lists every command with its options, as `prime COMMAND --help` does. Most options are
also [settings](settings.md), and [Running](running.md#exit-codes) explains the exit codes.

<!-- `make docs` writes this page. To change it, edit the help in prime/cli/. -->
"""


def walk(context: click.Context) -> Iterator[click.Context]:
    """Yield the context of a command, and then those of all its visible subcommands."""
    yield context
    if isinstance(context.command, click.Group):
        for name, command in context.command.commands.items():
            if not command.hidden:
                yield from walk(click.Context(command, parent=context, info_name=name))


def describe(context: click.Context) -> str:
    """Return a command's usage, help and options as plain text."""
    command = context.command
    lines = [" ".join([context.command_path, *command.collect_usage_pieces(context)])]
    for line in inspect.cleandoc(command.help or "").splitlines():
        if line.strip("\b "):
            lines.append(f"  {line}")
    options = [each for each in command.params if isinstance(each, click.Option)]
    records = [record for option in options if (record := option.get_help_record(context))]
    formatter = click.HelpFormatter(width=110)
    formatter.current_indent = 4
    if records:
        formatter.write_dl(records)
    return "\n".join([*lines, *formatter.getvalue().splitlines()])


def render() -> str:
    """Return the page, which has one section for each top-level command."""
    sections: dict[str, list[str]] = {}
    for context in walk(click.Context(cli, info_name="prime")):
        title = " ".join(context.command_path.split()[:2])
        sections.setdefault(title, []).append(describe(context))
    parts = [INTRODUCTION]
    for title, commands in sections.items():
        text = "\n\n".join(commands)
        parts.append(f"## {title}\n\n```text\n{text}\n```\n")
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("commands.md").write_text(render())
