"""This module adapts a request to a model with another protocol, or without tools or pictures."""

import contextlib
import dataclasses
import json
from collections.abc import AsyncGenerator

from prime.agent.prompts import Prompts
from prime.core.events import Json
from prime.core.pictures import pictures_in
from prime.models.base import ModelRequest
from prime.models.model import Model
from prime.server.proxy.dialect import text_of
from prime.server.proxy.held_text import CallReader

_ABOUT_TOOLS = "tool_choice", "parallel_tool_calls"


def chunks(model: Model, request: ModelRequest, prompts: Prompts) -> AsyncGenerator[Json]:
    """Adapt the request to the model, and stream its reply as chat completion chunks."""
    messages = _alternating(_with_one_system(request.messages))
    if model.profile.vision is False:
        messages = [_without_pictures(message, prompts) for message in messages]
    request = dataclasses.replace(request, messages=messages)
    if model.profile.tools is not False:
        return _read(model.chunks(request), CallReader(request))
    offers = bool(request.tools) and request.sampling.get("tool_choice") != "none"
    sampling = {name: each for name, each in request.sampling.items() if name not in _ABOUT_TOOLS}
    messages = _calls_as_text(messages)
    if offers:
        listing = "\n".join(json.dumps(tool.get("function", tool)) for tool in request.tools)
        tool_prompt = {"role": "system", "content": prompts.render("proxy_tools", listing=listing)}
        at = 1 if messages[0]["role"] == "system" else 0
        messages = _with_one_system([*messages[:at], tool_prompt, *messages[at:]])
    plain = dataclasses.replace(request, messages=messages, tools=[], sampling=sampling)
    return _read(model.chunks(plain), CallReader(request, request.sampling.get("stop") or []))


def _with_one_system(messages: list[Json]) -> list[Json]:
    """Merge the leading system messages and give later ones the user's role.

    Chat templates accept a system message only at the start.
    """
    first = next(
        (at for at, each in enumerate(messages) if each["role"] != "system"), len(messages)
    )
    system = "\n\n".join(map(text_of, messages[:first]))
    rest = [
        {name: value for name, value in each.items() if name != "is_error"}
        | ({"role": "user"} if each["role"] == "system" else {})
        for each in messages[first:]
    ]
    return [{"role": "system", "content": system}, *rest] if system else rest


def _without_pictures(message: Json, prompts: Prompts) -> Json:
    if isinstance(message["content"], str):
        return message
    lost = prompts.render("unseen") if pictures_in(message) else "[A file that you cannot read.]"
    return message | {"content": f"{text_of(message)}\n\n{lost}"}


def _calls_as_text(messages: list[Json]) -> list[Json]:
    """Write calls in the form that Qwen and Hermes models are trained on."""
    written: list[Json] = []
    for message in messages:
        role = message["role"]
        content = message["content"]
        if role == "tool":
            role = "user"
            content = f"<tool_response>\n{text_of(message)}\n</tool_response>"
        for function in (call["function"] for call in message.get("tool_calls") or []):
            call = (
                f'{{"name": {json.dumps(function["name"])}, "arguments": {function["arguments"]}}}'
            )
            content = f"{content.rstrip()}\n<tool_call>\n{call}\n</tool_call>".lstrip()
        written.append({"role": role, "content": content})
    return _alternating(written)


def _alternating(messages: list[Json]) -> list[Json]:
    """Join plain texts of one role, as many chat templates insist that the roles take turns."""
    joined: list[Json] = []
    for message in messages:
        pair = [*joined[-1:], message]
        are_plain = all(len(x) == 2 and isinstance(x["content"], str) for x in pair)
        if joined and are_plain and joined[-1]["role"] == message["role"]:
            message = message | {"content": f"{joined.pop()['content']}\n{message['content']}"}
        joined.append(message)
    return joined


async def _read(source: AsyncGenerator[Json], reader: CallReader) -> AsyncGenerator[Json]:
    async with contextlib.aclosing(source):
        async for chunk in source:
            yield reader.read(chunk)
            if reader.has_stopped:
                return
