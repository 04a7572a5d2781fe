"""This module presents the Responses API's tools as plain functions, which other models know."""

import hashlib
from dataclasses import dataclass

from prime.core.events import Json

_LONGEST_NAME = 64
_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True)
class ResponsesTool:
    """This is a tool of the Responses API that the client runs."""

    given: Json  # as the client describes it, with its namespace if it has one

    @property
    def is_custom(self) -> bool:
        """Return whether the tool takes free text instead of JSON."""
        return bool(self.given["type"] == "custom")

    @property
    def names(self) -> Json:
        """Return the fields by which a call names it."""
        return {key: self.given[key] for key in ("name", "namespace") if key in self.given}

    def as_function(self) -> Json:
        grammar = (self.given.get("format") or {}).get("definition")
        description = "\n\n".join(filter(None, [self.given.get("description"), grammar]))
        schema = _TEXT_INPUT if self.is_custom else self.given.get("parameters")
        function: Json = {"name": flat_name(self.given), "description": description}
        function["parameters"] = schema or {"type": "object", "properties": {}}
        return {"type": "function", "function": function}


def all_tools(body: Json) -> list[Json]:
    """Return the request's tools and those that its items add, taken out of their namespaces."""
    added = [tool for item in body["input"] for tool in item.get("tools") or []]
    found: list[Json] = []
    for tool in [*(body.get("tools") or []), *added]:
        within = ({"namespace": tool["name"]} | each for each in tool.get("tools", []))
        found += within if tool["type"] == "namespace" else [tool]
    return found


def offered(body: Json) -> dict[str, ResponsesTool]:
    """Return the tools by their flat names, less those that only OpenAI's servers can run."""
    own = [tool for tool in all_tools(body) if tool["type"] in ("function", "custom")]
    return {flat_name(tool): ResponsesTool(tool) for tool in own}


def flat_name(named: Json) -> str:
    """Return a tool's name joined to its namespace, shortened with a hash if it is too long."""
    space = named.get("namespace") or "functions"
    name: str = named["name"] if space == "functions" else f"{space.rstrip('_')}__{named['name']}"
    if len(name) <= _LONGEST_NAME:
        return name
    return name[: _LONGEST_NAME - 8] + hashlib.sha256(name.encode()).hexdigest()[:8]
