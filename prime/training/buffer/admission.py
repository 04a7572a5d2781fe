"""In a team, an adapter may learn only from the sessions of people who have agreed to that."""

import functools
from collections import Counter
from collections.abc import Sequence

from prime.core.audiences import EVERYONE
from prime.store.store import Store

CONTRIBUTIONS = "message", "feedback", "decide", "cell", "compact"  # as the audit trail has them


class Admission:
    """An admission decides which sessions one adapter may learn from."""

    def __init__(self, store: Store, audience: str | None) -> None:
        """Decide for the personal adapter of `audience`.

        With None, decide for the team's shared adapter, or admit all sessions if there is no team.
        """
        self._store = store
        self._audience = audience
        self._opted_in = {each.name: each.opted_in for each in store.people.all()}
        self.is_shared = not audience and (bool(self._opted_in) or store.has_team_sessions())
        self.admits = functools.cache(self._admits)

    def private_since(self, session: str) -> float:
        """Return the time from which a session may hold what is not for this adapter."""
        return self._store.lessons.private_since(session) if self.is_shared else float("inf")

    def admits_examples(self, session: str) -> bool:
        """Return whether a session may supply verified examples.

        A retry has its session's library, so only a suite's retries teach the shared adapter.
        """
        info = self._store.find(session)
        if info.purpose in ("eval", "retry"):
            return info.audience in (None, self._audience)
        return not self.is_shared and self.admits(session)

    def contributor(self, session: str) -> str:
        """Return the person whose share of the data a session counts towards."""
        return self._store.find(session).owner

    def _admits(self, session: str) -> bool:
        info = self._store.find(session)
        if not (self._audience or self.is_shared):
            return True
        if not info.audience:
            return info.purpose == "eval"
        acts = (
            act
            for agent in [session, *self._store.descendants(session)]
            for act in self._store.audit.latest(subject=agent)
        )
        people = {info.owner, *(act.person for act in acts if act.action in CONTRIBUTIONS)}
        if self._audience:
            return people | {info.audience} == {self._audience}
        if info.audience != EVERYONE:
            people |= {*self._store.people.members(info.audience)}
        consents = [self._opted_in.get(each) for each in people]
        return info.purpose != "eval" and all(x and x <= info.created for x in consents)


def balanced_indexes(contributors: Sequence[str]) -> list[int]:
    """Return the indexes of the episodes to keep so that nobody contributes over half.

    `contributors` has the person behind each episode. A person's last ones are dropped first.
    """
    totals = Counter(contributors)
    taken: Counter[str] = Counter()
    kept = []
    for at, person in enumerate(contributors):
        taken[person] += 1
        if taken[person] <= len(contributors) - totals[person]:
            kept.append(at)
    return kept
