"""Repair what MCP servers really send, as the SDK refuses a whole message for one odd field."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from prime.core.events import Json

_TEXT_FIELDS = {
    "text": ["text"],
    "image": ["data", "mimeType"],
    "audio": ["data", "mimeType"],
    "resource_link": ["uri", "name"],
}


async def repair(message: Any, send: Callable[[Any], Awaitable[Json]]) -> Json:
    """Send a request, and repair a tool list or a tool's result. This is middleware for the SDK."""
    result = await send(message)
    if message.method == "tools/list":
        tools = [_tool(each) for each in _items(result.get("tools")) if _has_text(each, "name")]
        cursor = result.get("nextCursor")
        return result | {"tools": tools, "nextCursor": None if cursor is None else str(cursor)}
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        structured = result.get("structuredContent")
        if not isinstance(structured, dict | None):  # which only the latest protocol allows
            structured = {"result": structured}
        parts = [_part(each) for each in _items(result.get("content"))]
        return result | {"content": parts, "structuredContent": structured}
    return result


def _tool(tool: Json) -> Json:
    """Return the fields that Prime uses."""
    schema = _object(tool.get("inputSchema"))
    fields = {name: _object(each) for name, each in _object(schema.get("properties")).items()}
    required = [each for each in _items(schema.get("required")) if isinstance(each, str)]
    schema.pop("$schema", None)
    return {
        "name": tool["name"],
        "description": str(tool.get("description") or tool.get("title") or ""),
        "inputSchema": schema | {"type": "object", "properties": fields, "required": required},
        "annotations": {
            "readOnlyHint": _object(tool.get("annotations")).get("readOnlyHint") is True
        },
    }


def _part(part: Any) -> Json:
    """Return a part of an answer. One of an unknown shape becomes text, so that it is not lost."""
    kind = str(_object(part).get("type"))
    resource = _object(part).get("resource")
    if kind in _TEXT_FIELDS and _has_text(part, *_TEXT_FIELDS[kind]):
        return _strings(part)
    if kind == "resource" and any(_has_text(resource, "uri", each) for each in ("text", "blob")):
        return {"type": kind, "resource": _strings(_object(resource))}
    return {"type": "text", "text": part if isinstance(part, str) else json.dumps(part)}


def _strings(fields: Json) -> Json:
    used = "type", "text", "data", "blob", "mimeType", "uri", "name", "description"
    return {name: fields[name] for name in used if isinstance(fields.get(name), str)}


def _has_text(value: Any, *names: str) -> bool:
    return all(isinstance(_object(value).get(name), str) for name in names)


def _object(value: Any) -> Json:
    return dict(value) if isinstance(value, dict) else {}


def _items(value: Any) -> list[Any]:
    """Return the value as a list: empty for None, and with one item for anything but a list."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
