"""Prime uses Ollama's own chat API, as its /v1 cannot set the window and silently truncates."""

import asyncio
import hashlib
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from pathlib import Path

from prime.core.adapters import GGUF, Adapter
from prime.core.events import Json, Report
from prime.core.pictures import pictures_in
from prime.models.adapter_servers import HttpAdapterServer
from prime.models.base import ModelError, ModelProfile, ModelRequest
from prime.models.http import Endpoint

DEFAULT_WINDOW = 32_768  # a model's whole window can take more memory than its weights
_OPTIONS = {"temperature": "temperature", "max_tokens": "num_predict"}
_OPTIONS |= {name: name for name in ("top_p", "seed", "stop")}
_UPLOAD_PIECE_BYTES = 4 * 1024**2
_EFFORTS = {"none": False, "minimal": "low", "xhigh": "high"}


class OllamaBackend(HttpAdapterServer):
    """The Ollama backend streams replies, and serves an adapter as a merged model."""

    title = "Ollama"
    merges = True

    def __init__(self, endpoint: Endpoint, name: str, window: int | None) -> None:
        super().__init__(endpoint, name)
        self._window = window
        self._options: Json = {}

    @staticmethod
    async def is_at(endpoint: Endpoint) -> bool:
        """Return whether the server at the endpoint is Ollama."""
        return (await endpoint.describe("/api/version")).keys() == {"version"}

    async def connect(self, report: Report) -> ModelProfile:
        details = await self._endpoint.describe("/api/show", {"model": self._base_name})
        if not details:
            raise ModelError(f"Ollama has no such model. Run `ollama pull {self._base_name}`.")
        self._details = details
        blob = re.search(r"^FROM (.+)", details.get("modelfile", ""), re.M)
        self.gguf = Path(blob[1]) if blob else None
        model_info = details.get("model_info") or {}
        own_window = re.search(r"^num_ctx\s+(\d+)", details.get("parameters", ""), re.M)
        wanted = self._window or (int(own_window[1]) if own_window else DEFAULT_WINDOW)
        trained = model_info.get(f"{model_info.get('general.architecture')}.context_length", wanted)
        self._window = min(wanted, trained)
        self._options = {"num_ctx": self._window}
        if "repeat_penalty" not in details.get("parameters", ""):
            self._options["repeat_penalty"] = 1  # Ollama's default steers code off its own names
        capabilities = details.get("capabilities", [])
        size = model_info.get("general.parameter_count")
        self._can_think = "thinking" in capabilities  # other models refuse the `think` field
        return ModelProfile(
            self._window, "tools" in capabilities, size, vision="vision" in capabilities
        )

    async def adopt(self, adapter: Adapter, folder: Path) -> None:
        """Upload the merged file as a new tag, with the base model's template and parameters."""
        if not await self._endpoint.describe("/api/show", {"model": adapter.served_name}):
            try:
                with (folder / GGUF).open("rb") as file:
                    digest = await asyncio.to_thread(hashlib.file_digest, file, "sha256")
            except OSError as error:
                raise ModelError(f"{error}. Train a new adapter for Ollama.") from error
            blob = f"sha256:{digest.hexdigest()}"
            await self._endpoint.send(f"/api/blobs/{blob}", _pieces(folder / GGUF))
            body = {"model": adapter.served_name, "files": {GGUF: blob}, "stream": False}
            await self._endpoint.send("/api/create", body | _model_settings(self._details))
        self.name = adapter.served_name

    async def forget(self, adapter: Adapter) -> None:
        if await self._endpoint.describe("/api/show", tag := {"model": adapter.served_name}):
            await self._endpoint.send("/api/delete", tag, "DELETE")

    async def rest(self) -> None:
        """Unload the model and Prime's tags. Ollama loads one again at its next request."""
        for loaded in (await self._endpoint.describe("/api/ps")).get("models") or []:
            name = loaded["name"]
            if name in (self._base_name, f"{self._base_name}:latest") or name.startswith("prime-"):
                await self._endpoint.send("/api/generate", {"model": name, "keep_alive": 0})

    async def stream(self, request: ModelRequest) -> AsyncGenerator[Json]:
        options = {_OPTIONS[k]: value for k, value in request.sampling.items() if k in _OPTIONS}
        calls = (call for message in request.messages for call in message.get("tool_calls", []))
        names = {call["id"]: call["function"]["name"] for call in calls}
        body = {
            "model": self.name,
            "messages": [_message(message, names) for message in request.messages],
            "tools": request.tools,
            "options": self._options | options,
            "truncate": False,
            "shift": False,
        }
        if (effort := request.sampling.get("reasoning_effort")) and self._can_think:
            body["think"] = _EFFORTS.get(effort, effort)
        if (form := request.sampling.get("response_format", {})).get("type", "text") != "text":
            body["format"] = form.get("json_schema", {}).get("schema", "json")
        async with self._endpoint.post("/api/chat", body, request) as response:
            # Not aiter_lines: it also splits at separators that JSON strings may hold.
            rest = ""
            async for text in response.aiter_text():
                *lines, rest = (rest + text).split("\n")
                for line in filter(None, lines):
                    yield _chunk(self._endpoint.parse(line))


async def _pieces(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while piece := await asyncio.to_thread(file.read, _UPLOAD_PIECE_BYTES):
            yield piece


def _model_settings(details: Json) -> Json:
    """Return a model's template, system prompt and parameters, as /api/create takes them."""
    found = {name: details[name] for name in ("template", "system") if details.get(name)}
    for name, value in re.findall(r"^(RENDERER|PARSER) (\S+)", details.get("modelfile", ""), re.M):
        found[name.lower()] = value
    pairs = re.findall(r"^(\w+)\s+(.+)", details.get("parameters", ""), re.M)
    stops = [json.loads(value) for name, value in pairs if name == "stop"]
    found["parameters"] = {name: json.loads(value) for name, value in pairs} | {"stop": stops}
    return found


def _message(message: Json, names: Mapping[str, str] = {}) -> Json:
    """Convert a message from OpenAI's form to Ollama's. `names` has the tool of each call id."""
    if name := names.get(message.get("tool_call_id", "")):  # which some templates show
        message = message | {"tool_name": name}
    calls = []
    for call in message.get("tool_calls", []):
        arguments = json.loads(call["function"]["arguments"])
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    if pictures := pictures_in(message):
        text = "\n".join(part["text"] for part in message["content"] if part["type"] == "text")
        message = message | {"content": text, "images": [x.partition(",")[2] for x in pictures]}
    return {**message, "tool_calls": calls, "thinking": message.get("reasoning", "")}


def _chunk(line: Json) -> Json:
    """Convert a line of Ollama's stream to a chunk in OpenAI's form."""
    message = line.get("message", {})
    calls = []
    for call in message.get("tool_calls", []):
        function = {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}
        calls.append({"id": call.get("id"), "function": function})
    delta = {"content": message.get("content"), "reasoning": message.get("thinking")}
    choice = {"delta": {**delta, "tool_calls": calls}, "finish_reason": line.get("done_reason")}
    counts = {"prompt_tokens": "prompt_eval_count", "completion_tokens": "eval_count"}
    usage = {ours: line[theirs] for ours, theirs in counts.items() if theirs in line}
    return {"choices": [choice], "usage": usage}
