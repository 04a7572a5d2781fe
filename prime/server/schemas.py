"""This module defines the API's request bodies, and describes its responses for OpenAPI."""

from typing import Any

import msgspec
from fastapi import Response
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, field_validator

from prime.core.events import Json, Mode, Scope
from prime.core.text import well_formed

_REFERENCE = "#/components/schemas/{name}"
ACCEPTED: Json = {"status_code": 202, "response_class": Response}
DONE: Json = {"status_code": 204, "response_class": Response}
SCHEMAS: dict[str, Any] = {}  # of every type that was passed to `returns`


class Body(BaseModel):
    """A request body refuses unknown fields, and repairs text that is not valid Unicode."""

    model_config = ConfigDict(extra="forbid")

    @field_validator("*", mode="before")
    @classmethod
    def _well_formed(cls, value: object) -> object:
        return well_formed(value) if isinstance(value, str) else value


class Message(Body):
    """A message starts a turn, or steers the one that is running."""

    text: str
    queue: bool = Field(default=False, description="Wait for the turn's end, and do not steer it.")
    pictures: list[Base64Bytes] = []
    typed: str | None = Field(
        default=None, description="Your own words, if you did not write `text`."
    )


class Text(Body):
    """The body holds one piece of text."""

    text: str


class NewMode(Body):
    """The body names the mode that a session switches to."""

    mode: Mode


class Options(Body):
    """Limits hold for each turn. The server's own flags and variables outrank them."""

    mode: Mode | None = None
    check: str | None = None
    profile: str | None = None
    max_steps: int | None = None
    max_tokens: int | None = None
    max_cost: float | None = None
    max_time: float | str | None = None

    cwd: str | None = Field(None, description="The workspace. By default, the server's.")
    audience: str | None = Field(None, description="In a team, @group or @everyone.")

    def options(self) -> Json:
        """Return the settings that were given, without the workspace and the audience."""
        return self.model_dump(
            include=set(Options.model_fields) - {"cwd", "audience"}, exclude_none=True
        )


class NewSession(Options):
    """The body describes a session to create."""

    task: str | None = Field(None, description="Its first message.")


class NewSchedule(Options):
    """The body describes a task to run at set times."""

    task: str
    cron: str
    zone: str | None = Field(None, description="By default, the server's.")


class Decision(Body):
    """A decision grants or refuses a request for approval."""

    granted: bool
    scope: Scope = "once"
    comment: str = ""


class Feedback(Body):
    """Feedback rates a session's work so far."""

    good: bool
    comment: str = ""


def returns(kind: Any, status: int = 200, media: str = "application/json") -> Json:
    """Return the decorator arguments for a route whose response is a type that msgspec knows."""
    [schema], named = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
    SCHEMAS.update(named)
    content = {"content": {media: {"schema": schema}}}
    return {"status_code": status, "response_class": Response, "responses": {status: content}}


def json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")
