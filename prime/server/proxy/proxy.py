"""What proxied requests share. However learning fails here, a request goes through."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from prime.agent.spending_limits import SpendingLimit, SpendingMeter
from prime.core.errors import InUse, PrimeError
from prime.core.events import Json
from prime.server import metrics
from prime.server.errors import BudgetExhausted
from prime.server.proxy.conversation import ProxiedConversation
from prime.server.proxy.recorder import LogPosition, ProxyRecorder
from prime.server.proxy.replies import ProxyReply
from prime.server.proxy.upstream import Upstream, Upstreams
from prime.server.service import Service

T = TypeVar("T")

VIA = "x-prime-via"
_PATIENCE_SECONDS = 5  # of a request, with the log and the library
_GATHERING_SECONDS = 10  # so that one start of the learning process serves many turns
_WRITE_SECONDS = 0.1, 1, 5, 0  # after each attempt
_log = logging.getLogger(__name__)


class Proxy:
    def __init__(self, service: Service) -> None:
        self.name, self.upstreams = secrets.token_hex(4), Upstreams(service)
        self._service, self._store, self._recorder = (
            service,
            service.store,
            ProxyRecorder(service.store),
        )
        self._writer = ThreadPoolExecutor(1)
        self._writing: set[asyncio.Task[None]] = set()
        self.learning_worker = service.learning_worker

    @contextlib.asynccontextmanager
    async def admit(
        self, person: str, body: Json, conversation: ProxiedConversation | None
    ) -> AsyncIterator[tuple[Upstream, LogPosition]]:
        def look() -> tuple[Upstream | None, str | None, bool]:
            upstream = self.upstreams.current(person, body.get("model"))
            begins = conversation and not (conversation.answered or conversation.is_side)
            with contextlib.suppress(PrimeError):  # the log's failure is told of below
                corrected = bool(begins and self._service.awaits_lessons(person))
                return upstream, self._service.exhausted(person), corrected
            return upstream, None, False

        upstream, exhausted, corrected = await asyncio.to_thread(look)
        if exhausted:
            raise BudgetExhausted(exhausted)
        upstream = upstream or await self.upstreams.prepare(person, body.get("model"))
        if corrected and upstream.learns:
            await self.learning_worker.outwait(lambda: self._service.awaits_lessons(person))
        place = LogPosition()
        try:
            if conversation and not await _spared(self._find, conversation, upstream, place):
                self._recorder.leave(place)
                place = LogPosition()  # as its thread may still change the other
            with metrics.IN_FLIGHT.track_inprogress():
                yield upstream, place
        finally:
            self._recorder.leave(place)

    def meter(self, person: str) -> SpendingMeter:
        def limits() -> list[SpendingLimit]:
            return self._service.limits(person)

        return SpendingMeter(self._store.reservations, limits, self._service.settings.max_parallel)

    async def record(
        self, conversation: ProxiedConversation | None, place: LogPosition, reply: ProxyReply
    ) -> None:
        """Neither a client that hangs up nor a slow log stops the writing."""
        if reply.completion.finish or reply.completion.size or reply.completion.usage:
            task = asyncio.create_task(self._write(conversation, place, reply))
            self._writing.add(task)
            task.add_done_callback(self._writing.discard)
            await asyncio.wait([task], timeout=_PATIENCE_SECONDS)

    async def close(self) -> None:
        await asyncio.gather(*self._writing)
        await self.upstreams.close()

    def _find(
        self, conversation: ProxiedConversation, upstream: Upstream, place: LogPosition
    ) -> bool:
        self._recorder.find(conversation, upstream, place)
        began = time.perf_counter()
        try:
            self._recorder.recall(conversation, upstream, place)
        except Exception as error:  # noqa: BLE001 - the turn is still recorded
            _failed("Recall", error)
        if place.recalled:
            metrics.RECALL.observe(time.perf_counter() - began)
        return True

    async def _write(
        self, conversation: ProxiedConversation | None, place: LogPosition, reply: ProxyReply
    ) -> None:
        upstream, request, completion = reply.upstream, reply.request, reply.completion
        is_step = (
            request.turn_type == "main" and reply.is_read and (completion.finish or completion.size)
        )

        def write() -> bool:
            spent = upstream.model.spent(request, completion, "side")
            if conversation and is_step:
                corrects = self._recorder.write(conversation, upstream, place, request, completion)
                metrics.STEPS.inc()
            else:
                corrects = False
                self._store.spending.add(place.session, spent, upstream.settings.audience)
            metrics.TOKENS.labels("input").inc(spent.input_tokens)
            metrics.TOKENS.labels("output").inc(spent.output_tokens)
            return corrects

        for pause in _WRITE_SECONDS:
            try:
                corrects = await asyncio.wrap_future(self._writer.submit(write))
            except Exception as error:  # noqa: BLE001 - the client has its reply
                if pause and isinstance(error, InUse):  # as by a rating, for a moment
                    await asyncio.sleep(pause)
                    continue
                _failed("Recording a turn", error)
                if pause and is_step:  # its cost still counts
                    is_step = False
                    continue
            else:
                if conversation and is_step and upstream.learns:
                    self.learning_worker.wake(
                        0 if corrects or conversation.is_done else _GATHERING_SECONDS
                    )
            return


async def _spared(work: Callable[..., T], *arguments: object) -> T | None:
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            return await asyncio.to_thread(work, *arguments)
    except Exception as error:  # noqa: BLE001 - the request goes on without it
        _failed("Reading the log and the library", error)
        return None


def _failed(what: str, error: Exception) -> None:
    metrics.LEARNING_FAILURES.inc()
    expected = isinstance(error, PrimeError | OSError)
    _log.warning(
        "%s failed: %s", what, str(error) or "too slow", exc_info=None if expected else error
    )
