"""`prime serve` starts the HTTP server, and `prime worker` runs a team's sessions."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from prime.cli import options
from prime.core.errors import UsageError, install
from prime.core.home import Home
from prime_kernels.output import plain

PORT = 7746
_SLACK_TOKENS = "SLACK_BOT_TOKEN", "SLACK_APP_TOKEN"


class _RedactingFormatter(logging.Formatter):
    """This formatter removes secrets and terminal escapes from each log line."""

    def format(self, record: logging.LogRecord) -> str:
        from prime.library.redaction import redact

        return plain(redact(super().format(record)))


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter("%(asctime)s %(message)s", "%F %T"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("procrastinate").setLevel(logging.ERROR)
    logging.getLogger("prime").setLevel(logging.INFO)


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=PORT,
    metavar="N",
    help=f"Default: {PORT}. With 0, any that is free.",
)
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Default: 127.0.0.1.")
@options.cwd
@options.for_servers
def serve(port: int, host: str, cwd: str | None, **settings: Any) -> None:
    """Be the model of other agents, which then learn; and offer Prime over HTTP.

    The token is PRIME_TOKEN, or else one that is generated and kept in Prime's home.
    With PRIME_DATABASE_URL on PostgreSQL, it serves a team.
    """
    import asyncio

    from prime.core.settings import load_settings
    from prime.server import lifecycle
    from prime.server.service import Service, server_runtime
    from prime.store.database import is_postgres

    log_to_stderr()
    token = lifecycle.find_token(Home.find())
    flags = options.given(settings)
    if not is_postgres(load_settings(Home.find(), Path(cwd or ".").resolve(), flags).database_url):
        with server_runtime(cwd, flags) as runtime:
            asyncio.run(
                lifecycle.serve(Service(runtime, token), lifecycle.listen(host, port), host)
            )
        return
    with team_extra():
        from prime.team import routes
        from prime.team.service import TeamService
        from prime.team.slack import SlackBot

    missing = [name for name in _SLACK_TOKENS if not os.environ.get(name)]
    if len(missing) == 1:
        raise UsageError(f"Slack needs {missing[0]} too. Set it, or unset the other.")
    with server_runtime(None, flags) as runtime:
        team = TeamService(runtime, token)
        logging.getLogger(__name__).info(
            "This is a team's server. `prime worker` runs its sessions."
        )
        background_jobs = [] if missing else [SlackBot(team).run]
        asyncio.run(
            lifecycle.serve(
                team, lifecycle.listen(host, port), host, routes.routes(team), background_jobs
            )
        )


@click.command()
@click.option(
    "--jobs",
    type=click.IntRange(1, 1000),
    default=16,
    metavar="N",
    help="Sessions at a time. Default: 16.",
)
@options.for_servers
def worker(jobs: int, **settings: Any) -> None:
    """Run a team's sessions. The shared store is PRIME_DATABASE_URL."""
    import asyncio

    with team_extra():
        from prime.server.service import server_runtime
        from prime.team.service import TeamService
        from prime.team.worker import QueueWorker

    log_to_stderr()
    with server_runtime(None, options.given(settings)) as runtime:
        asyncio.run(QueueWorker(TeamService(runtime), jobs).run())


@contextlib.contextmanager
def team_extra() -> Iterator[None]:
    """Turn a failed import into an error that says to install the `team` extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(f"A team needs {error.name}: {install('team')}.") from error
