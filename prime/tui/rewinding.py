"""Carry out a rewind from the TUI, after asking whatever only the user can decide."""

import asyncio
from typing import Any

from prime.app.rewind_and_fork import rewind_session
from prime.core.text import clip, counted
from prime.sessions.rewind import RewindPlan
from prime.sessions.snapshots import EXPIRED
from prime.tui.command_types import ChatContext
from prime.tui.screens.picker import Choice, ListScreen


async def confirm_and_rewind(chat: ChatContext, step: int | None, options: dict[str, Any]) -> bool:
    """Rewind with these options of `rewind_session`. Return False if the user backs out."""
    runtime = chat.controls.local.runtime
    session = chat.link.ensure_session()
    plan = await asyncio.to_thread(rewind_session, runtime, session, step, dry_run=True, **options)
    for option, (title, choices) in _questions(plan).items():
        if (answer := await chat.app.push_screen_wait(ListScreen(title, choices))) is None:
            return False
        options = options | {option: answer}
    await chat.link.release()
    plan = await asyncio.to_thread(rewind_session, runtime, session, step, **options)
    await chat.open(session)
    chat.app.prompt.focus()
    files = counted(len(plan.restored) + len(plan.removed), "file")
    lines = [f"Went back to step {plan.step}, and changed {files}. /redo takes it back."]
    if plan.git_restored:
        lines.append(f"git: restored {clip(', '.join(plan.git_restored), 300)}.")
    lines += [f"git: {place}." for place in plan.git_ahead]
    lines += [f"{path} was left as it is: {why}." for path, why in plan.left.items()]
    if plan.variables_expired:
        lines.append(EXPIRED)
    chat.app.show_remark("\n".join(lines))
    return True


def _questions(plan: RewindPlan) -> dict[str, tuple[str, list[Choice[Any]]]]:
    """Return a title and choices for each option of the rewind that the user must decide."""
    questions: dict[str, tuple[str, list[Choice[Any]]]] = {}
    if names := clip(", ".join(plan.conflicts), 200):
        questions["conflicts"] = (
            "You have changed these too",
            [
                Choice("keep", "Keep them as they are", names),
                Choice("overwrite", "Restore them", "/redo brings your edits back"),
            ],
        )
    if plan.git_ahead:
        questions["move_head"] = (
            "HEAD has moved since",
            [
                Choice(False, "Leave it", "; ".join(plan.git_ahead)),
                Choice(True, "Move it back", "/redo brings the commits back"),
            ],
        )
    return questions
