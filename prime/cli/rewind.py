"""`prime sessions rewind` and `prime sessions fork` go back to an earlier step."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from prime.cli import options
from prime.cli.context import open_controls
from prime.cli.terminal import format_time, print_json, print_lines, print_listing, print_remark
from prime.core.errors import UsageError

if TYPE_CHECKING:
    from prime.sessions.rewind import RewindPlan
    from prime.sessions.rewind_requests import PastRewind

_step = click.argument("step", type=click.IntRange(0), required=False)


@click.command()
@options.session
@_step
@click.option(
    "--only",
    type=click.Choice(["conversation", "files"], case_sensitive=False),
    help="Take back only the conversation with its variables, or only the files.",
)
@click.option(
    "--file", "paths", multiple=True, metavar="PATH", help="Take back only this file or folder."
)
@click.option(
    "--conflicts",
    type=click.Choice(["keep", "overwrite"], case_sensitive=False),
    help="For a file that you have changed too, and that does not merge. Default: refuse.",
)
@click.option(
    "--move-head", is_flag=True, help="Also move HEAD and branches back past new commits."
)
@click.option("--undo", is_flag=True, help="Take back the last rewind that is not undone.")
@click.option("--before", type=int, metavar="N", help="Return to how it was before rewind N.")
@click.option("--list", "lists", is_flag=True, help="List the session's rewinds.")
@click.option("--dry-run", is_flag=True, help="Only list what would change.")
@options.as_json
def rewind(
    session: str,
    step: int | None,
    paths: tuple[str, ...],
    undo: bool,
    lists: bool,
    as_json: bool,
    **choices: Any,
) -> None:
    """Go back to the end of a step: conversation, variables and what cells did to files.

    `prime sessions show` numbers the steps. Step 0 is the task, before any work.
    """
    from prime.app.rewind_and_fork import list_rewinds, rewind_session

    if [step is not None, undo or choices["before"] is not None, lists].count(True) != 1:
        raise UsageError("Give either a step, --undo, --before N or --list.")
    with open_controls() as controls:
        if lists:
            _list(list_rewinds(controls.local.runtime, session), as_json=as_json)
            return
        here = Path.cwd().is_relative_to(controls.info(session).workspace)
        places = [Path(path).absolute() if here else path for path in paths]
        plan = rewind_session(controls.local.runtime, session, step, paths=places, **choices)
    if as_json:
        print_json([plan])
        return
    print_lines(
        *(f"{'merge' if path in plan.merged else 'restore'} {path}" for path in plan.restored),
        *(f"remove {path}" for path in plan.removed),
        *(f"git: restore {each}" for each in plan.git_restored),
    )
    print_remark(*(f"git: {place}." for place in plan.git_ahead))
    if plan.git_ahead and not choices["move_head"]:
        again = f"prime sessions rewind {plan.session} {plan.step} --move-head"
        print_remark(f"The commits stay. To move back past them: {again}")
    part = ""
    if choices["only"] == "conversation":
        part = " of the conversation"
    elif paths or choices["only"] == "files":
        part = " of the files"
    outcome = f"back to step {plan.step}{part}{'' if plan.exact else ', but not exactly'}."
    undoing = f"To undo: prime sessions rewind {plan.session} --undo"
    if step is None:
        undoing = f"To reach any other state: prime sessions rewind {plan.session} --list"
    _report(plan, f"Would go {outcome}" if choices["dry_run"] else f"Went {outcome} {undoing}")


@click.command()
@options.session
@_step
@click.option("--into", metavar="DIR", help="A new folder for its files. Default: beside the old.")
@options.as_json
def fork(session: str, step: int | None, into: str | None, as_json: bool) -> None:
    """Start a new session from the end of a step, by default the last, and print its id."""
    from prime.app.rewind_and_fork import fork_session

    with open_controls() as controls:
        plan = fork_session(controls.local.runtime, session, step, into)
        folder = controls.info(plan.session).workspace
    if as_json:
        print_json([plan])
        return
    _report(
        plan,
        f"Forked at step {plan.step} into {folder}. Go on with: prime run --resume {plan.session}",
    )
    print_lines(plan.session)


def _list(rewinds: list["PastRewind"], *, as_json: bool) -> None:
    def note(each: "PastRewind") -> str:
        notes = [each.undoes and f"undid {each.undoes}", each.undone and "undone"]
        return ", ".join(str(note) for note in notes if note)

    rows = [
        (
            str(each.number),
            format_time(each.time),
            str(each.from_step),
            str(each.to_step),
            note(each),
        )
        for each in rewinds
    ]
    headings = ["N", "TIME", "FROM STEP", "TO STEP", "NOTE"]
    print_listing(rewinds, headings, rows, as_json, "This session has not been rewound.")


def _report(plan: "RewindPlan", outcome: str) -> None:
    from prime.sessions.snapshots import EXPIRED

    lines = [f"Left out {path}: {why}." for path, why in plan.left.items()]
    if plan.variables_expired:
        lines.append(EXPIRED)
    elif not (plan.exact or plan.left):
        lines.append("That step was not saved exactly, so its variables may be those of another.")
    print_remark(*lines, outcome)
