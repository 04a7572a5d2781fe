"""This module gives the routes access to Prime, on a team's server."""

import shutil
from collections.abc import Callable
from pathlib import Path

from prime.core.audiences import is_group
from prime.core.errors import Forbidden, UsageError
from prime.runtime.runtime import Runtime
from prime.server import metrics
from prime.server.errors import BudgetExhausted
from prime.server.service import Service
from prime.sessions.session_policy import check_for_team
from prime.store.database import require_postgres
from prime.team.queue import SessionQueue

OPERATOR = "operator"  # whom the server's own token stands for. It sees no more than others do

_PAID_ACTIONS = "message", "cell", "compact", "resume"


class TeamService(Service):
    """The service serves many people. Each can reach only what belongs to their own audiences."""

    def __init__(self, runtime: Runtime, token: str = "") -> None:
        super().__init__(runtime, token)
        require_postgres(self.store.url)
        if self.settings.audience:
            raise UsageError("A team's server serves every audience. Unset `audience`.")
        check_for_team(self.settings)
        self.operator = OPERATOR
        self._people = self.store.people
        self.queue = SessionQueue(self.store)
        self._people.save(OPERATOR)
        metrics.WORKERS.set_function(lambda: self.queue.workers(self.settings.worker_silence))
        metrics.WAITING.set_function(self.queue.waiting)

    def identify(self, token: str) -> str | None:
        return super().identify(token) or self._people.holder(token)

    def visible_audiences(self, person: str) -> list[str]:
        return self._people.visible_audiences(person)

    def audience(self, person: str, named: str | None) -> str:
        named = (named or person).strip().lower()
        if named != person and not (is_group(named) and named in self.visible_audiences(person)):
            choices = ", ".join(self.visible_audiences(person))
            raise Forbidden(f"{named!r} is not an audience of yours. Use {choices}.")
        return named

    def audit(self, person: str, action: str, subject: str, detail: str = "") -> None:
        self.store.audit.add(person, action, subject, detail)

    def workspace_for(self, session: str, cwd: str | None) -> Path:
        """Return the session's own workspace. It is inside the home, which sandboxes hide."""
        if cwd:
            raise UsageError("In a team, each session has a workspace of its own. Leave out cwd.")
        return self.home.data / "workspaces" / session

    def prepare_workspace(self, session: str) -> None:
        info = self.store.find(session)
        if info.audience:
            Path(info.workspace).mkdir(mode=0o700, parents=True, exist_ok=True)

    def remove(self, session: str) -> None:
        workspace = self.workspace_for(self.store.find(session).id, None)
        super().remove(session)
        shutil.rmtree(workspace, ignore_errors=True)

    def may_manage(self, person: str, owner: str, audience: str | None) -> bool:
        """Allow the owner, or anyone in the audience once the owner has left it."""
        return person == owner or owner not in self._people.members(str(audience))

    def _post(
        self, person: str, session: str, action: str, act: Callable[[], object], *, wakes: bool
    ) -> None:
        """Post and queue a job in one commit, so that no message lacks its job."""
        with self.store.transaction():
            act()
            root = self.store.lineage(session)[0]
            if action:
                self.audit(person, action, session)
            if action in _PAID_ACTIONS:
                if reason := self.exhausted(person):
                    raise BudgetExhausted(reason)
                self.store.assign(root, payer=person)
            if wakes:
                self.queue.add(root)

    def _wake(self, root: str) -> None:
        """Leave the session to a worker, which finds it in the queue."""
