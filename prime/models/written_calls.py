"""Tool calls that arrive as text, as when a server lacks the parser for its model's format."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from prime.core.events import Json

OPENINGS = (
    "<tool_call>",
    "<function=",
    "<function_calls>",
    "<invoke name=",
    "<minimax:tool_call>",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    "<|tool_call",
    "<\uff5ctool\u2581call",
    "<\uff5cDSML\uff5c",
)
_OPENING = "|".join(map(re.escape, OPENINGS))
# Code is matched only so that what it quotes is passed over.
_START = re.compile(
    rf"^[ \t]*(`{{3,}}|~{{3,}})(?s:.*?)(?:^[ \t]*\1|\Z)|`[^`\n]*`|({_OPENING})", re.M
)
_WRAPPERS = re.compile(
    r"(?:\s|</?(?:tool_call|function_calls|minimax:tool_call)>|\[TOOL_CALLS]|<\|python_tag\|>)*+"
)
# Each form has the tool's name and its parameters, and then a pattern for one of those.
_TAGGED = [
    (  # Qwen3.5 and Qwen3-Coder
        re.compile(r"<function=([\w.-]+)>(.*?)</function>", re.S),
        re.compile(r"\s*<parameter=([\w.-]+)>\n?(.*?)\n?</parameter>\s*", re.S),
    ),
    (  # MiniMax
        re.compile(r'<invoke name="([\w.-]+)">(.*?)</invoke>', re.S),
        re.compile(r'\s*<parameter name="([\w.-]+)">(.*?)</parameter>\s*', re.S),
    ),
    (  # GLM
        re.compile(r"([\w.-]+)\s*(<arg_key>.*?)(?=</tool_call>)", re.S),
        re.compile(r"\s*<arg_key>([\w.-]+)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*", re.S),
    ),
]
_MISTRALS_NAME = re.compile(r"([\w.-]+)(?:\[ARGS])?(?=\{)")
_WHOLE_JSON = re.compile(r'\s*(?:```(?:json)?\s*)?(\{\s*"name".*\})\s*(?:```\s*)?', re.S)

Call = tuple[str, Json]  # the tool's name and the arguments


@dataclass(frozen=True)
class Written:
    """A reply's text, split where its calls begin."""

    prose: str
    rest: str
    calls: list[Call]  # none if the rest is anything but whole calls


def written_calls(text: str, tools: list[Json]) -> Written | None:
    """Find the calls that end a reply. Returns None if it makes no attempt at one."""
    functions = [tool.get("function") or {} for tool in tools]
    schemas = {each.get("name"): each.get("parameters") or {} for each in functions}
    if whole := _WHOLE_JSON.fullmatch(text):
        calls = _read(whole[1], schemas)
        return Written("", text, calls) if calls and calls[0][0] in schemas else None
    for found in _START.finditer(text):
        if found[2]:
            prose, rest = text[: found.start()], text[found.start() :]
            calls = _read(rest, schemas)
            # Within a sentence, a tag that leads nowhere is only mentioned.
            is_attempt = calls or not prose.rpartition("\n")[2].strip()
            return Written(prose.rstrip(), rest, calls) if is_attempt else None
    return None


def _read(text: str, schemas: dict[object, Json]) -> list[Call]:
    calls: list[Call] = []
    try:
        at = _past_wrappers(text, 0)
        while at < len(text):
            found, at = _tagged(text, at, schemas) or _in_json(text, at)
            calls += found
            at = _past_wrappers(text, at)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return []
    return calls


def _past_wrappers(text: str, at: int) -> int:
    found = _WRAPPERS.match(text, at)
    return found.end() if found else at


def _tagged(text: str, at: int, schemas: dict[object, Json]) -> tuple[list[Call], int] | None:
    for call, parameter in _TAGGED:
        if found := call.match(text, at):
            name, body = found.groups()
            if body.lstrip().startswith("{"):  # as Llama writes it
                return [(name, dict(json.loads(body, strict=False)))], found.end()
            kinds = schemas.get(name, {}).get("properties") or {}
            pairs = _parameters(parameter, body.strip())
            return [(name, {k: _typed(v, kinds.get(k)) for k, v in pairs})], found.end()
    return None


def _parameters(pattern: re.Pattern[str], body: str) -> Iterator[tuple[str, str]]:
    at = 0
    while at < len(body):
        if not (found := pattern.match(body, at)):
            raise ValueError("a parameter is not closed")
        yield found[1], found[2]
        at = found.end()


def _typed(text: str, schema: Json | None) -> object:
    """Read a value, which these forms write bare if it is a string, and else as JSON."""
    if schema and '"string"' not in json.dumps(schema.get("type", schema)):
        with contextlib.suppress(ValueError):
            return json.loads(text.lower() if text in ("True", "False") else text)
    return text


def _in_json(text: str, at: int) -> tuple[list[Call], int]:
    named = _MISTRALS_NAME.match(text, at)
    value, end = json.JSONDecoder(strict=False).raw_decode(text, named.end() if named else at)
    if named:
        return [(named[1], dict(value))], end
    calls = []
    for each in value if isinstance(value, list) else [value]:
        arguments = each.get("arguments", each.get("parameters", {}))
        is_encoded = isinstance(arguments, str)
        calls.append((str(each["name"]), dict(json.loads(arguments) if is_encoded else arguments)))
    return calls, end
