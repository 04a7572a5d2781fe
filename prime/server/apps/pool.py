"""This module starts an app when it is visited, and stops it when it has been idle."""

import asyncio
import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import httpx2

from prime.core.errors import PrimeError
from prime.server.service import Service
from prime.sessions.profiles import apply_profile
from prime.sessions.sandboxing import Sandboxing
from prime.sessions.session_policy import SessionPolicy, isolated
from prime.store.apps import App
from prime_kernels.web_app import WebApp

MOST_RUNNING = 32
_IDLE_SECONDS = 900
_SWEEP_SECONDS = 5


@dataclass
class RunningApp:
    """A running app has a sandboxed process, and a transport that connects to it."""

    app: App
    process: WebApp
    transport: httpx2.AsyncHTTPTransport
    visited: float


class AppPool:
    """The pool runs a limited number of apps, stopping the least recently visited to make space."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._running: dict[str, RunningApp] = {}
        self._changing: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def visit(self, app: App) -> RunningApp:
        """Return the running app, starting it first if it has stopped or was published again."""
        async with self._changing[app.id]:
            known = self._running.get(app.id)
            if known and (known.process.has_ended or known.app.updated != app.updated):
                await self._stop(app.id)
            if app.id not in self._running:
                if len(self._running) >= MOST_RUNNING:
                    await self._stop(min(self._running, key=lambda key: self._running[key].visited))
                self._running[app.id] = await self._start(app)
            self._running[app.id].visited = time.monotonic()
            return self._running[app.id]

    async def sweep(self) -> NoReturn:
        """Stop idle and removed apps until cancelled, and then stop them all."""
        try:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                for key, each in list(self._running.items()):
                    with contextlib.suppress(PrimeError):  # the log is down, which /healthz reports
                        idle = time.monotonic() - each.visited > _IDLE_SECONDS
                        if idle or not self._service.store.apps.exists(key):
                            await self._stop(key)
        finally:
            for key in list(self._running):
                await self._stop(key)

    async def _start(self, app: App) -> RunningApp:
        info = self._service.controls.info(app.session)
        settings = self._service.settings_in(info)
        policy = SessionPolicy(is_team=bool(info.audience))
        settings = isolated(apply_profile(policy.restrict(settings, info.id, Path(info.workspace))))
        sandboxing = Sandboxing.find(settings, self._service.home, Path(info.workspace))
        if not sandboxing.confined:
            raise PrimeError(f"An app runs only in a sandbox. {sandboxing.problem}")
        process = WebApp(
            await sandboxing.start(info.id, sandboxing.launch_options("auto"), lambda _: None)
        )
        try:
            await process.start(app.command, app.port)
        except BaseException:
            await process.close()
            raise
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        transport = httpx2.AsyncHTTPTransport(uds=str(process.socket), verify=False, limits=limits)
        return RunningApp(app, process, transport, time.monotonic())

    async def _stop(self, key: str) -> None:
        if running := self._running.pop(key, None):
            await running.transport.aclose()
            await running.process.close()
