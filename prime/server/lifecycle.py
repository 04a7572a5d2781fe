"""This module starts the server, and shuts it down in a way that lets work finish."""

import asyncio
import contextlib
import logging
import os
import resource
import secrets
import signal
import socket
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from fastapi import APIRouter

from prime.agent.spending_limits import daily_limits, require_price
from prime.core.api_keys import key_in
from prime.core.errors import PrimeError, UsageError
from prime.core.home import Home
from prime.models.http import LOOPBACK
from prime.server import service_routes, session_routes
from prime.server.app import application
from prime.server.apps import login
from prime.server.apps.gateway import AppGateway
from prime.server.apps.pool import AppPool
from prime.server.proxy import routes
from prime.server.proxy.proxy import Proxy
from prime.server.request_guard import RequestGuard
from prime.server.scheduler import run_schedules
from prime.server.service import Service

_OPEN_FILES = 65_536
_log = logging.getLogger(__name__)


def find_token(home: Home) -> str:
    """Return the server's token. A generated one is saved, so that it outlasts a restart."""
    if token := key_in("PRIME_TOKEN"):
        return token
    home.create()
    home.token_file.touch(0o600)
    if not (token := home.token_file.read_text("utf-8-sig").strip()):
        home.token_file.write_text(token := f"prime-{secrets.token_urlsafe(32)}")
    _log.info("The token is in %s", home.token_file)
    return token


def listen(host: str, port: int) -> socket.socket:
    """Open the listening socket, after raising the limit on open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # each stream takes two
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise UsageError(
            f"Prime cannot listen: {error}. Choose another --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def stop_on_signals(stop: asyncio.Event) -> None:
    """Set `stop` on the first SIGINT or SIGTERM, and exit at once on the second."""

    def on_signal(number: int) -> None:
        if stop.is_set():
            os._exit(128 + number)
        _log.info("Finishing what is in flight. Ctrl+C again ends it at once.")
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)


async def cancel_and_wait(*tasks: asyncio.Task[Any]) -> None:
    """Cancel the tasks, wait for them to end, and log any that had failed."""
    for task in tasks:
        task.cancel()
    for outcome in await asyncio.gather(*tasks, return_exceptions=True):
        if isinstance(outcome, Exception):
            _log.error("A bug in Prime had stopped one of its chores.", exc_info=outcome)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def serve(
    service: Service,
    listener: socket.socket,
    host: str,
    more_routes: Iterable[APIRouter] = (),
    more_background_jobs: Iterable[Callable[[], Coroutine[Any, Any, object]]] = (),
) -> None:
    """Serve until a signal arrives, then let the work in flight finish."""
    url_host = f"[{host}]" if ":" in host else host
    port = listener.getsockname()[1]
    public_host = "localhost" if host in (*LOOPBACK, "0.0.0.0", "::") else url_host
    service.set_public_url(f"http://{public_host}:{port}")
    settings = service.settings
    proxy = Proxy(service)
    passes = login.LoginPasses(service)
    pool = AppPool(service)
    routers = [routes.routes(proxy), session_routes.routes(service), service_routes.routes(service)]
    app = application(service, [*routers, login.routes(service, passes), *more_routes])
    hosts = [host, urlsplit(settings.public_url or "").hostname or host, *settings.serve_hosts]
    config = uvicorn.Config(
        AppGateway(RequestGuard(app, service, hosts, settings.serve_rate), service, passes, pool),
        lifespan="off",
        log_config=None,
        access_log=False,  # a careless client may put its token in a URL
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=round(settings.serve_grace),
    )
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.push_async_callback(service.learning_worker.close)
        cleanup.push_async_callback(proxy.close)
        await _connect(proxy, service)
        stop_on_signals(stop := asyncio.Event())
        server = _Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        serving.add_done_callback(lambda _: stop.set())
        background = [asyncio.create_task(job()) for job in (pool.sweep, *more_background_jobs)]
        scheduler = asyncio.create_task(run_schedules(service))
        cleanup.push_async_callback(cancel_and_wait, *background)
        _log.info("Serving at http://%s:%d", url_host, port)
        if host not in LOOPBACK:
            _log.warning("Other machines can reach it, unencrypted. Put a TLS proxy in front.")
        if settings.learn != "off" and service.store.lessons.backlog():
            service.learning_worker.wake()
        await stop.wait()
        server.should_exit = True
        await cancel_and_wait(scheduler)
        await asyncio.gather(serving, service.pool.close(settings.serve_grace))


async def _connect(proxy: Proxy, service: Service) -> None:
    try:
        upstream = await proxy.upstreams.prepare(service.operator, None)
    except UsageError:
        raise
    except PrimeError as error:
        _log.warning("The model is not there yet. %s", error)
    else:
        require_price(upstream.model, daily_limits(service.store, service.settings))
        _log.info("The model is %s.", upstream.model.name)
