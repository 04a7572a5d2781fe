"""Tell from a variable's name and value which parts of it are secret."""

import os
import re
from collections.abc import Iterator

KEY_SHAPES = re.compile(
    r"\b(?:sk|rk|pk|xai|gsk|hf|npm|pypi|glpat|gh[pousr]|github_pat|xox[a-z])[-_]"
    r"(?=[\w-]{0,99}?(?=[a-z]*[A-Z\d])[A-Za-z\d]{16})[\w-]{16,}"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\bAIza[\w-]{35}|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
)
_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL)S?(_|\d|$)"
    r"|(^|_)(PASS|PW|AUTH|AUTHORIZATION|PAT|JWT|SALT|PEPPER|COOKIE|PIN|WEBHOOK)(_|\d|$)|._PWD(_|$)"
)
_PLAIN_NAME = re.compile(
    r"(^|_)(PUBLIC|PUBLISHABLE|SORT|PRIMARY|FOREIGN|PARTITION|CACHE|GIT_CONFIG)_KEY"
    r"|_(ID|NAME|USER|USERNAME|EMAIL|HOST|DOMAIN|PORT|PATH|FILE|DIR|SOCK|TYPE|MODE|METHOD|PROVIDER"
    r"|ALG|ALGORITHM|HEADER|PREFIX|ISSUER|AUDIENCE|SCOPES?|TTL|EXPIRY|EXPIRES_IN|TIMEOUT|LENGTH"
    r"|LIMIT|ROUNDS|REGION|VERSION|ENV|ENABLED|SHA|COMMIT|HASH|DIGEST)$|MAX_\w*TOKENS$"
)
_IN_A_VALUE = re.compile(
    r"://[^/\s:@]*:([^/\s{}]+)@|://([A-Za-z\d]{16,})@"
    r"|(?:password|pwd|token|secret|key|sig)=([^\s&;,(){}\"']+)(?![^\s&;])"
    r"|\b(?:Bearer|Basic) (\S+)",
    re.I,
)
_SETTING = re.compile(r"true|false|yes|no|on|off|none|null|\d{1,3}|\$\{?\w+\}?|\[secret\b.*", re.I)
_PLACEHOLDER = re.compile(r"your|change|example|placeholder|replace|todo|xxx|<.*>", re.I)
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{20}")
_WORD = r"(?:[A-Z]?[a-z]{1,13}|[A-Z]{1,13})"


def secrets_in(
    name: str, value: str, *, is_known: bool = False, guess: bool = False
) -> Iterator[str]:
    """Yield the secret parts of a value.

    With `is_known` the whole of it is one. With `guess`, a value that looks random is one too,
    whatever its name.
    """
    name, value = name.upper().replace("-", "_").replace(".", "_"), value.strip()
    parts = [next(filter(None, found.groups())) for found in _IN_A_VALUE.finditer(value)]
    parts += KEY_SHAPES.findall(value)
    is_place = ("://" in value and "WEBHOOK" not in name) or _is_path(value)
    is_marked = _SECRET_NAME.search(name) or (guess and " " not in value and _RANDOM.search(value))
    if is_known or (is_marked and not is_place and not _PLAIN_NAME.search(name)):
        parts.append(value)
    return (part for part in parts if part and not _SETTING.fullmatch(part))


def is_distinctive(secret: str) -> bool:
    """Say whether text that equals the secret is the secret, and not a word that it also is."""
    if re.fullmatch(rf"{_WORD}(?:[-_. ]{_WORD})*", secret):
        return len(secret) >= 14 and not _PLACEHOLDER.search(secret)
    return len(secret) >= (10 if secret.isdigit() else 6) and not re.fullmatch(r"<.*>", secret)


def reads_as_a_name(text: str) -> bool:
    """Say whether it could be a name in code, or words, such as `next_page2` or `self.apiKey`."""
    pieces = re.split(r"[-_./ ]+|(?<=[a-z])(?=[A-Z][a-z])", text)
    return all(re.fullmatch(rf"{_WORD}?\d{{0,3}}", piece) for piece in pieces)


def _is_path(value: str) -> bool:
    is_like_one = re.fullmatch(r"(~|\.{1,2})?(/[\w.@ -]+)+/?", value)
    return bool(is_like_one) and (not _RANDOM.search(value) or os.path.exists(value))
