"""`prime approvals`."""

from typing import TYPE_CHECKING, Any

import click
import msgspec

from prime.app import request_wording
from prime.cli import options
from prime.cli.clients import frontend
from prime.cli.terminal import print_json, print_lines, remark
from prime.core.errors import UsageError
from prime.core.events import Requested

if TYPE_CHECKING:
    from prime.app.local_controls import LocalControls


@click.group()
def approvals() -> None:
    """Answer the requests of detached runs, and manage what you have allowed for good."""


@approvals.command("list")
@options.as_json
def list_(as_json: bool) -> None:
    """List the requests that wait, and then the standing grants."""
    with frontend() as client:
        waiting, grants = _waiting(client), client.grants.all()
    if as_json:
        print_json({**msgspec.to_builtins(each), "session": session} for session, each in waiting)
        print_json({"kind": "grant", **msgspec.to_builtins(grant)} for grant in grants)
        return
    lines = []
    for session, request in waiting:
        lines.append(f"{request.id}  waiting in {session}: {request_wording.heading(request)}")
        lines += [f"    {line}" for line in request_wording.body(request).split("\n") if line]
    for grant in grants:
        command = f": {grant.subject}" * (grant.need == "command")
        wish = request_wording.wish(grant.need, grant.subject)
        lines.append(f"{grant.id}  allowed in {grant.workspace}: {wish}{command}")
    if lines:
        print_lines(*lines)
    else:
        remark("None.")


@approvals.command()
@click.argument("request", metavar="ID")
@click.option("--for", "scope", type=click.Choice(["once", "session", "always"]), default="once")
def allow(request: str, scope: Any) -> None:
    """Grant a request."""
    with frontend() as client:
        client.decide(*_find(client, request), True, scope)


@approvals.command()
@click.argument("request", metavar="ID")
@click.argument("comment", default="")
def deny(request: str, comment: str) -> None:
    """Refuse a request. The agent sees the comment."""
    with frontend() as client:
        client.decide(*_find(client, request), False, comment=comment)


@approvals.command()
@click.argument("grant", metavar="ID")
def revoke(grant: str) -> None:
    """End a standing grant. Open sessions lose it by their next turn."""
    with frontend() as client:
        client.grants.remove(grant)


@approvals.command()
@click.argument("file", required=False)
@options.cwd
def trust(file: str | None, cwd: str | None) -> None:
    """Let this project's .prime/config.toml or .mcp.json count, until it changes."""
    with frontend(cwd) as client:
        remark(f"Trusted {client.trust(file)}.")


def _waiting(client: "LocalControls") -> list[tuple[str, Requested]]:
    return [(info.id, each) for info in client.sessions() for each in client.requests(info.id)]


def _find(client: "LocalControls", prefix: str) -> tuple[str, str]:
    found = [(s, each.id) for s, each in _waiting(client) if prefix and each.id.startswith(prefix)]
    if len(found) != 1:
        raise UsageError(f"No one request starts with {prefix!r}. See `prime approvals list`.")
    return found[0]
