"""This module is the `Dialect` of OpenAI's chat completions."""

import json
import secrets
import time
from collections.abc import Iterator

from prime.core.events import Json
from prime.models.chunks import Completion, ToolCall
from prime.server.proxy.dialect import ReplyPieces, call_of, plain_content

NAME = "openai"
PATH = "chat/completions"
END = b"data: [DONE]\n\n"
MESSAGES = "messages"
REPLY_LIMITS = ["max_tokens", "max_completion_tokens"]
LAST_EVENTS: list[str] = []

_STRUCTURAL_FIELDS = {
    "model",
    "messages",
    "tools",
    "stream",
    "stream_options",
    "max_completion_tokens",
    "n",
}
_SAMPLING = {"temperature", "top_p", "max_tokens", "stop", "seed", "reasoning_effort", "user"}
_SAMPLING |= {"tool_choice", "parallel_tool_calls", "response_format", "logit_bias", "store"}
_SAMPLING |= {"frequency_penalty", "presence_penalty", "logprobs", "top_logprobs"}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def messages(body: Json) -> Iterator[tuple[int, Json]]:
    for at, message in enumerate(body["messages"]):
        role = {"developer": "system", "function": "tool"}.get(message["role"], message["role"])
        given = {name: value for name, value in message.items() if value is not None}
        yield at, given | {"role": role, "content": plain_content(message.get("content"))}


def tools(body: Json) -> list[Json]:
    return list(body.get("tools") or [])


def sampling(body: Json) -> Json:
    given = body | {"max_tokens": body.get("max_completion_tokens") or body.get("max_tokens")}
    if isinstance(stop := given.get("stop"), str):
        given["stop"] = [stop]
    return {name: value for name, value in given.items() if name in _SAMPLING and value is not None}


def more_fields(body: Json) -> Json:
    return {
        name: value for name, value in body.items() if name not in _STRUCTURAL_FIELDS | _SAMPLING
    }


def chunk(event: Json, usage: Json) -> Json:
    choices = event.get("choices") or []
    if choices and "message" in choices[0]:
        calls = choices[0]["message"].get("tool_calls") or []
        numbered = {"tool_calls": [call | {"index": at} for at, call in enumerate(calls)]}
        ending = choices[0].get("finish_reason") or "stop"
        whole = {"delta": choices[0]["message"] | numbered, "finish_reason": ending}
        return event | {"choices": [choices[0] | whole]}
    return event


def frame(event: Json) -> bytes:
    return f"data: {json.dumps(event)}\n\n".encode()


def error(status: int, message: str, overflow: bool = False) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = "context_length_exceeded" if overflow else None
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def writer(body: Json, completion: Completion) -> "_Writer":
    return _Writer(body, completion)


def wants_usage(body: Json) -> bool:
    options = body.get("stream_options")
    return isinstance(options, dict) and bool(options.get("include_usage"))


class _Writer:
    def __init__(self, body: Json, completion: Completion) -> None:
        self._body = body
        self._completion = completion
        self._pieces = ReplyPieces(completion)
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head |= {"model": body.get("model", ""), "object": "chat.completion.chunk"}
        self._role = {"role": "assistant"}
        self._calls = 0

    def events(self, chunk: Json | None) -> Iterator[Json]:
        for kind, piece in self._pieces.after(chunk):
            if isinstance(piece, ToolCall):
                self._calls += 1
                function = {"name": piece.name, "arguments": ""}
                yield self._call(call_of(piece) | {"function": function})
            elif kind == "arguments":
                yield self._call({"function": {"arguments": piece}})
            else:
                yield self._delta({"content" if kind == "text" else "reasoning_content": piece})
        if chunk is None:
            signed = {k: v for k, v in self._completion.extra.items() if isinstance(v, list)}
            yield self._delta(signed, self._finish())
            if wants_usage(self._body):
                yield self._head | {"choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        completion = self._completion
        calls = {"tool_calls": list(map(call_of, completion.calls))} if completion.calls else {}
        text = completion.text or (None if calls else "")
        message = {"role": "assistant", "content": text, **completion.extra, **calls}
        choice = {"index": 0, "message": message, "finish_reason": self._finish()}
        return self._head | {
            "object": "chat.completion",
            "choices": [choice],
            "usage": self._usage(),
        }

    def _call(self, piece: Json) -> Json:
        return self._delta({"tool_calls": [{**piece, "index": self._calls - 1}]})

    def _delta(self, delta: Json, finish: str | None = None) -> Json:
        delta = self._role | delta
        self._role = {}
        return self._head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    def _finish(self) -> str | None:
        calls = self._completion.calls and self._completion.finish != "length"
        return "tool_calls" if calls else self._completion.finish

    def _usage(self) -> Json:
        usage = self._completion.usage
        counts = {name: usage.get(name, 0) for name in ("prompt_tokens", "completion_tokens")}
        return usage | counts | {"total_tokens": sum(counts.values())}
