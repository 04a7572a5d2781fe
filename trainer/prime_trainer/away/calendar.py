"""An iCalendar file or URL shows when the user is busy elsewhere."""

import datetime
import importlib.util
import pickle
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from prime_text import TextError, decode, read_bytes, unfenced
from prime_trainer.episodes import TrainerError

MAX_BYTES = 32 * 1024**2
_FRESH_SECONDS = 900
_DOWNLOAD_SECONDS = 30
_READING_SECONDS = 60
_DAY = datetime.timedelta(days=1)
_TOO_OFTEN = re.compile(r"^RRULE.*FREQ=(SECONDLY|MINUTELY)", re.I | re.M)
_FOLD_IN_A_LETTER = re.compile(rb"\r?\n[ \t](?=[\x80-\xbf])")  # some fold UTF-8 at any byte

Span = tuple[datetime.datetime, datetime.datetime]


def has_calendar_libraries() -> bool:
    """Return whether the optional libraries that read a calendar are installed."""
    return all(map(importlib.util.find_spec, ("icalendar", "recurring_ical_events")))


class Calendar:
    """A calendar keeps the user's busy times, and reads its source again when they are stale."""

    def __init__(self, source: str) -> None:
        self._source = re.sub("^webcals?://", "https://", source.strip(), flags=re.I)
        self._last_read = -float("inf")
        self._busy: list[Span] = []
        self.problem = ""  # why the last reading failed. The one before it then stays in use

    def is_busy(self, now: datetime.datetime) -> bool:
        if abs(now.timestamp() - self._last_read) > _FRESH_SECONDS:
            self._last_read = now.timestamp()
            try:
                self._busy = _spans_in_subprocess(self._content(), now)
                self.problem = ""
            except TrainerError as error:
                self.problem = str(error)
        return any(start <= now < end for start, end in self._busy)

    def _content(self) -> bytes:
        import httpx2

        try:
            if not re.match("https?://", self._source, re.I):
                return read_bytes(Path(self._source).expanduser(), MAX_BYTES)
            content = bytearray()
            deadline = time.monotonic() + _DOWNLOAD_SECONDS
            with httpx2.stream("GET", self._source, follow_redirects=True, timeout=10) as response:
                if not response.is_success:
                    raise _unreadable(f"its server said HTTP {response.status_code}")
                for piece in response.iter_bytes():
                    content += piece
                    if len(content) > MAX_BYTES or time.monotonic() > deadline:
                        raise _unreadable(f"it is over 32 MiB, or takes over {_DOWNLOAD_SECONDS} s")
            return bytes(content)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:  # the URL is a secret
            raise _unreadable(type(error).__name__) from None
        except TextError as error:
            raise _unreadable(f"it {error}") from error
        except OSError as error:
            raise _unreadable(str(error)) from error


def busy_spans(content: bytes, now: datetime.datetime) -> list[Span]:
    """Return the busy times within a day of `now`, which has the user's time zone."""
    import icalendar

    try:
        text = decode(_FOLD_IN_A_LETTER.sub(b"", content))
    except TextError as error:
        raise _unreadable(f"it {error}") from error
    if "BEGIN:VCALENDAR" not in text.upper():
        raise _unreadable("it is no ICS file, as it has no BEGIN:VCALENDAR")
    if _TOO_OFTEN.search(text):
        raise _unreadable("an event recurs more often than hourly")
    lines = map(bytes.rstrip, unfenced(text).lstrip().encode().splitlines())
    try:
        calendars = icalendar.Calendar.from_ical(b"\n".join(lines), multiple=True)
        if not calendars:
            raise _unreadable("it is cut short, with no END:VCALENDAR")
        spans = [span for each in calendars for span in (*_events(each, now), *_periods(each))]
        moments = [(_moment(start, now), _moment(end, now)) for start, end in spans]
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, OSError) as error:
        raise _unreadable(f"it is not valid ICS ({str(error)[:100]})") from error
    return [(start, end) for start, end in moments if start <= now + _DAY and end >= now - _DAY]


def _events(calendar: Any, now: datetime.datetime) -> list[Span]:
    """Return the times of the busy events within a day of `now`."""
    import recurring_ical_events

    # An event with no start takes no time, and the library would refuse all the others for it.
    calendar.subcomponents = [
        part for part in calendar.subcomponents if part.name != "VEVENT" or "DTSTART" in part
    ]
    events = recurring_ical_events.of(calendar).between(now - _DAY, now + _DAY)
    _check_zones(calendar, {event.get("UID") for event in events})
    return [(event.start, event.end) for event in events if _is_busy(event)]


def _is_busy(event: Any) -> bool:
    # Birthdays and holidays take whole days, and are seldom marked as free.
    usual = "OPAQUE" if isinstance(event.start, datetime.datetime) else "TRANSPARENT"
    is_opaque = str(event.get("TRANSP", usual)).strip().upper() == "OPAQUE"
    return is_opaque and str(event.get("STATUS")).strip().upper() != "CANCELLED"


def _periods(calendar: Any) -> list[Span]:
    """Return the busy times of a free/busy feed, which has no events."""
    return [
        (period.start, period.end)
        for feed in calendar.walk("VFREEBUSY")
        for name, period in feed.property_items()
        if name == "FREEBUSY" and period.params.get("FBTYPE", "").upper() != "FREE"
    ]


def _check_zones(calendar: Any, due: set[object]) -> None:
    """Refuse a due event in an unknown time zone, as it would pass for one in the user's own."""
    for start in (event["DTSTART"] for event in calendar.events if event.get("UID") in due):
        if (zone := start.params.get("TZID")) and getattr(start.dt, "tzinfo", True) is None:
            raise _unreadable(f"the time zone {str(zone)[:60]!r} is unknown")


def _spans_in_subprocess(content: bytes, now: datetime.datetime) -> list[Span]:
    """Run `busy_spans` in a process with a time limit.

    Anyone can send an invitation whose rule of recurrence has no end.
    """
    command = [sys.executable, "-P", "-m", __name__]
    arguments = pickle.dumps((content, now))
    try:
        result = subprocess.run(
            command, input=arguments, capture_output=True, timeout=_READING_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise _unreadable(f"its events take over {_READING_SECONDS} s to work out") from None
    if result.returncode:
        raise TrainerError(result.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return list(pickle.loads(result.stdout))


def _moment(value: datetime.date, now: datetime.datetime) -> datetime.datetime:
    if not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    return value if value.tzinfo else value.replace(tzinfo=now.tzinfo)


def _unreadable(cause: str) -> TrainerError:
    return TrainerError(f"The calendar cannot be read: {cause}. Check train_calendar.")


if __name__ == "__main__":
    try:
        spans = busy_spans(*pickle.load(sys.stdin.buffer))
    except TrainerError as error:
        sys.exit(" ".join(str(error).split()))
    in_utc = [tuple(each.astimezone(datetime.UTC) for each in span) for span in spans]
    pickle.dump(in_utc, sys.stdout.buffer)
