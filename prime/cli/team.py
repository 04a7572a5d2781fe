"""`prime team` lets the operator manage people, groups and tokens, directly in the shared store."""

import contextlib
import getpass
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from prime.cli import options
from prime.cli.context import opened_store
from prime.cli.terminal import (
    dollars,
    format_time,
    print_json,
    print_lines,
    print_listing,
    print_remark,
    print_table,
)
from prime.core.audiences import EVERYONE, group_name, person_name
from prime.core.errors import UsageError
from prime.core.home import Home

if TYPE_CHECKING:
    from prime.store.store import Store

_person = click.argument("name", type=person_name)
_group = click.argument("name", metavar="GROUP", type=group_name)
_NONE = "none"


@contextlib.contextmanager
def _teams_store(action: str = "", subject: str = "", detail: str = "") -> Iterator["Store"]:
    """Yield the shared store in one transaction, and add any `action` to the audit log."""
    from prime.store.database import require_postgres

    with opened_store() as store, store.transaction():
        require_postgres(store.url)
        yield store
        if action:
            store.audit.add(f"shell:{getpass.getuser()}", action, subject, detail)


@click.group()
def team() -> None:
    """Manage a team's people, groups and tokens. The store is PRIME_DATABASE_URL."""


@team.command()
@_person
@click.option("--daily-cost", metavar="USD|none", help="Their budget.")
@click.option("--daily-tokens", metavar="N|none", help="Likewise, which holds for free models too.")
@click.option("--slack", metavar="ID|none", help="Their member id in Slack.")
def add(name: str, **given: str | None) -> None:
    """Add a person, or change one."""
    kinds: dict[str, Any] = {
        "daily_cost": click.FloatRange(0, 1e9),
        "daily_tokens": click.IntRange(0, 10**15),
    }
    columns: dict[str, Any] = {
        key: None if text.lower() == _NONE else kinds.get(key, click.STRING)(text.strip())
        for key, text in given.items()
        if text is not None
    }
    if math.isnan(columns.get("daily_cost") or 0):
        raise UsageError("--daily-cost takes a number, or none.")
    with _teams_store("add person", name, str(columns)) as store:
        if not store.people.all(name=name) and store.audit.latest(
            1, action="remove person", subject=name
        ):
            raise UsageError(f"A new {name} would see the old one's things. Choose another name.")
        store.people.save(name, **columns)


@team.command()
@_person
def rm(name: str) -> None:
    """Remove a person, with their tokens. Their things stay, and stay private."""
    with _teams_store("remove person", name) as store:
        store.people.remove(name)


@team.command()
@options.as_json
def people(as_json: bool) -> None:
    """List the people, with what they have spent today."""
    with _teams_store() as store:
        if as_json:
            return print_json(store.people.all())
        rows = []
        for person in store.people.all():
            token_count, cost = store.spending.person_today(person.name)
            # The first audience is the person, and the last is @everyone.
            group_names = " ".join(store.people.visible_audiences(person.name)[1:-1])
            opted_in = "yes" if person.opted_in else "no"
            rows.append((person.name, group_names, opted_in, f"{token_count:,}", dollars(cost)))
    return print_table(["NAME", "GROUPS", "OPTED IN", "TOKENS", "COST"], rows)


@team.command()
@_group
@click.option("--add", "joining", multiple=True, type=person_name, metavar="NAME")
@click.option("--remove", "leaving", multiple=True, type=person_name, metavar="NAME")
@click.option(
    "--slack", metavar="ID|none", help="A channel, all of whose readers may see its things."
)
def group(name: str, joining: tuple[str, ...], leaving: tuple[str, ...], slack: str | None) -> None:
    """Make a group, or change one."""
    if name == EVERYONE and (joining or leaving):
        raise UsageError("All are in @everyone. Name another group.")
    channel = {} if slack is None else {"slack": None if slack.lower() == _NONE else slack.strip()}
    changes = " ".join(
        [*(f"+{each}" for each in joining), *(f"-{each}" for each in leaving), slack or ""]
    )
    with _teams_store("change group", name, changes.strip()) as store:
        store.people.save_group(name, **channel)
        for person in joining:
            store.people.join(name, person)
        for person in leaving:
            store.people.leave(name, person)


@team.command()
@options.as_json
def groups(as_json: bool) -> None:
    """List the groups."""
    with _teams_store() as store:
        found = store.people.groups()
    rows = [(each.name, each.slack or "", " ".join(each.members)) for each in found]
    print_listing(found, ["NAME", "SLACK", "MEMBERS"], rows, as_json)


@team.command()
@_person
@click.option("--label", default="", help="What it is for.")
def token(name: str, label: str) -> None:
    """Print a new token for a person. It cannot be shown again."""
    with _teams_store("issue token", name, label) as store:
        _, value = store.people.issue(name, label)
    print_lines(value)


@team.command()
@options.as_json
def tokens(as_json: bool) -> None:
    """List the tokens, by their ids."""
    with _teams_store() as store:
        found = store.people.tokens()
    rows = [(each.id, each.person, format_time(each.created), each.label) for each in found]
    print_listing(found, ["ID", "PERSON", "MADE", "LABEL"], rows, as_json)


@team.command()
@click.argument("key", metavar="ID")
def revoke(key: str) -> None:
    """End a token at once."""
    with _teams_store("revoke token", key) as store:
        store.people.revoke(key)


@team.command()
@click.option("--person", metavar="NAME")
@click.option(
    "--limit", type=click.IntRange(1, 10**7), default=100, metavar="N", help="Default: 100."
)
@options.as_json
def audit(person: str | None, limit: int, as_json: bool) -> None:
    """Show who did what, the latest first."""
    with _teams_store() as store:
        found = store.audit.latest(limit, **({"person": person} if person else {}))
    rows = [
        (format_time(each.time), each.person, each.action, each.subject, each.detail)
        for each in found
    ]
    print_listing(found, ["TIME", "WHO", "DID", "TO", "DETAIL"], rows, as_json)


@team.command()
@click.argument("url")
def move(url: str) -> None:
    """Copy this home's SQLite log into the empty PostgreSQL database at URL."""
    from prime.store import copying
    from prime.store.database import Database, is_postgres

    with opened_store() as store:
        if is_postgres(store.url) or not is_postgres(url):
            raise UsageError("It goes from SQLite to postgresql://…. Unset PRIME_DATABASE_URL.")
        with contextlib.closing(Database(Home.find().data, url)) as target:
            counts = copying.move(store.database, target)
    copied = f"Copied {counts['sessions']:,} sessions and {counts['events']:,} events."
    print_remark(f"{copied} Keep this home, and set PRIME_DATABASE_URL to that URL.")
