"""The routes of Prime's own sessions."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import StreamingResponse

from prime.app import diffs
from prime.app.export import json_line
from prime.app.log_reader import SessionView
from prime.core import events as e
from prime.core.errors import Forbidden, Missing
from prime.server.request_guard import Person, token_in
from prime.server.schemas import (
    ACCEPTED,
    DONE,
    Decision,
    Feedback,
    Message,
    NewMode,
    NewSession,
    Text,
    encoded,
    gives,
)
from prime.server.service import Service
from prime.server.session_pool import SessionPool
from prime.store.file_contents import FileContents
from prime.store.inbox import check_message
from prime.store.store import AgentInfo, SessionInfo

PAGE = 1000  # events
_POLL_SECONDS, _PING_SECONDS = 0.25, 15
_LAST = 2**31 - 1
Number = Annotated[int, Query(ge=0, le=_LAST)]


def routes(service: Service) -> APIRouter:
    router, store = APIRouter(prefix="/v1/sessions", tags=["sessions"]), service.store

    @router.post("", **gives(SessionInfo, 201))
    async def start(person: Person, new: NewSession) -> Response:
        """Make a session, and with a task set it to work."""
        if new.task is not None:
            check_message(new.task)
        session = service.create(person, new.options(), cwd=new.cwd, audience=new.audience)
        if new.task is not None:
            await send(person, session, Message(text=new.task))
        return encoded(service.controls.info(session), 201)

    @router.get("", **gives(list[SessionInfo]))
    def sessions(
        person: Person, limit: Annotated[int, Query(ge=1, le=10_000)] = 100, proxied: bool = False
    ) -> Response:
        """The most recent first. With `proxied`, other agents' conversations."""
        return encoded(
            store.latest(
                None, limit, "proxied" if proxied else "own", service.visible_audiences(person)
            )
        )

    @router.get("/{session}", **gives(SessionInfo))
    def info(person: Person, session: str) -> Response:
        return encoded(service.reach(person, session))

    @router.delete("/{session}", **DONE)
    def remove(person: Person, session: str) -> None:
        """In a team, with its workspace and its apps."""
        info = service.reach(person, session)
        if not service.may_manage(person, info.owner, info.audience):
            raise Forbidden(f"Only {info.owner} can remove this session.")
        service.remove(info.id)
        service.did(person, "remove", info.id)

    @router.get("/{session}/agents", **gives(list[AgentInfo]))
    def agents(person: Person, session: str) -> Response:
        """The session and its subagents, each of which has a log of its own."""
        return encoded(store.family(service.reach(person, session).id))

    @router.post("/{session}/messages", **ACCEPTED)
    async def send(person: Person, session: str, message: Message) -> None:
        """Begin a turn, or steer the one that runs."""
        session = service.reach(person, session).id
        more: dict[str, Any] = {
            "queue": message.queue,
            "pictures": message.pictures,
            "typed": message.typed,
        }
        await service.post(
            person, session, "message", lambda: service.controls.send(session, message.text, **more)
        )

    @router.get("/{session}/events", **gives(e.Event | e.Live, media="text/event-stream"))
    def events(
        person: Person,
        request: Request,
        session: str,
        after: Number = 0,
        last_event_id: Annotated[int | None, Header(ge=0, le=_LAST)] = None,
    ) -> Response:
        """Follow the log. An event's id is its number. Deltas have none, and are not replayed."""
        session = service.reach(person, session).id

        def read(after: int, until: int | None) -> list[e.Record] | None:
            """None once they may follow it no longer."""
            with contextlib.suppress(Missing):
                if person in map(service.identify, token_in(request.headers)):
                    return store.read(
                        service.reach(person, session).id, after=after, until=until, limit=PAGE
                    )
            return None

        stream = _follow(service.pool, session, read, last_event_id or after)
        headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
        return StreamingResponse(stream, headers=headers, media_type="text/event-stream")

    @router.get("/{session}/log", **gives(list[e.Event]))
    def log(
        person: Person,
        session: str,
        kind: Annotated[list[str], Query(default_factory=list, max_length=100)],
        after: Number = 0,
        until: Number = _LAST,
        limit: Annotated[int, Query(ge=-PAGE, le=PAGE)] = PAGE,
    ) -> Response:
        """A page of events, each with `session`, `number` and `time`. Below 0, the last."""
        session = service.reach(person, session).id
        records = store.read(session, *kind, after=after, until=until, limit=limit)
        return Response(f"[{','.join(map(json_line, records))}]", media_type="application/json")

    @router.get("/{session}/overview", **gives(SessionView))
    def overview(person: Person, session: str) -> Response:
        """What a screen shows beside the log, of a session or a subagent."""
        agent = service.reach(person, session).id
        root = service.controls.info(store.lineage(agent)[0])
        settings = service.settings_in(root)
        shown = {"model": settings.model, "mode": settings.mode, "sandbox": settings.sandbox}
        seen = service.controls.read.overview(root.id, agent)
        variant = service.archive.find(root.variant).name
        return encoded(SessionView(seen, service.controls.requests(root.id), shown, variant))

    @router.get("/{session}/diff", **gives(diffs.Diff))
    def diff(
        person: Person, session: str, path: str, before: str | None = None, after: str | None = None
    ) -> Response:
        """Between two versions of a file, as its `saved` events name them."""
        saved = [each.event for each in store.read(service.reach(person, session).id, "saved")]
        versions = (
            x for each in saved if isinstance(each, e.Saved) for x in (each.files, each.replaced)
        )
        if not {before, after} <= {None, *(each.get(path) for each in versions)}:
            raise Missing("The session has no such version of that file.")
        return encoded(diffs.diff(FileContents(service.home.file_copies), path, before, after))

    async def order(
        person: str, session: str, action: str, act: Callable[[str], object], *, wakes: bool = True
    ) -> None:
        session = service.reach(person, session).id
        await service.post(person, session, action, lambda: act(session), wakes=wakes)

    @router.post("/{session}/interrupt", **ACCEPTED)
    async def interrupt(person: Person, session: str) -> None:
        await order(person, session, "interrupt", service.controls.stop, wakes=False)

    @router.post("/{session}/resume", **ACCEPTED)
    async def resume(person: Person, session: str) -> None:
        """Go on with a turn that was cut short."""
        await order(person, session, "resume", service.controls.resume)

    @router.post("/{session}/cells", **ACCEPTED)
    async def cell(person: Person, session: str, code: Text) -> None:
        """Run code in the agent's kernel."""
        await order(person, session, "cell", lambda key: service.controls.run_cell(key, code.text))

    @router.post("/{session}/compact", **ACCEPTED)
    async def compact(person: Person, session: str, focus: Text) -> None:
        await order(
            person, session, "compact", lambda key: service.controls.compact(key, focus.text)
        )

    @router.post("/{session}/mode", **ACCEPTED)
    async def mode(person: Person, session: str, chosen: NewMode) -> None:
        await order(person, session, "mode", lambda key: service.set_mode(key, chosen.mode))

    @router.get("/{session}/requests", **gives(list[e.Requested]))
    def requests(person: Person, session: str) -> Response:
        """What waits for a decision."""
        return encoded(service.controls.requests(service.reach(person, session).id))

    @router.post("/{session}/requests/{request}", **ACCEPTED)
    async def decide(person: Person, session: str, request: str, decision: Decision) -> None:
        said = request, decision.granted, decision.scope, decision.comment
        await order(
            person, session, "decide", lambda key: service.controls.decide(key, *said), wakes=False
        )

    @router.post("/{session}/feedback", **ACCEPTED)
    async def feedback(person: Person, session: str, rating: Feedback) -> None:
        """Rate the work so far, also that of a proxied conversation."""
        await service.rate(person, service.reach(person, session).id, rating.good, rating.comment)

    return router


async def _follow(
    pool: SessionPool,
    session: str,
    read: Callable[[int, int | None], list[e.Record] | None],
    after: int,
) -> AsyncIterator[str]:
    pinged = 0.0
    with pool.following(session) as news:
        heard: e.Record | e.Live | None = None
        while True:
            is_over = pool.closing and not pool.has(session)
            if isinstance(heard, e.Live):
                yield f"data: {msgspec.json.encode(heard).decode()}\n\n"
            else:  # from the log, which has them whichever process runs the session
                while page := await asyncio.to_thread(read, after, heard.number if heard else None):
                    after = page[-1].number
                    yield "".join(f"id: {r.number}\ndata: {json_line(r)}\n\n" for r in page)
                if page is None or (is_over and not heard):
                    return
            if time.monotonic() - pinged >= _PING_SECONDS:
                pinged = time.monotonic()
                yield ":\n\n"
            heard = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    heard = await news.get()
