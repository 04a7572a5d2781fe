"""Whether a calendar in iCalendar's format, from a file or a URL, says that the user is busy."""

import datetime
import pickle
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from prime_text import TextError, decode, read_bytes
from prime_trainer.episodes import TrainerError

MAX_BYTES = 32 * 1024**2
_FRESH_SECONDS, _READING_SECONDS = 900, 60
_TOO_OFTEN = re.compile(r"^RRULE.*FREQ=(SECONDLY|MINUTELY)", re.I | re.M)
_FOLD_IN_A_LETTER = re.compile(rb"\r?\n[ \t](?=[\x80-\xbf])")  # some fold UTF-8 at any byte

Span = tuple[datetime.datetime, datetime.datetime]


class Calendar:
    def __init__(self, source: str) -> None:
        self._source = re.sub("^webcals?://", "https://", source.strip(), flags=re.I)
        self._read = -float("inf")
        self._busy: list[Span] = []
        self.problem = ""  # of the last reading. The one before then stands

    def is_busy(self, now: datetime.datetime) -> bool:
        if abs(now.timestamp() - self._read) > _FRESH_SECONDS:
            self._read = now.timestamp()
            try:
                self._busy, self.problem = _in_time(self._content(), now), ""
            except TrainerError as error:
                self.problem = str(error)
        return any(start <= now < end for start, end in self._busy)

    def _content(self) -> bytes:
        import httpx2

        try:
            if not re.match("https?://", self._source, re.I):
                return read_bytes(Path(self._source).expanduser(), MAX_BYTES)
            content, deadline = bytearray(), time.monotonic() + 30
            with httpx2.stream("GET", self._source, follow_redirects=True, timeout=10) as response:
                if not response.is_success:
                    raise _unreadable(f"its server said HTTP {response.status_code}")
                for piece in response.iter_bytes():
                    content += piece
                    if len(content) > MAX_BYTES or time.monotonic() > deadline:
                        raise _unreadable("it is over 32 MiB, or takes over 30 s")
            return bytes(content)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:  # the URL is a secret
            raise _unreadable(type(error).__name__) from None
        except TextError as error:
            raise _unreadable(f"it {error}") from error
        except OSError as error:
            raise _unreadable(str(error)) from error


def busy_spans(content: bytes, now: datetime.datetime) -> list[Span]:
    """Within a day of `now`, which has the user's time zone."""
    import icalendar
    import recurring_ical_events

    try:
        if _TOO_OFTEN.search(text := decode(_FOLD_IN_A_LETTER.sub(b"", content))):
            raise ValueError("an event recurs more often than hourly")
        lines = text.lstrip().encode().splitlines()
        calendar = icalendar.Calendar.from_ical(b"\n".join(map(bytes.rstrip, lines)))
        day = datetime.timedelta(days=1)
        events = recurring_ical_events.of(calendar).between(now - day, now + day)
        spans = [(event, event.start, event.end) for event in events]
        _check_zones(calendar, {event.get("UID") for event in events})
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, OSError) as error:
        raise _unreadable(f"it is no ICS file ({str(error)[:100]})") from error
    return [
        (_moment(start, now), _moment(end, now))
        for event, start, end in spans
        # Birthdays and holidays take whole days, and seldom say that they leave them free.
        for usual in ["OPAQUE" if isinstance(start, datetime.datetime) else "TRANSPARENT"]
        if str(event.get("TRANSP", usual)).strip().upper() == "OPAQUE"
        if str(event.get("STATUS")).strip().upper() != "CANCELLED"
    ]


def _check_zones(calendar: Any, due: set[object]) -> None:
    """An event in a zone that is unknown would pass for one in the user's own."""
    for start in (event["DTSTART"] for event in calendar.events if event.get("UID") in due):
        if (zone := start.params.get("TZID")) and getattr(start.dt, "tzinfo", True) is None:
            raise _unreadable(f"the time zone {str(zone)[:60]!r} is unknown")


def _in_time(content: bytes, now: datetime.datetime) -> list[Span]:
    """In a process that can be ended, as anyone can send an invitation whose rule has no end."""
    command, given = [sys.executable, "-P", "-m", __name__], pickle.dumps((content, now))
    try:
        ended = subprocess.run(command, input=given, capture_output=True, timeout=_READING_SECONDS)
    except subprocess.TimeoutExpired:
        raise _unreadable(f"its events take over {_READING_SECONDS} s to work out") from None
    if ended.returncode:
        raise TrainerError(ended.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return list(pickle.loads(ended.stdout))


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
