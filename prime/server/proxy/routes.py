"""These routes offer OpenAI's and Anthropic's APIs."""

import json
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from prime.core.errors import UsageError
from prime.core.events import Json
from prime.core.text import well_formed
from prime.models import base
from prime.models.model import estimate
from prime.server.proxy import anthropic, openai, responses
from prime.server.proxy.conversation import has_done_header
from prime.server.proxy.dialect import Dialect, own_headers
from prime.server.proxy.exchange import Exchange
from prime.server.proxy.proxy import VIA, Proxy
from prime.server.request_guard import Person

MAX_MESSAGES = 100_000
MAX_NESTING = 200
_OPEN_BODY: Json = {
    "requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}
}


def routes(proxy: Proxy) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["model"])

    async def exchange(dialect: Dialect, request: Request) -> Response:
        if proxy.name in request.headers.get(VIA, ""):
            raise UsageError("Prime's model is Prime itself. Unset *_BASE_URL where it runs.")
        body = _parse_body(
            await request.body(), dialect, may_be_empty=has_done_header(request.headers)
        )
        if not body:
            proxy.learning_worker.wake()
            return Response(status_code=204)
        return Exchange(proxy, dialect, body, request.headers, request.state.person)

    @router.post("/chat/completions", openapi_extra=_OPEN_BODY)
    async def chat_completions(request: Request) -> Response:
        """OpenAI's. X-Session-Id, X-Turn-Type and X-Session-Done are optional headers."""
        return await exchange(openai, request)

    @router.post("/responses", openapi_extra=_OPEN_BODY)
    async def create_response(request: Request) -> Response:
        """OpenAI's Responses API, with the same headers."""
        return await exchange(responses, request)

    @router.post("/messages", openapi_extra=_OPEN_BODY)
    async def messages(request: Request) -> Response:
        """Anthropic's, with the same headers."""
        return await exchange(anthropic, request)

    @router.post("/messages/count_tokens", openapi_extra=_OPEN_BODY)
    async def count_tokens(request: Request, person: Person) -> dict[str, Any]:
        """Anthropic's own count for its models, and for others an estimate."""
        body = _parse_body(await request.body(), anthropic)
        relay = await (await proxy.upstreams.prepare(person, body.get("model"))).model.relay()
        if relay and relay.endpoint.protocol == anthropic.NAME:
            given = own_headers(anthropic, request.headers)
            side = base.ModelRequest([], [], {}, proxy.name, "side", more_headers=given)
            named = body | {"model": relay.name}
            async with relay.endpoint.post("messages/count_tokens", named, side) as response:
                return relay.endpoint.parse((await response.aread()).decode())
        try:
            given_messages = [message for _, message in anthropic.messages(body)]
            return {
                "input_tokens": estimate(
                    base.ModelRequest(given_messages, anthropic.tools(body), {}, "")
                )
            }
        except (TypeError, AttributeError, LookupError) as error:
            raise UsageError(f"The messages are of the wrong shape, at {error}.") from error

    @router.get("/models")
    async def models(person: Person) -> dict[str, Any]:
        """In a shape that both SDKs read."""
        entry = await model(person, "")
        ends = {"first_id": entry["id"], "last_id": entry["id"], "has_more": False}
        return {"object": "list", "data": [entry], **ends}

    @router.get("/models/{name:path}")
    async def model(person: Person, name: str) -> dict[str, Any]:
        served = (await proxy.upstreams.prepare(person, name)).model
        return {
            "id": served.name,
            "display_name": served.name,
            "object": "model",
            "type": "model",
            "owned_by": "prime",
            "created": 0,
            "created_at": "1970-01-01T00:00:00Z",
            "context_length": served.profile.window,
            "adapter": served.adapter and served.adapter.id,
        }

    return router


def _parse_body(raw: bytes, dialect: Dialect, *, may_be_empty: bool = False) -> Json:
    """Parse a request's body, and check the number of its messages and how deep it nests."""
    try:
        try:
            body = msgspec.json.decode(raw)
        except msgspec.DecodeError:  # JavaScript cuts text between the halves of an emoji
            body = msgspec.json.decode(well_formed(json.dumps(json.loads(raw), ensure_ascii=False)))
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"The body cannot be read as JSON: {error}.") from error
    given_messages = body.get(dialect.MESSAGES) if isinstance(body, dict) else None
    if dialect is responses and given_messages and isinstance(given_messages, str):
        given_messages = body[dialect.MESSAGES] = [{"role": "user", "content": given_messages}]
    if may_be_empty and not given_messages:
        return {}
    if not (isinstance(given_messages, list) and 0 < len(given_messages) <= MAX_MESSAGES):
        raise UsageError(f"The body needs `{dialect.MESSAGES}`: a list of 1 to {MAX_MESSAGES:,}.")
    level = [body]
    for _ in range(MAX_NESTING):
        inner = (x for each in level for x in (each.values() if isinstance(each, dict) else each))
        if not (level := [each for each in inner if isinstance(each, dict | list)]):
            return dict(body)
    raise UsageError(f"The body is nested more than {MAX_NESTING} deep.")
