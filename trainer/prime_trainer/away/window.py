"""Training may run when some sign shows that the user is away, and none that they are here."""

import datetime
from collections.abc import Callable
from typing import NamedTuple

from prime_trainer.away import gpu, keyboard
from prime_trainer.away.calendar import Calendar
from prime_trainer.away.hours import is_within, read_hours

PRESENT_SECONDS = 300  # after any input, whatever the hour and the calendar


class TrainingWindow(NamedTuple):
    """A window is open while training may run, and has the reason in words for the user."""

    open: bool
    why: str


class TrainingSchedule:
    """The schedule decides from the hours, input, calendar and GPU whether training may run."""

    def __init__(
        self, hours: str, idle: float, calendar: str | None, quiet: Callable[[], float]
    ) -> None:
        """Set up the signs of absence. An `idle` of 0 seconds turns that one off.

        `quiet` returns the seconds since the user's agent last worked.
        """
        self._hours = read_hours(hours)
        self._idle = idle
        self._quiet = quiet
        self._calendar = Calendar(calendar) if calendar else None
        self._signs: list[str] = []  # of absence, as the user has set them
        if self._hours:
            self._signs.append(f"the hours {hours}")
        if idle:
            self._signs.append(f"{idle / 60:g} idle minutes")
        if calendar:
            self._signs.append("a busy calendar")

    def window(self, now: datetime.datetime | None = None) -> TrainingWindow:
        now = now or datetime.datetime.now().astimezone()
        since_input = keyboard.idle_seconds()
        since_agent = self._quiet()
        idle = since_agent if since_input is None else min(since_input, since_agent)
        busy = self._calendar and self._calendar.is_busy(now)
        notes = f" {self._calendar.problem}".rstrip() if self._calendar else ""
        if self._idle and since_input is None:
            notes += " This desktop does not say when it is idle: on X11, install xprintidle."
        if idle < min(PRESENT_SECONDS, self._idle or PRESENT_SECONDS):
            return TrainingWindow(False, f"You are at work.{notes}")
        if job := gpu.competing_process():
            return TrainingWindow(False, f"{job} is using the GPU.{notes}")
        if is_within(self._hours, now):
            return TrainingWindow(True, f"It is within the sleep hours.{notes}")
        if busy:
            return TrainingWindow(True, f"Your calendar is busy.{notes}")
        if self._idle and since_input is not None and idle >= self._idle:
            return TrainingWindow(True, f"The keyboard is idle.{notes}")
        return TrainingWindow(
            False, f"It waits for {', or '.join(self._signs) or '`prime train`'}.{notes}"
        )
