"""What every model offers, and how one can fail."""

import email.utils
import os
import re
import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from prime.core.errors import PrimeError
from prime.core.events import Json, Report

if TYPE_CHECKING:
    from prime.models.hosts import Host
    from prime.models.http import Relay

SMALL_PARAMETERS = 3e9


@dataclass(frozen=True)
class Price:
    """USD per token."""

    input: float
    output: float
    cached: float
    surcharge: float = 0  # for what is written to the cache


@dataclass(frozen=True)
class Profile:
    window: int | None = None
    tools: bool | None = None  # whether it makes native tool calls; None if nobody says
    parameters: float | None = None
    price: Price | None = None
    revision: str = ""  # of its weights
    vision: bool | None = None
    longest_reply: int | None = None  # in tokens

    @property
    def small(self) -> bool:
        return self.parameters is not None and self.parameters < SMALL_PARAMETERS


@dataclass(frozen=True)
class Request:
    messages: list[Json]
    tools: list[Json]
    sampling: Json
    session: str
    turn_type: Literal["main", "side"] = "main"
    wants_ids: bool = False
    # A proxied client's own, which mean something to the provider alone.
    more_fields: Json = field(default_factory=dict)
    more_headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def headers(self) -> dict[str, str]:
        return {**self.more_headers, "X-Session-Id": self.session, "X-Turn-Type": self.turn_type}

    @property
    def body(self) -> Json:
        """As OpenAI's chat completions take it, less the model's name."""
        return {
            "messages": self.messages,
            **({"tools": self.tools} if self.tools else {}),
            **self.sampling,
            "stream": True,
            "stream_options": {"include_usage": True},
        }


class Backend(Protocol):
    @property
    def host(self) -> "Host | None":
        """Once it is connected, and if it can serve adapters."""

    async def connect(self, report: Report) -> Profile:
        """Get ready, and say what the model can do. Asks the model itself nothing."""

    def stream(self, request: Request) -> AsyncGenerator[Json]:
        """Yield chunks in the shape of OpenAI's chat completions."""

    async def relay(self) -> "Relay | None":
        """The way to it for requests that are in its own protocol already."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Refusal:
    """An HTTP error as it came, less any key in it."""

    status: int
    body: str
    headers: Mapping[str, str]


class ModelError(PrimeError):
    """The model cannot be had, and trying again would not help."""

    refusal: Refusal | None = None


class Outage(ModelError):
    """A failure that may pass."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Declined(ModelError):
    """This model or account will not serve the request, though another might."""


class Overflow(ModelError):
    """The request does not fit the model's window."""


class PicturesUnsupported(ModelError):
    """The model has turned out not to see. Its profile now says so."""


class ToolsUnsupported(ModelError):
    """The server takes no native tools."""


_OVERFLOW = re.compile(
    r"context.?(length|window|size)|prompt is too long|input.{0,30}too long|reduce the length of"
    r"|too many (input )?tokens|maximum (model|prompt) length"
    r"|exceeds the maximum number of tokens",
    re.I,
)
_NO_TOOLS = re.compile(
    r"(not|n't) support.{0,20}(tool|function)|(tool|function).{0,30}(not supported|unsupported)"
    r"|no endpoints.{0,30}tool use"
    r"|enable-auto-tool-choice|requires --jinja|(unknown|unrecognized).{0,30}\btools\b",
    re.I,
)
_DECLINED = re.compile(
    r"content.?(policy|filter|management)|usage polic|insufficient_quota|credit balance"
    r"|API usage limits|available credits",
    re.I,
)


_GIVE_A_KEY = (
    "A provider's key goes only to that provider. Put this server's key in a variable, and name "
    "it in the api_key_env setting, as with PRIME_API_KEY_ENV=MY_KEY."
)


def failure(status: int, detail: str, headers: Mapping[str, str], key: str | None) -> ModelError:
    """What an HTTP error means. `key` names the variable whose value was sent."""
    if len(secret := os.environ.get(key or "", "").strip()) >= 8:
        detail = detail.replace(secret, f"${key}")  # the message goes into the log
    error = _meaning(status, detail, headers, key)
    error.refusal = Refusal(status, detail, headers)
    return error


def _meaning(status: int, detail: str, headers: Mapping[str, str], key: str | None) -> ModelError:
    message = f"HTTP {status}: {' '.join(detail.split())[:500].rstrip('.')}"
    if status == 402 or _DECLINED.search(detail):
        return Declined(message)
    if status in (401, 403):
        remedy = f"Check {key}." if key else _GIVE_A_KEY
        return ModelError(f"The key was missing or refused ({message}). {remedy}")
    if status != 429 and _NO_TOOLS.search(detail):
        return ToolsUnsupported(message)
    if status == 413 or (status != 429 and _OVERFLOW.search(detail)):
        return Overflow(message)
    if status in (408, 409, 429) or status >= 500:
        return Outage(message, _retry_after(headers.get("retry-after", "")))
    return ModelError(f"{message}. Check --model and --base-url, and the model's settings.")


def _retry_after(header: str) -> float | None:
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    date = email.utils.parsedate_tz(header)
    return max(email.utils.mktime_tz(date) - time.time(), 0) if date else None
