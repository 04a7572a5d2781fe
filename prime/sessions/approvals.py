"""Ask the user, or say why nobody can be asked. Each request and decision goes into the log."""

import asyncio
import secrets
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path

from prime.core.errors import PrimeError
from prime.core.events import Decided, Event, Listener, Need, Record, Requested
from prime.core.project import SERVERS
from prime.core.settings import Settings
from prime.sessions.policy import SessionPolicy
from prime.store.log import SessionLog
from prime.store.store import Store

_POLL_SECONDS = 0.1
_FLAGS = {"read": "--allow-read", "write": "--allow-write", "command": "--allow-command"}
_FLAGS |= {"env": "--env", "network": "--sandbox workspace", "cell": "--mode auto"}
_FLAGS |= {"mcp": "--allow-mcp", "sandbox": "--profile"}

Permit = tuple[Need, str]


def unanswered(records: Iterable[Record]) -> list[Requested]:
    waiting: dict[str, Requested] = {}
    for event in (record.event for record in records):
        if isinstance(event, Requested):
            waiting[event.id] = event
        elif isinstance(event, Decided):
            waiting.pop(event.request, None)
    return list(waiting.values())


def granted_for_session(records: Iterable[Record]) -> set[Permit]:
    """Of two answers to one request, the first counts."""
    events = [record.event for record in records]
    first = {each.request: each for each in reversed(events) if isinstance(each, Decided)}
    lasting = {key for key, each in first.items() if each.granted and each.scope == "session"}
    return {(e.need, e.subject) for e in events if isinstance(e, Requested) and e.id in lasting}


class Approvals:
    def __init__(self, store: Store, log: SessionLog, workspace: Path, listener: Listener) -> None:
        self._store, self._log, self._workspace, self._listener = store, log, workspace, listener
        past = store.read(log.session, "requested", "decided")
        self._for_session = granted_for_session(past)
        self._for_turn: set[Permit] = set()
        self.policy = SessionPolicy()  # It is set once the settings, and so the variant, are known.
        self._decisions: dict[str, Decided | None] = {}  # by the requests that wait
        for request in unanswered(past):
            self._record(Decided(request.id, False, "nobody", comment="Prime had stopped."))

    def held(self) -> set[Permit]:
        if not self.policy.holds_grants:
            return set()
        return self._for_turn | self._for_session | self._store.grants.held(self._workspace)

    def end_turn(self) -> None:
        self._for_turn.clear()

    async def ask(
        self,
        settings: Settings,
        need: Need,
        subject: str,
        why: str = "",
        agent: str = "",
        doubt: str = "",
    ) -> Decided:
        """With a `doubt`, nothing that was granted in advance counts."""
        request = Requested(secrets.token_hex(4), need, subject, why, agent, doubt)
        if decision := self._foregone(settings, request):
            self._record(request, decision)
            return decision
        self._decisions[request.id] = None
        self._record(request)
        try:
            decision = await self._wait(request, self._log.has_stop if need == "trust" else bool)
        except BaseException:
            self._record(Decided(request.id, False, "nobody", comment="It was interrupted."))
            raise
        finally:
            del self._decisions[request.id]
        if decision.granted and decision.scope == "always":
            self._store.grants.add(self._workspace, need, subject)
        elif decision.granted and decision.scope == "session":
            self._for_session.add((need, subject))
        elif decision.granted and need not in ("cell", "command"):
            self._for_turn.add((need, subject))
        return decision

    def refuse(self, need: Need, subject: str, why: str, agent: str, reason: str) -> Decided:
        request = Requested(secrets.token_hex(4), need, subject, why, agent)
        self._record(request, decision := Decided(request.id, False, "settings", comment=reason))
        return decision

    def _foregone(self, settings: Settings, request: Requested) -> Decided | None:
        if why := self.policy.refusal(request.need):
            return Decided(request.id, False, "settings", comment=why)
        if request.doubt:
            refusal = Decided(request.id, False, "nobody", comment=request.doubt)
            return None if settings.wait_for_approval else refusal
        if request.need == "command":
            words = shlex.split(request.subject)
            prefixes = filter(None, map(shlex.split, settings.allow_command))
            if any(words[: len(prefix)] == prefix for prefix in prefixes):
                return Decided(request.id, True, "settings")
        if (request.need, request.subject) in self.held():
            return Decided(request.id, True, "grant")
        if settings.wait_for_approval:
            return None
        flag = _FLAGS.get(request.need, "prime approvals trust")
        if request.need == "trust" and f"{SERVERS} " in request.subject:
            flag += f" {SERVERS}"
        comment = f"Nobody is there to ask. The user can grant it in advance with `{flag}`."
        return Decided(request.id, False, "nobody", comment=comment)

    async def _wait(self, request: Requested, stopped: Callable[[], bool]) -> Decided:
        while not (decision := self._decisions[request.id]):
            await asyncio.sleep(_POLL_SECONDS)
            if stopped():  # before the session is open, nothing else reads stops
                raise PrimeError("Stopped by the user.")
            for record in self._log.take_mail("decision")[0]:
                self._listener(record)
                if isinstance(late := record.event, Decided) and late.request in self._decisions:
                    self._decisions[late.request] = self._decisions[late.request] or late
        return decision

    def _record(self, *events: Event) -> None:
        for record in self._log.append(*events):
            self._listener(record)
