"""This module implements `prime worker`, which runs a team's sessions."""

import asyncio
import contextlib
import logging
from typing import NoReturn

import procrastinate
import psycopg
from procrastinate.jobs import Job

from prime.core.errors import InUse, PrimeError, StoreError
from prime.server.lifecycle import cancel_and_wait, stop_on_signals
from prime.server.scheduler import run_schedules
from prime.store.database import POOLER_SAFE
from prime.store.inbox import Resume
from prime.team.queue import TASK
from prime.team.service import TeamService

ATTEMPTS = 10  # after which a session is taken to be what kills its workers
_IDLE_SECONDS = 1
_RETRY_SECONDS = 2
_RESCUE_LOCK = 774_602  # the id of a PostgreSQL advisory lock
_HEARTBEATS_PER_SILENCE = 5
_FORGET_WORKER_SECONDS = 24 * 3600
_OUTAGES = PrimeError, psycopg.Error, procrastinate.exceptions.ProcrastinateException
_log = logging.getLogger(__name__)


class QueueWorker:
    """The worker runs sessions from the queue, and takes over those of workers that have died."""

    def __init__(self, team: TeamService, jobs: int) -> None:
        self._team = team
        self._store = team.store
        self._jobs = jobs
        self._silence = team.settings.worker_silence
        self._heartbeat_seconds = self._silence / _HEARTBEATS_PER_SILENCE
        self._connector = procrastinate.PsycopgConnector(
            conninfo=team.queue.url, min_size=1, max_size=4, kwargs=dict(POOLER_SAFE)
        )
        self._app = procrastinate.App(connector=self._connector)
        retry = procrastinate.RetryStrategy(max_attempts=2 * ATTEMPTS, wait=_RETRY_SECONDS)
        self._id: int | None = None
        self._active: list[Job] = []
        self._ended: set[int | None] = set()
        self._app.task(name=TASK, pass_context=True, retry=retry)(self._run_job)

    async def run(self) -> None:
        """Work until a signal arrives, then let the running jobs finish."""
        stop_on_signals(stop := asyncio.Event())
        async with self._app.open_async():
            work = asyncio.create_task(self._work())
            work.add_done_callback(lambda _: stop.set())
            background = [
                asyncio.create_task(self._rescue()),
                asyncio.create_task(run_schedules(self._team)),
            ]
            _log.info("Working on up to %d sessions.", self._jobs)
            await stop.wait()
            self._team.pool.closing = True
            await cancel_and_wait(*background)
            work.cancel()  # which lets its jobs finish
            while not (await asyncio.wait([work], timeout=self._heartbeat_seconds))[0]:
                with contextlib.suppress(*_OUTAGES):  # it has stopped its own heartbeat
                    await self._app.job_manager.update_heartbeat(self._id or 0)
        await self._team.learning_worker.close()
        if not work.cancelled():
            work.result()

    async def _work(self) -> None:
        """Run Procrastinate's worker, and restart it whenever it loses the database."""
        while not self._team.pool.closing:
            with contextlib.suppress(*_OUTAGES):
                await self._app.run_worker_async(
                    concurrency=self._jobs,
                    install_signal_handlers=False,
                    delete_jobs="always",
                    fetch_job_polling_interval=1,
                    update_heartbeat_interval=self._heartbeat_seconds,
                    stalled_worker_timeout=_FORGET_WORKER_SECONDS,
                    shutdown_graceful_timeout=self._team.settings.serve_grace,
                )
            _log.warning("The queue was lost, and is tried again.")
            await asyncio.sleep(_RETRY_SECONDS)

    async def _run_job(self, context: procrastinate.JobContext, session: str) -> None:
        self._id = context.job.worker_id
        self._active.append(job := context.job)
        try:
            while True:
                # Another's lease may lapse, and the database come back.
                with contextlib.suppress(InUse, StoreError):
                    return await self._run(session, job.attempts)
                await asyncio.sleep(_RETRY_SECONDS)
        except asyncio.CancelledError:  # the grace period is over, so another worker continues
            with self._store.transaction():
                if self._store.find(session).status == "interrupted":
                    self._store.post(session, Resume())
                self._team.queue.add(session)
            raise
        finally:
            self._active.remove(job)

    async def _run(self, session: str, attempts: int) -> None:
        store = self._store
        pool = self._team.pool
        if not self._team.controls.is_open_here(session) and store.is_held_here(session):
            store.evict(session)  # it could not be released while the database was down
        if cut_off := store.was_cut_off(session):
            if attempts >= ATTEMPTS:
                pool.give_up(session, f"Its worker died {ATTEMPTS} times. Resume it to retry.")
                return
            store.post(session, Resume())
        if cut_off or store.has_mail(session) or store.is_open(session):
            await pool.run(session, _IDLE_SECONDS)

    async def _unfinished(self) -> list[Job]:
        """Return the jobs that have ended here, but which the database still lists as running."""
        manager = self._app.job_manager
        before = self._ended
        own = await manager.list_jobs_async(status="doing", worker_id=self._id) if self._id else []
        self._ended = {job.id for job in own} - {job.id for job in self._active}
        return [job for job in own if job.id in self._ended & before]

    async def _rescue(self) -> NoReturn:
        """Requeue the jobs of silent workers, and those whose end was not recorded.

        Only one worker does so at a time, or a second would evict whoever has just taken over.
        """
        manager = self._app.job_manager
        while True:
            await asyncio.sleep(self._heartbeat_seconds)
            try:
                async with self._connector.pool.connection() as connection:
                    await connection.execute(
                        "SET LOCAL idle_in_transaction_session_timeout = '30s'"
                    )
                    await connection.execute("SELECT pg_advisory_xact_lock(%s)", [_RESCUE_LOCK])
                    for job in await manager.get_stalled_jobs(
                        seconds_since_heartbeat=self._silence
                    ):
                        _log.warning("The worker of session %s has gone silent.", job.lock)
                        self._store.evict(str(job.lock))
                        await manager.retry_job(job)
                    for job in await self._unfinished():
                        await manager.retry_job(job)
            except _OUTAGES as error:
                _log.warning("The queue cannot be looked after: %s", error)
