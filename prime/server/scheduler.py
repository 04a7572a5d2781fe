"""This module starts each schedule's session when it is due, in only one of the processes."""

import asyncio
import contextlib
import logging
import secrets
from typing import NoReturn

from prime.core.audiences import EVERYONE
from prime.core.errors import PrimeError, UsageError
from prime.server.errors import BudgetExhausted
from prime.server.service import Service
from prime.store.schedules import Schedule

_POLL_SECONDS = 1
_log = logging.getLogger(__name__)


class _AlreadyClaimed(Exception):
    """Another process has started this run."""


async def run_schedules(service: Service) -> NoReturn:
    """Poll for due schedules and start their sessions, until cancelled."""
    while True:
        try:
            for schedule in await asyncio.to_thread(service.store.schedules.due):
                await _start_run(service, schedule)
        except PrimeError as error:
            _log.warning("Schedules wait: %s", error)
        await asyncio.sleep(_POLL_SECONDS)


async def _start_run(service: Service, schedule: Schedule) -> None:
    session = secrets.token_hex(6)
    store = service.store

    def begin() -> None:
        if not store.schedules.take(schedule, session):
            raise _AlreadyClaimed
        cwd = None if schedule.audience else schedule.workspace
        service.create(
            schedule.owner, schedule.options, audience=schedule.audience, session=session, cwd=cwd
        )
        if schedule.audience not in (None, EVERYONE):  # its task may hold what its maker had read
            store.lessons.note_private(session)
        service.controls.send(session, schedule.task, typed="")  # an agent may have written it

    try:
        with contextlib.suppress(_AlreadyClaimed):
            await service.post(schedule.owner, session, "message", begin)
            _log.info("Schedule %s has begun session %s.", schedule.id, session)
    except (UsageError, BudgetExhausted) as error:  # its folder, its owner or their budget has gone
        if store.schedules.take(schedule, schedule.last):
            _log.warning("Schedule %s was passed over: %s", schedule.id, error)
