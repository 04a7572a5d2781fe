"""When to train: some sign says that the user is away, and none that they are here."""

import datetime
from collections.abc import Callable
from typing import NamedTuple

from prime_trainer.away import gpu, keyboard
from prime_trainer.away.calendar import Calendar
from prime_trainer.away.hours import is_within, read_hours

PRESENT_SECONDS = 300  # after any input, whatever the clock and the calendar say


class TrainingWindow(NamedTuple):
    open: bool
    why: str


class TrainingSchedule:
    def __init__(
        self, hours: str, idle: float, calendar: str | None, quiet: Callable[[], float]
    ) -> None:
        """`quiet` gives the seconds since the user's agent last worked. An `idle` of 0 is off."""
        self._hours, self._idle, self._quiet = read_hours(hours), idle, quiet
        self._calendar = Calendar(calendar) if calendar else None
        self._signs = [f"the hours {hours}"] * bool(self._hours)
        self._signs += [f"{idle / 60:g} idle minutes"] * bool(idle)
        self._signs += ["a busy calendar"] * bool(calendar)

    def window(self, now: datetime.datetime | None = None) -> TrainingWindow:
        now = now or datetime.datetime.now().astimezone()
        typed, quiet = keyboard.idle_seconds(), self._quiet()
        idle = quiet if typed is None else min(typed, quiet)
        busy = self._calendar and self._calendar.is_busy(now)
        notes = f" {self._calendar.problem}".rstrip() if self._calendar else ""
        if self._idle and typed is None:
            notes += " This desktop does not say when it is idle: on X11, install xprintidle."
        if idle < min(PRESENT_SECONDS, self._idle or PRESENT_SECONDS):
            return TrainingWindow(False, f"You are at work.{notes}")
        if job := gpu.rival():
            return TrainingWindow(False, f"{job} is using the GPU.{notes}")
        if is_within(self._hours, now):
            return TrainingWindow(True, f"It is within the sleep hours.{notes}")
        if busy:
            return TrainingWindow(True, f"Your calendar is busy.{notes}")
        if self._idle and typed is not None and idle >= self._idle:
            return TrainingWindow(True, f"The keyboard is idle.{notes}")
        return TrainingWindow(
            False, f"It waits for {', or '.join(self._signs) or '`prime train`'}.{notes}"
        )
