"""Redaction removes secrets from what is learned, or sent to a teacher."""

import functools
import os
import re

from prime.core.credentials import KEY_SHAPES, reads_as_a_name
from prime.core.masking import Secrets

MASK = "[secret]"
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?=(?:\s|\\n)+[A-Za-z\d+/])"
    r"(?:(?:\s|\\n)+[A-Za-z\d+/=:,-]{4,}(?<!-----END))+(?:(?:\s|\\n)+-----END [A-Z ]*-----)?"
)
_LABELLED = re.compile(
    r"""(?P<label>(?:(?P<password>pass(?:word|wd|phrase)?|pwd)|secret|token|[ _-]auth"""
    r"""|(?:api|access|private|secret)[ _-]?key)["']?(?P<sign> ?= ?|: ?| is )"""
    r"""|\b(?:Bearer|Basic) )"""
    r"""(?P<quote>["']?)(?P<value>[^\s,;"'`()\[\]{}$<>&]{6,200})(?P=quote)(?![^\s,;"'`&)}])""",
    re.I,
)
_LOGIN = re.compile(r"(://[^/\s:@]{0,200}:)[^/\s@{}$<>\[\]%\"']{1,200}(?=@)")


def redact(text: str, *variables: str | None) -> str:
    """Mask the values of secret variables and of those named, and what has the look of a key."""
    text = _environment(variables, tuple(os.environ.items())).mask(text)
    text = _LABELLED.sub(_labelled, _LOGIN.sub(rf"\1{MASK}", text))
    return KEY_SHAPES.sub(MASK, _PRIVATE_KEY.sub(MASK, text))


@functools.lru_cache(4)
def _environment(variables: tuple[str | None, ...], _environ: object) -> Secrets:
    """Return the environment's secrets. `_environ` is only there to key the cache."""
    return Secrets(None, variables)


def _labelled(found: re.Match[str]) -> str:
    """Mask what follows a label like "password", unless it could be code or an ordinary word."""
    label = found["label"]
    quote = found["quote"]
    value = found["value"]
    is_argument = not quote and "=" in (found["sign"] or "") and not label.isupper()
    is_chosen = found["password"] and not is_argument and any(map(str.isdigit, value))
    is_code = not quote and (
        found.string[found.end() : found.end() + 1] in (",", ")") and value.isidentifier()
    )
    is_template = "%s" in value or "://" in value or "\\" in value
    if is_code or is_template or (reads_as_a_name(value) and not is_chosen):
        return found[0]
    return f"{label}{quote}{MASK}{quote}"
