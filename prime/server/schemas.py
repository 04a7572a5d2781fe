"""What the API takes and gives, for its OpenAPI description."""

from typing import Any

import msgspec
from fastapi import Response
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, field_validator

from prime.core.events import Json, Mode, Scope
from prime.core.text import well_formed

_REFERENCE = "#/components/schemas/{name}"
ACCEPTED: Json = {"status_code": 202, "response_class": Response}
DONE: Json = {"status_code": 204, "response_class": Response}
SCHEMAS: dict[str, Any] = {}  # of all that `gives` has named


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @field_validator("*", mode="before")
    @classmethod
    def _well_formed(cls, value: object) -> object:
        return well_formed(value) if isinstance(value, str) else value


class Message(Body):
    text: str
    queue: bool = Field(default=False, description="Wait for the turn's end, and do not steer it.")
    pictures: list[Base64Bytes] = []
    typed: str | None = Field(
        default=None, description="Your own words, if you did not write `text`."
    )


class Text(Body):
    text: str


class NewMode(Body):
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
        return self.model_dump(
            include=set(Options.model_fields) - {"cwd", "audience"}, exclude_none=True
        )


class NewSession(Options):
    task: str | None = Field(None, description="Its first message.")


class NewSchedule(Options):
    task: str
    cron: str
    zone: str | None = Field(None, description="By default, the server's.")


class Decision(Body):
    granted: bool
    scope: Scope = "once"
    comment: str = ""


class Feedback(Body):
    good: bool
    comment: str = ""


def gives(kind: Any, status: int = 200, media: str = "application/json") -> Json:
    """The arguments of a route whose response is of a type that msgspec knows."""
    [schema], named = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
    SCHEMAS.update(named)
    content = {"content": {media: {"schema": schema}}}
    return {"status_code": status, "response_class": Response, "responses": {status: content}}


def encoded(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")
