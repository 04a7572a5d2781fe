"""This module parses tool calls that arrive as text, as when a server lacks the right parser."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from prime.core.events import Json

_TAGS = (
    "tool_call",
    "tool_calls",
    "function_call",
    "function_calls",
    "TOOLCALL",
    "minimax:tool_call",
    "seed:tool_call",
)
OPENINGS = (
    *(f"<{tag}>" for tag in _TAGS),
    "<function=",
    "<invoke name=",
    "<|channel|>commentary to=",
    "functools[{",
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
    rf"(?:\s|</?(?:{'|'.join(_TAGS)})>|\[TOOL_CALLS]|<\|(?:python_tag|call)\|>|functools(?=\[))*+"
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
# Mistral and gpt-oss write the tool's name before the JSON of its arguments.
_NAME_BEFORE_JSON = re.compile(
    r"(?:<\|channel\|>commentary to=(?:functions\.)?)?([\w.-]+)"
    r"(?:(?:\[CALL_ID]\w+)?\[ARGS]|\s*(?:<\|constrain\|>)?(?:json)?<\|message\|>)?(?=\{)"
)
_FIRST_KEYS = '"name"', '"arguments"', '"parameters"', '"type":"function"'
_FENCES = "```json", "```tool_call", "```", ""
# These are how a reply that is nothing but calls in JSON can begin, less any white space.
_JSON_STARTS = tuple(
    f"{fence}{bracket}{key}" for fence in _FENCES for bracket in ("{", "[{") for key in _FIRST_KEYS
)
_START_CHARACTERS = 200
_MOST_MENTIONS = 20  # of a tag within a sentence, as each costs a pass over the reply

Call = tuple[str, Json]  # the tool's name and the arguments


@dataclass(frozen=True)
class WrittenCalls:
    """This holds a reply's text, split where its calls begin, and those calls."""

    prose: str
    rest: str
    calls: list[Call]  # none if the rest is anything but whole calls


def written_calls(text: str, tools: list[Json]) -> WrittenCalls | None:
    """Find the calls that end a reply. Return None if it makes no attempt at one."""
    functions = [tool.get("function") or {} for tool in tools]
    schemas = {each.get("name"): each.get("parameters") or {} for each in functions}
    if _squeezed_start(text).startswith(_JSON_STARTS):
        fence = next(each for each in _FENCES if text.lstrip().startswith(each))
        calls = _parse_calls(text.strip().removeprefix(fence).removesuffix("```"), schemas)
        if calls:
            return WrittenCalls("", text, calls) if calls[0][0] in schemas else None
        broken = (f'{{"name":"{name}","arguments"' for name in schemas)
        if _squeezed_start(text).startswith(tuple(broken)):
            return WrittenCalls("", text, [])
    mentions = 0
    for found in _START.finditer(text):
        if found[2]:
            prose = text[: found.start()]
            rest = text[found.start() :]
            calls = _parse_calls(rest, schemas)
            # Within a sentence, a tag that leads nowhere is only mentioned.
            if calls or not prose.rpartition("\n")[2].strip():
                return WrittenCalls(prose.rstrip(), rest, calls)
            mentions += 1
            if mentions == _MOST_MENTIONS:
                break
    return None


def may_be_json_call(start: str) -> bool:
    """Return whether a reply that begins so may turn out to be nothing but calls in JSON."""
    squeezed = _squeezed_start(start)
    return squeezed.startswith(_JSON_STARTS) or any(x.startswith(squeezed) for x in _JSON_STARTS)


def _squeezed_start(text: str) -> str:
    return "".join(text.lstrip()[:_START_CHARACTERS].split())


def _parse_calls(text: str, schemas: dict[object, Json]) -> list[Call]:
    """Parse text that consists only of calls. Return none if any part is something else."""
    calls: list[Call] = []
    try:
        at = _past_wrappers(text, 0)
        while at < len(text):
            found, at = _parse_tagged(text, at, schemas) or _parse_json(text, at)
            calls += found
            at = _past_wrappers(text, at)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return []
    return calls


def _past_wrappers(text: str, at: int) -> int:
    found = _WRAPPERS.match(text, at)
    return found.end() if found else at


def _parse_tagged(text: str, at: int, schemas: dict[object, Json]) -> tuple[list[Call], int] | None:
    """Parse a call in one of the tagged forms at `at`, and return it with where it ends."""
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


def _parse_json(text: str, at: int) -> tuple[list[Call], int]:
    """Parse the calls written as JSON at `at`, and return them with where they end."""
    named = _NAME_BEFORE_JSON.match(text, at)
    value, end = json.JSONDecoder(strict=False).raw_decode(text, named.end() if named else at)
    if named:
        return [(named[1], dict(value))], end
    calls = []
    for each in value if isinstance(value, list) else [value]:
        arguments = each.get("arguments", each.get("parameters", each.get("input")))
        if arguments is None:
            if each.keys() - {"name", "type", "id", "arguments"}:
                raise ValueError("this is data that happens to have a name")
            arguments = {}
        is_encoded = isinstance(arguments, str)
        calls.append((str(each["name"]), dict(json.loads(arguments) if is_encoded else arguments)))
    return calls, end
