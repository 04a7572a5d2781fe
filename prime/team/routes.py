"""These routes exist only for a team: a person's account, sharing, the library and secrets."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Path, Query, Response
from pydantic import Field

from prime.core.errors import Forbidden, InUse, Missing, UsageError
from prime.library.editor import LibraryEditor
from prime.server.request_guard import Person
from prime.server.schemas import DONE, Body, Text, json_response, returns
from prime.store.audit import AuditEntry
from prime.store.changes import Change
from prime.store.people import Token
from prime.store.team_secrets import TeamSecretTable
from prime.team.service import TeamService
from prime_skills.entry import Kind, SkillError
from prime_skills.folder import StoredEntry, files_in

_CLOSING_SECONDS = 10  # in which a worker lets go of an idle session
_ANYWAY = 'To go on, send "anyway": true.'
_log = logging.getLogger(__name__)
Limit = Annotated[int, Query(ge=1, le=10_000)]
SecretName = Annotated[str, Path(pattern=r"^[\w.-]{1,100}$")]


class Share(Body):
    """The body names the audience to share with."""

    to: str = Field(description="@group, @everyone, or your own name.")
    anyway: bool = Field(False, description="Though that shows a secret, or replaces an entry.")


class Consent(Body):
    """The body gives or withdraws consent to training."""

    opted_in: bool = Field(description="Whether your new sessions may train the shared adapter.")


class Value(Body):
    """The body holds a secret's value."""

    value: str = Field(max_length=65_536)


def routes(team: TeamService) -> list[APIRouter]:
    return [_account(team), _sharing(team), _library(team)]


def _account(team: TeamService) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["team"])
    people = team.store.people
    secrets = TeamSecretTable(team.home, team.store.database)

    @router.get("/me")
    def me(person: Person) -> dict[str, Any]:
        tokens, cost = team.store.spending.person_today(person)
        more = {
            "audiences": team.visible_audiences(person),
            "tokens_today": tokens,
            "cost_today": cost,
        }
        return msgspec.structs.asdict(people.get(person)) | more

    @router.put("/me/training", **DONE)
    def training(person: Person, consent: Consent) -> None:
        since = people.get(person).opted_in or time.time()
        people.save(person, opted_in=since if consent.opted_in else None)
        team.audit(person, "opt in" if consent.opted_in else "opt out", person)

    @router.get("/me/audit", **returns(list[AuditEntry]))
    def audit(person: Person, limit: Limit = 100) -> Response:
        """What was done in your name."""
        return json_response(team.store.audit.latest(limit, person=person))

    @router.get("/tokens", **returns(list[Token]))
    def tokens(person: Person) -> Response:
        return json_response(people.tokens(person=person))

    @router.post("/tokens", status_code=201)
    def issue(person: Person, label: Text) -> dict[str, str]:
        """The token is shown this once."""
        token, value = people.issue(person, label.text)
        team.audit(person, "issue token", token.id)
        return {"id": token.id, "token": value}

    @router.delete("/tokens/{token}", **DONE)
    def revoke(person: Person, token: str) -> None:
        people.revoke(token, person=person)
        team.audit(person, "revoke token", token)

    @router.get("/secrets")
    def names(person: Person) -> list[dict[str, str]]:
        """Only cells get their values."""
        return [
            {"audience": each, "name": name}
            for each, name in secrets.names(team.visible_audiences(person))
        ]

    @router.put("/secrets/{name}", **DONE)
    def keep(person: Person, name: SecretName, given: Value, audience: str | None = None) -> None:
        secrets.put(audience := team.audience(person, audience), name, given.value)
        team.audit(person, "put secret", audience, name)

    @router.delete("/secrets/{name}", **DONE)
    def forget(person: Person, name: SecretName, audience: str | None = None) -> None:
        secrets.remove(audience := team.audience(person, audience), name)
        team.audit(person, "delete secret", audience, name)

    return router


def _sharing(team: TeamService) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["team"])
    store = team.store

    @router.post("/sessions/{session}/share", **DONE)
    async def share_session(person: Person, session: str, share: Share) -> None:
        """With all that is in it: its log, files and variables. Only its owner can."""
        info = team.find_session(person, session)
        audience = team.audience(person, share.to)
        if (
            not team.may_manage(person, info.owner, info.audience)
            or info.is_subagent
            or info.purpose
        ):
            raise Forbidden(f"Only {info.owner} can, and only a whole session of Prime's own.")
        if store.lessons.secret_since(info.id) < float("inf") and not share.anyway:
            raise InUse(f"It has used a secret, which its variables may hold. {_ANYWAY}")
        deadline = time.monotonic() + _CLOSING_SECONDS
        while True:  # a kernel that runs has the old audience's library and secrets
            with contextlib.suppress(InUse), store.transaction():
                log = store.claim(info.id)
                store.assign(info.id, audience=audience, owner=person)
                store.apps.hand_over(info.id, person, audience)  # as they serve its workspace
                team.audit(person, "share", info.id, audience)
                return log.release()
            if time.monotonic() > deadline:
                raise InUse(f"Session {info.id} is at work. Share it when its turn has ended.")
            await asyncio.sleep(0.2)

    @router.post("/apps/{app}/share", **DONE)
    def share_app(person: Person, app: str, share: Share) -> None:
        found = store.apps.get(app, team.visible_audiences(person))
        audience = team.audience(person, share.to)
        if not team.may_manage(person, found.owner, found.audience):
            raise Forbidden(f"Only {found.owner} can share this app.")
        store.apps.save(msgspec.structs.replace(found, audience=audience, owner=person))
        team.audit(person, "share app", app, audience)

    return router


def _library(team: TeamService) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["library"])

    @contextlib.contextmanager
    def editing(person: str, audience: str | None) -> Iterator[LibraryEditor]:
        settings = team.settings_of(person, audience)
        try:
            yield LibraryEditor(team.library(settings, _log.warning), "user")
        except SkillError as error:
            raise UsageError(str(error)) from error

    def audited(person: str, change: Change) -> Response:
        team.audit(person, f"{change.action} {change.kind}", change.id, change.name)
        return json_response(change)

    def own_entry(editor: LibraryEditor, kind: Kind, name: str) -> StoredEntry | None:
        stored = editor.library.named(kind, name)
        return stored if stored and stored.entry_folder.own else None

    def write(
        editor: LibraryEditor, kind: Kind, name: str, text: bytes, files: dict[str, bytes]
    ) -> Change:
        if old := own_entry(editor, kind, name):
            return editor.update(old, text, files)
        return editor.create(kind, name, text, files=files)

    @router.get("/library/{kind}")
    def entries(
        person: Person, kind: Kind, audience: str | None = None, search: str = ""
    ) -> list[dict[str, str]]:
        """All that the audience sees. By default that is you."""
        with editing(person, audience) as editor:
            found = editor.library.search(kind, search) if search else editor.library.all(kind)
            return list(map(_described, found))

    @router.get("/library/{kind}/{name}")
    def entry(person: Person, kind: Kind, name: str, audience: str | None = None) -> dict[str, str]:
        with editing(person, audience) as editor:
            stored = editor.library.get(kind, name)
            return _described(stored) | {"text": stored.entry.body}

    @router.put("/library/{kind}/{name}", **returns(Change))
    def put(
        person: Person, kind: Kind, name: str, given: Text, audience: str | None = None
    ) -> Response:
        with editing(person, audience) as editor:
            return audited(person, write(editor, kind, name, given.text.encode(), {}))

    @router.delete("/library/{kind}/{name}", **returns(Change))
    def delete(person: Person, kind: Kind, name: str, audience: str | None = None) -> Response:
        with editing(person, audience) as editor:
            if not (stored := own_entry(editor, kind, name)):
                raise Missing(f"That audience has no {kind} {name!r} of its own.")
            return audited(person, editor.delete(stored))

    @router.post("/library/{kind}/{name}/share", **returns(Change))
    def share(person: Person, kind: Kind, name: str, share: Share) -> Response:
        """Copy one of your own, with its files and examples."""
        with editing(person, None) as mine, editing(person, share.to) as theirs:
            if not (stored := own_entry(mine, kind, name)):
                raise Missing(f"You have no {kind} {name!r} of your own.")
            if own_entry(theirs, kind, name) and not share.anyway:
                raise InUse(
                    f"{share.to} has a {kind} of that name, which it would replace. {_ANYWAY}"
                )
            files = files_in(stored.place) if kind == "skill" else {}
            files.pop(stored.file.name, None)
            return audited(person, write(theirs, kind, name, stored.file.read_bytes(), files))

    @router.get("/changes", **returns(list[Change]))
    def changes(person: Person, audience: str | None = None, limit: Limit = 100) -> Response:
        """What the audience's library has learned or was taught."""
        with editing(person, audience) as editor:
            return json_response(editor.library.changes(limit))

    @router.post("/changes/{change}/{verb}", **DONE)
    def decide(
        person: Person, change: str, verb: Literal["undo", "approve"], audience: str | None = None
    ) -> None:
        with editing(person, audience) as editor:
            if not (found := editor.library.changes(id=change)):
                raise Missing(f"That audience has no change {change!r}.")
            if verb == "undo":
                editor.undo(found[0])
            else:
                editor.approve(found[0])
            team.audit(person, verb, change)

    return router


def _described(stored: StoredEntry) -> dict[str, str]:
    facts = {
        name: getattr(stored.entry, name) for name in ("name", "description", "origin", "status")
    }
    return facts | {"audience": stored.entry_folder.folder.parent.name}
