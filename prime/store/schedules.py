"""This module stores schedules, which start a session at set times."""

import datetime
import secrets
import time
import zoneinfo
from collections.abc import Collection

import msgspec

from prime.core.errors import Missing, UsageError
from prime.core.events import Json
from prime.core.text import well_formed
from prime.store.database import Database
from prime.store.inbox import check_message
from prime.store.schema import of_audiences, schedules

MAX_SCHEDULES = 100  # for each audience


class Schedule(msgspec.Struct, frozen=True):
    """A schedule is a task with a cron expression, and the time of its next run."""

    id: str
    audience: str | None
    owner: str
    cron: str
    zone: str
    task: str
    workspace: str
    options: Json
    due: float
    last: str | None = None  # the session of its latest run

    def without_options(self) -> "Schedule":
        """Return a copy without the options, which may hold a URL with a password."""
        return msgspec.structs.replace(self, options={})


def next_time(cron: str, zone: str, after: float) -> float:
    """Return the first time after `after` that matches the cron expression.

    As with Debian's cron, a daily job is neither doubled nor dropped when the clocks change.
    """
    from cronsim import CronSim, CronSimError

    try:
        if len(cron.split()) != 5:
            raise CronSimError("It needs five fields")
        moment = datetime.datetime.fromtimestamp(after, zoneinfo.ZoneInfo(zone))
        return next(CronSim(cron, moment)).timestamp()
    except (CronSimError, StopIteration) as error:
        form = 'minute, hour, day, month and weekday, as "0 9 * * MON-FRI"'
        raise UsageError(f"{cron!r} names no time: {error or 'never'}. Give {form}.") from error


def zone_named(written: str | None) -> str:
    """Return the standard name of a time zone, by default that of this machine."""
    import tzlocal

    known = {name.lower(): name for name in zoneinfo.available_timezones()}
    written = written or tzlocal.get_localzone_name() or "UTC"
    if not (zone := known.get(written.strip().lower().replace(" ", "_"))):
        raise UsageError(f"{written!r} is no time zone. Write it as Europe/Oslo, or UTC.")
    return zone


class ScheduleTable:
    """The table stores schedules, and gives each due run to exactly one process."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(
        self,
        cron: str,
        zone: str | None,
        task: str,
        *,
        owner: str,
        audience: str | None,
        workspace: str,
        options: Json,
    ) -> Schedule:
        check_message(task := well_formed(task))
        if len(self.all([audience] if audience else None)) >= MAX_SCHEDULES:
            raise UsageError(f"There are {MAX_SCHEDULES} schedules already. Remove some.")
        cron = " ".join(cron.split())
        zone = zone_named(zone)
        due = next_time(cron, zone, time.time())
        key = secrets.token_hex(4)
        schedule = Schedule(key, audience, owner, cron, zone, task, workspace, options, due)
        self._database.put(schedules, [msgspec.structs.asdict(schedule)])
        return schedule

    def all(self, audiences: Collection[str] | None) -> list[Schedule]:
        query = schedules.select().where(of_audiences(schedules, audiences))
        return [Schedule(**row) for row in self._database.rows(query.order_by(schedules.c.due))]

    def remove(self, key: str, audiences: Collection[str] | None) -> None:
        deletion = schedules.delete().filter_by(id=key).where(of_audiences(schedules, audiences))
        if not self._database.execute(deletion):
            raise Missing(f"There is no schedule {key!r}. List them for their ids.")

    def due(self) -> list[Schedule]:
        rows = self._database.rows(schedules.select().where(schedules.c.due <= time.time()))
        return [Schedule(**row) for row in rows]

    def take(self, schedule: Schedule, session: str | None) -> bool:
        """Claim a due run and set the next time. Return True for only one process.

        Runs that were missed in the meantime are not made up.
        """
        due = next_time(schedule.cron, schedule.zone, time.time())
        unclaimed = schedules.update().filter_by(id=schedule.id, due=schedule.due)
        return bool(self._database.execute(unclaimed.values(due=due, last=session)))
