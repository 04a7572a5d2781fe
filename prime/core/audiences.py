"""An audience is who may see a thing in a team: `ada`, a group like `@data`, or `@everyone`."""

import re

from prime.core.errors import UsageError

EVERYONE = "@everyone"
NAME = r"[a-z0-9][a-z0-9._-]{0,62}"


def person_name(written: str) -> str:
    """Return a person's name in its normal form, or raise if it is not valid."""
    if not re.fullmatch(NAME, name := written.strip().lower()) or f"@{name}" == EVERYONE:
        raise UsageError(f"{written!r} is no name. Use up to 63 letters, digits, dots and hyphens.")
    return name


def group_name(written: str) -> str:
    """Return a group's name in its normal form, with its `@`, or raise if it is not valid."""
    name = written.strip().lower().removeprefix("@")
    return EVERYONE if f"@{name}" == EVERYONE else f"@{person_name(name)}"


def is_group(audience: str) -> bool:
    return audience.startswith("@")
