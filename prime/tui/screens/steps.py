"""Choose a step to rewind to or fork from, and see which files that changes."""

import asyncio
from typing import Any

from textual.content import Content

from prime.app.local_controls import LocalControls
from prime.app.rewind_and_fork import rewind_session
from prime.core.errors import UsageError
from prime.core.events import Replied, TurnEnded, UserMessage
from prime.core.text import counted
from prime.tui.formats import one_line, safe
from prime.tui.screens.picker import Choice, Picker

_MAX_FILES = 500


class StepScreen(Picker[int]):
    """This screen lists a session's steps, and closes with the number of one."""

    placeholder = "Search steps by number, code or message"
    has_preview = True

    def __init__(
        self, controls: LocalControls, session: str, step: int | None, scope: dict[str, Any] | None
    ) -> None:
        """Offer a rewind with the options in `scope`, or a fork if that is None."""
        forking = scope is None
        self._scope = scope or {}
        super().__init__(f"{'Fork from' if forking else 'Rewind to'} the end of a step")
        self.tasks: dict[int, UserMessage] = {}  # by the step that each followed
        self.keys = "enter forks" if forking else "enter rewinds"
        self._controls = controls
        self._session = session
        self._step = step
        self._forking = forking

    async def load(self) -> None:
        choices = await asyncio.to_thread(self._steps)
        # By default, a rewind goes back to just before the latest turn.
        default_step = None if self._forking else max(self.tasks, default=0)
        self.offer(choices[::-1], default_step if self._step is None else self._step)
        if (self._step or 0) >= len(choices):
            raise UsageError(f"There is no step {self._step}. Pick one of these.")

    def preview(self, value: int) -> Content:
        if self._forking:
            text = f"The fork gets the files as they were after step {value}, in a new folder."
            return safe(f"{text} This folder stays as it is.", "bold")
        plan = rewind_session(
            self._controls.runtime, self._session, value, dry_run=True, **self._scope
        )
        count = counted(len(plan.restored) + len(plan.removed), "file")
        keeps = "paths" in self._scope or self._scope.get("only") == "files"
        heading = (
            f"Variables and conversation {'stay' if keeps else 'go back'}, and {count} will change."
        )
        lines = [
            safe(f"{'merge  ' if path in plan.merged else 'restore'} {path}", "$text-warning")
            for path in plan.restored
        ]
        lines += [safe(f"remove  {path}", "$text-error") for path in plan.removed]
        lines += [safe(f"git     restore {each}", "$text-warning") for each in plan.git_restored]
        lines += [safe(f"git     {place}", "dim") for place in plan.git_ahead]
        lines += [safe(f"leave   {path}: {why}", "dim") for path, why in plan.left.items()]
        if len(lines) > _MAX_FILES:
            lines[_MAX_FILES:] = [safe(f"… {len(lines) - _MAX_FILES:,} more")]
        if plan.variables_expired:
            lines.insert(0, safe("This step's variables are no longer kept.", "$text-warning"))
        elif not (plan.exact or plan.left):
            lines.insert(0, safe("This step was not saved exactly.", "$text-warning"))
        return Content("\n").join([safe(heading, "bold"), *lines])

    def _steps(self) -> list[Choice[int]]:
        rows = [["the task, before any work", ""]]
        ended = False
        for record in self._controls.read.kept(
            self._session, "user_message", "replied", "turn_ended"
        ):
            match record.event:
                case Replied(text=text, cells=cells):
                    rows.append([one_line(cells[0].code if cells else text, 200), ""])
                case UserMessage(text) if ended and not rows[-1][1]:
                    self.tasks[len(rows) - 1] = record.event
                    rows[-1] = [one_line(rows[-1][0], 28), f"before “{one_line(text, 100)}”"]
            ended = isinstance(record.event, TurnEnded)
        width = len(str(len(rows)))
        return [
            Choice(step, label, note, f"{step:>{width}}  ")
            for step, (label, note) in enumerate(rows)
        ]
