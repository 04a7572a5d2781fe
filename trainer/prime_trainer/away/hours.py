"""Sleep hours go by the local clock, so that they follow daylight saving time."""

import datetime
import re

from prime_trainer.episodes import TrainerError

_TIME = r"(\d\d?)(?:[:.h](\d\d))? ?(?:([ap])\.?m\.?)?"
_SPAN = re.compile(rf"{_TIME} ?(?:[-\u2013\u2014]|to) ?{_TIME}")
_DAY = 24 * 60

Span = tuple[int, int]  # from a minute of the day up to another


def read_hours(text: str) -> list[Span]:
    """Parse the `train_hours` setting into spans of minutes of the day."""
    if (text := text.strip().lower()) in ("", "none"):
        return []
    spans = [_SPAN.fullmatch(part.strip()) for part in re.split("[,;]", text) if part.strip()]
    try:
        found = [(_minute(*s.groups()[:3]), _minute(*s.groups()[3:])) for s in spans if s]
    except ValueError:
        found = []
    # In 9-5pm, the 9 could be either.
    if len(found) < len(spans) or any(s and bool(s[3]) != bool(s[6]) for s in spans):
        raise TrainerError(
            f'train_hours cannot be {text!r}. Write 23:00-07:00, 11pm-7am or "none".'
        )
    return found


def is_within(spans: list[Span], now: datetime.datetime) -> bool:
    """Return whether `now` is in any span. One that ends where it begins is the whole day."""
    minute = now.hour * 60 + now.minute
    return any((minute - start) % _DAY < ((end - start) % _DAY or _DAY) for start, end in spans)


def _minute(hour: str, minute: str | None, half: str | None) -> int:
    hours = int(hour)
    minutes = int(minute or 0)
    if minutes > 59 or hours * 60 + minutes > _DAY or (half and not 1 <= hours <= 12):
        raise ValueError
    if half:
        hours %= 12
    if half == "p":
        hours += 12
    return hours * 60 + minutes
