"""Convert the result of an MCP tool to the form in which a cell gets it."""

import contextlib
import json
from typing import Any

from prime.core.errors import PrimeError
from prime.core.events import Json

MAX_CHARACTERS = 50_000_000


def answer_of(result: Any) -> tuple[Json, list[Json]]:
    """Return the result's value with any text that adds to it, and its binary parts as files."""
    parts = [getattr(part, "resource", part) for part in result.content]
    files = [
        {"kind": part.mime_type or "", "name": str(getattr(part, "uri", "")), "content": content}
        for part in parts
        if (content := getattr(part, "data", None) or getattr(part, "blob", None))
    ]
    texts = [
        _text(part) for part in parts if not hasattr(part, "data") and not hasattr(part, "blob")
    ]
    if sum(map(len, [*texts, *(file["content"] for file in files)])) > MAX_CHARACTERS:
        raise PrimeError(f"Its answer is over {MAX_CHARACTERS:,} characters. Ask for less.")
    if (value := result.structured_content) is None:
        return {"value": _parsed("\n".join(texts)), "text": ""}, files
    if value.keys() == {"result"}:  # as Python's SDK wraps plain ones
        value = value["result"]
    # Most servers repeat the value as text: whole, or each of its parts.
    items = []
    if isinstance(value, dict):
        items = list(value.values())
    elif isinstance(value, list):
        items = value
    known = {_canonical(each) for each in (result.structured_content, value, *items)}
    extra = [text for text in texts if _canonical(text) not in known]
    return {"value": _parsed(value), "text": "\n".join(extra)}, files


def _text(part: Any) -> str:
    if hasattr(part, "text"):
        return str(part.text)
    about = f": {part.description}" if part.description else ""
    return f"[A link to {part.name}, at {part.uri}{about}]"


def _parsed(value: Any) -> Any:
    """Decode a string that holds a JSON object or array, and return anything else as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _canonical(value: Any) -> str:
    """Return a text that is the same for a value and for its JSON, to compare the two."""
    value = _parsed(value)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)
