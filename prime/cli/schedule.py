"""`prime schedule` adds, lists and removes sessions that start at set times."""

import datetime
import getpass
import zoneinfo
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import click

from prime.cli import options
from prime.cli.context import opened_store, server_url
from prime.cli.terminal import print_json, print_lines, print_listing
from prime.core.errors import UsageError

if TYPE_CHECKING:
    from prime.app.remote.api import ServerApi
    from prime.store.schedules import Schedule


@contextmanager
def _server(url: str | None) -> Iterator["ServerApi | None"]:
    """Yield the API of the server that the flag or the settings name, or None if there is none."""
    from prime.app.remote.api import ServerApi

    if not (url := server_url({"server": url})):
        yield None
        return
    with closing(ServerApi(url)) as api:
        yield api


@click.group()
def schedule() -> None:
    """Start sessions at set times. `prime serve` must be running then."""


@schedule.command()
@click.argument("cron")
@click.argument("task")
@click.option("--zone", metavar="NAME", help="Such as Europe/Oslo. Default: this machine's.")
@options.check
@click.option("--max-steps", type=int, metavar="N", help="For each run.")
@click.option("--max-cost", type=float, metavar="USD", help="For each run.")
@options.cwd
@options.server
@options.shared_with
@options.as_json
def add(
    cron: str,
    task: str,
    zone: str | None,
    cwd: str | None,
    server: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Do TASK whenever CRON says, as in "0 9 * * MON-FRI"."""
    from prime.core.settings import checked
    from prime.store.database import is_postgres
    from prime.store.schedules import Schedule, zone_named

    given = checked(settings, "the options")
    with _server(server) as api:
        if api:
            body = {"cron": cron, "task": task, "zone": zone_named(zone), "cwd": cwd} | given
            made = api.call("POST", "schedules", Schedule, json=body)
        else:
            with opened_store() as store:
                if is_postgres(store.url) or "audience" in given:
                    raise UsageError(
                        "A team's schedule is someone's. Give --server, and PRIME_TOKEN."
                    )
                place = {"owner": getpass.getuser(), "workspace": str(Path(cwd or ".").resolve())}
                made = store.schedules.add(cron, zone, task, **place, audience=None, options=given)
    if as_json:
        print_json([made])
    else:
        print_lines(f"{made.id} first runs at {_next_run(made)}")


@schedule.command("list")
@options.server
@options.as_json
def list_(server: str | None, as_json: bool) -> None:
    """List the schedules, the soonest first."""
    from prime.store.schedules import Schedule

    with _server(server) as api:
        if api:
            found = api.call("GET", "schedules", list[Schedule])
        else:
            with opened_store() as store:
                found = store.schedules.all(None)
    rows = [
        (each.id, each.cron, _next_run(each), each.last or "", each.task[:100]) for each in found
    ]
    print_listing(found, ["ID", "CRON", "NEXT", "LAST", "TASK"], rows, as_json)


@schedule.command()
@click.argument("key", metavar="ID")
@options.server
def rm(key: str, server: str | None) -> None:
    """Remove a schedule. Its sessions stay."""
    with _server(server) as api:
        if api:
            api.call("DELETE", f"schedules/{quote(key, safe='')}", type(None))
        else:
            with opened_store() as store:
                store.schedules.remove(key, None)


def _next_run(schedule: "Schedule") -> str:
    due = datetime.datetime.fromtimestamp(schedule.due, zoneinfo.ZoneInfo(schedule.zone))
    return f"{due:%Y-%m-%d %H:%M} {schedule.zone}"
