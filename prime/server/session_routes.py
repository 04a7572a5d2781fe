"""These routes start, steer and follow Prime's own sessions."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated

import msgspec
from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import StreamingResponse

from prime.app import diffs
from prime.app.export import json_line
from prime.app.log_reader import Glance
from prime.core import events as e
from prime.core.errors import Forbidden, Missing
from prime.server.request_guard import Person, tokens_in
from prime.server.schemas import (
    ACCEPTED,
    DONE,
    Decision,
    Feedback,
    Message,
    NewMode,
    NewSession,
    Text,
    json_response,
    returns,
)
from prime.server.service import Service
from prime.server.session_pool import SessionPool
from prime.store.file_contents import FileContents
from prime.store.inbox import check_message
from prime.store.store import AgentInfo, SessionInfo

PAGE = 1000  # events
_POLL_SECONDS = 0.25
_PING_SECONDS = 15
_MAX_EVENT_NUMBER = 2**31 - 1
Number = Annotated[int, Query(ge=0, le=_MAX_EVENT_NUMBER)]


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1/sessions", tags=["sessions"])
    store = service.store

    @router.post("", **returns(SessionInfo, 201))
    async def start(person: Person, new: NewSession) -> Response:
        """Make a session, and with a task set it to work."""
        if new.task is not None:
            check_message(new.task)
        session = service.create(person, new.options(), cwd=new.cwd, audience=new.audience)
        if new.task is not None:
            await send(person, session, Message(text=new.task))
        return json_response(service.controls.info(session), 201)

    @router.get("", **returns(list[SessionInfo]))
    def sessions(
        person: Person, limit: Annotated[int, Query(ge=1, le=10_000)] = 100, proxied: bool = False
    ) -> Response:
        """The most recent first. With `proxied`, other agents' conversations."""
        return json_response(
            store.latest(
                None, limit, "proxied" if proxied else "own", service.visible_audiences(person)
            )
        )

    @router.get("/{session}", **returns(SessionInfo))
    def info(person: Person, session: str) -> Response:
        return json_response(service.find_session(person, session))

    @router.delete("/{session}", **DONE)
    def remove(person: Person, session: str) -> None:
        """In a team, with its workspace and its apps."""
        info = service.find_session(person, session)
        if not service.may_manage(person, info.owner, info.audience):
            raise Forbidden(f"Only {info.owner} can remove this session.")
        service.remove(info.id)
        service.audit(person, "remove", info.id)

    @router.get("/{session}/agents", **returns(list[AgentInfo]))
    def agents(person: Person, session: str) -> Response:
        """The session and its subagents, each of which has a log of its own."""
        return json_response(store.family(service.find_session(person, session).id))

    @router.post("/{session}/messages", **ACCEPTED)
    async def send(person: Person, session: str, message: Message) -> None:
        """Begin a turn, or steer the one that runs."""
        session = service.find_session(person, session).id

        def post_message() -> None:
            service.controls.send(
                session,
                message.text,
                queue=message.queue,
                pictures=message.pictures,
                typed=message.typed,
            )

        await service.post(person, session, "message", post_message)

    @router.get("/{session}/events", **returns(e.Event | e.Live, media="text/event-stream"))
    def events(
        person: Person,
        request: Request,
        session: str,
        after: Number = 0,
        last_event_id: Annotated[int | None, Header(ge=0, le=_MAX_EVENT_NUMBER)] = None,
    ) -> Response:
        """Follow the log. An event's id is its number. Deltas have none, and are not replayed."""
        session = service.find_session(person, session).id

        def read(after: int, until: int | None) -> list[e.Record] | None:
            """Return a page of events, or None once the person may no longer follow them."""
            with contextlib.suppress(Missing):
                if person in map(service.identify, tokens_in(request.headers)):
                    return store.read(
                        service.find_session(person, session).id,
                        after=after,
                        until=until,
                        limit=PAGE,
                    )
            return None

        stream = _follow(service.pool, session, read, last_event_id or after)
        headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
        return StreamingResponse(stream, headers=headers, media_type="text/event-stream")

    @router.get("/{session}/log", **returns(list[e.Event]))
    def log(
        person: Person,
        session: str,
        kind: Annotated[list[str], Query(default_factory=list, max_length=100)],
        after: Number = 0,
        until: Number = _MAX_EVENT_NUMBER,
        limit: Annotated[int, Query(ge=-PAGE, le=PAGE)] = PAGE,
    ) -> Response:
        """A page of events, each with `session`, `number` and `time`. Below 0, the last."""
        session = service.find_session(person, session).id
        records = store.read(session, *kind, after=after, until=until, limit=limit)
        return Response(f"[{','.join(map(json_line, records))}]", media_type="application/json")

    @router.get("/{session}/overview", **returns(Glance))
    def overview(person: Person, session: str) -> Response:
        """What a screen shows beside the log, of a session or a subagent."""
        agent = service.find_session(person, session).id
        root = service.controls.info(store.lineage(agent)[0])
        settings = service.settings_in(root)
        shown = {"model": settings.model, "mode": settings.mode, "sandbox": settings.sandbox}
        seen = service.controls.read.overview(root.id, agent)
        variant = service.archive.find(root.variant).name
        return json_response(Glance(seen, service.controls.requests(root.id), shown, variant))

    @router.get("/{session}/diff", **returns(diffs.Diff))
    def diff(
        person: Person, session: str, path: str, before: str | None = None, after: str | None = None
    ) -> Response:
        """Between two versions of a file, as its `saved` events name them."""
        saved = [
            each.event for each in store.read(service.find_session(person, session).id, "saved")
        ]
        known: set[str | None] = {None}
        for event in saved:
            if isinstance(event, e.Saved):
                known |= {event.files.get(path), event.replaced.get(path)}
        if not {before, after} <= known:
            raise Missing("The session has no such version of that file.")
        return json_response(
            diffs.diff(FileContents(service.home.file_copies), path, before, after)
        )

    async def post_action(
        person: str, session: str, action: str, act: Callable[[str], object], *, wakes: bool = True
    ) -> None:
        session = service.find_session(person, session).id
        await service.post(person, session, action, lambda: act(session), wakes=wakes)

    @router.post("/{session}/interrupt", **ACCEPTED)
    async def interrupt(person: Person, session: str) -> None:
        await post_action(person, session, "interrupt", service.controls.stop, wakes=False)

    @router.post("/{session}/resume", **ACCEPTED)
    async def resume(person: Person, session: str) -> None:
        """Go on with a turn that was cut short."""
        await post_action(person, session, "resume", service.controls.resume)

    @router.post("/{session}/cells", **ACCEPTED)
    async def cell(person: Person, session: str, code: Text) -> None:
        """Run code in the agent's kernel."""
        await post_action(
            person, session, "cell", lambda key: service.controls.run_cell(key, code.text)
        )

    @router.post("/{session}/compact", **ACCEPTED)
    async def compact(person: Person, session: str, focus: Text) -> None:
        await post_action(
            person, session, "compact", lambda key: service.controls.compact(key, focus.text)
        )

    @router.post("/{session}/mode", **ACCEPTED)
    async def mode(person: Person, session: str, chosen: NewMode) -> None:
        await post_action(person, session, "mode", lambda key: service.set_mode(key, chosen.mode))

    @router.get("/{session}/requests", **returns(list[e.Requested]))
    def requests(person: Person, session: str) -> Response:
        """What waits for a decision."""
        return json_response(service.controls.requests(service.find_session(person, session).id))

    @router.post("/{session}/requests/{request}", **ACCEPTED)
    async def decide(person: Person, session: str, request: str, decision: Decision) -> None:
        def post_decision(key: str) -> None:
            service.controls.decide(
                key, request, decision.granted, decision.scope, decision.comment
            )

        await post_action(person, session, "decide", post_decision, wakes=False)

    @router.post("/{session}/feedback", **ACCEPTED)
    async def feedback(person: Person, session: str, rating: Feedback) -> None:
        """Rate the work so far, also that of a proxied conversation."""
        await service.rate(
            person, service.find_session(person, session).id, rating.good, rating.comment
        )

    return router


async def _follow(
    pool: SessionPool,
    session: str,
    read: Callable[[int, int | None], list[e.Record] | None],
    after: int,
) -> AsyncIterator[str]:
    """Yield a session's events as server-sent events, with pings to keep the stream open."""
    pinged = 0.0
    with pool.following(session) as queue:
        received: e.Record | e.Live | None = None
        while True:
            is_over = pool.closing and not pool.has(session)
            if isinstance(received, e.Live):
                yield f"data: {msgspec.json.encode(received).decode()}\n\n"
            else:  # from the log, which has them whichever process runs the session
                while page := await asyncio.to_thread(
                    read, after, received.number if received else None
                ):
                    after = page[-1].number
                    yield "".join(f"id: {r.number}\ndata: {json_line(r)}\n\n" for r in page)
                if page is None or (is_over and not received):
                    return
            if time.monotonic() - pinged >= _PING_SECONDS:
                pinged = time.monotonic()
                yield ":\n\n"
            received = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    received = await queue.get()
