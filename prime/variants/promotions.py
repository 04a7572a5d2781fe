"""Which variant serves. Each promotion and rollback is a change, which can be undone."""

import time

import msgspec

from prime.agent.prompts import root_digest
from prime.core.errors import UsageError
from prime.core.home import Home
from prime.core.locks import locked
from prime.store.changes import Action, Author, Change, ChangeTable, Files
from prime.store.store import Store
from prime_archive.statistics import chance_of_rise
from prime_archive.variant import ROOT, Variant

PLACE = "promotions.json"
_WATCHED = 100  # sessions of each variant
# It is asked at every start, so each answer must be far surer than a single test would be.
_CHANCE_OF_RISE, _LEAST_RISE = 0.002, 0.15


class Promotion(msgspec.Struct, frozen=True):
    variant: str
    name: str
    time: float
    model: str | None = None  # that it passed the gate with. None if it is unproven
    root: str | None = None  # a digest of the root variant's files then

    def staleness(self, model: str | None) -> str | None:
        return staleness(self.model, self.root, model) if self.model else None


def staleness(measured: str, root: str | None, model: str | None) -> str | None:
    """Why evidence no longer holds, as far as the model that serves is known."""
    if model and model != measured:
        return f"it is for {measured}, and the model is now {model}"
    return None if root == root_digest() else "it is from another version of Prime"


def promoted_files(changes: ChangeTable, place: str = PLACE) -> Files:
    return changes.standing(place) or {place: None}


class Promotions:
    def __init__(self, home: Home, store: Store, audience: str | None = None) -> None:
        """An audience's own promotions lie on top of the team's, and it changes those alone."""
        self._home, self._store, self._changes = home, store, store.changes
        self._place = f"promotions-{audience}.json" if audience else PLACE

    def all(self) -> list[Promotion]:
        """The last one serves, and a rollback returns to the one before."""
        return [
            each for place in dict.fromkeys([PLACE, self._place]) for each in self._stack(place)
        ]

    def _stack(self, place: str) -> list[Promotion]:
        content = promoted_files(self._changes, place)[place]
        return msgspec.json.decode(content or b"[]", type=list[Promotion])

    def active(self) -> str:
        return next((each.variant for each in reversed(self.all())), ROOT.id)

    def promote(
        self,
        variant: Variant,
        why: str,
        by: Author,
        model: str | None = None,
        *,
        waits: bool = False,
    ) -> Change:
        """With no `model` that it passed the gate with, it is unproven."""
        promotion = Promotion(variant.id, variant.name, time.time(), model, root_digest())
        with locked(self._home.library_lock):
            stack, again = self._stack(self._place), self.active() == variant.id
            if again and not model:
                raise UsageError(f"{variant.name} is the active variant already.")
            stack = [*(stack[:-1] if again else stack), promotion]
            return self._commit("promote", promotion, stack, why, by, waits)

    def taken_back(self) -> dict[str, Author]:
        """Variants that were rolled back or declined, each with who did that last."""
        found: dict[str, Author] = {}
        for change in reversed(self._changes.latest(place=self._place)):
            if (change.action, change.status) == ("rollback", "applied"):
                found[change.origin] = change.by
            elif change.action == "promote" and change.status in ("undone", "declined"):
                found[change.origin] = "user"
        return found

    def roll_back(self, why: str, by: Author, only: str | None = None) -> Change | None:
        """None unless a variant is promoted, and is the one that `only` names."""
        with locked(self._home.library_lock):
            if not (stack := self._stack(self._place)) or only not in (None, stack[-1].variant):
                return None
            back = f"{next((each.name for each in self.all()[-2:-1]), ROOT.name)} serves again."
            return self._commit("rollback", stack[-1], stack[:-1], f"{why} {back}".strip(), by)

    def watch(self) -> Change | None:
        """Roll back if clearly more of the user's sessions fail than did before, on one model."""
        if not (stack := self._stack(self._place)):
            return None
        now, failures = stack[-1], self._store.variants.failures
        since = next(c.time for c in self._changes.latest(place=self._place) if c.generation)
        earlier = failures(stack[-2].variant if stack[1:] else ROOT.id, 0, _WATCHED)
        for model, after in failures(now.variant, since, _WATCHED).items():
            before = earlier.get(model, [])
            rose = before and sum(after) / len(after) - sum(before) / len(before) >= _LEAST_RISE
            if rose and chance_of_rise(before, after) <= _CHANCE_OF_RISE:
                counts = (f"{sum(each)} of {len(each)}" for each in (after, before))
                why = "{} sessions failed, against {} before.".format(*counts)
                return self.roll_back(why, "learning", now.variant)
        return None

    def _commit(
        self,
        action: Action,
        about: Promotion,
        stack: list[Promotion],
        why: str,
        by: Author,
        waits: bool = False,
    ) -> Change:
        change = self._changes.begin(
            why,
            why,
            waits=waits,
            action=action,
            kind="variant",
            name=about.name,
            scope="user",
            place=self._place,
            origin=about.variant,
            by=by,
            session=None,
        )
        after = msgspec.json.format(msgspec.json.encode(stack)) if stack else None
        self._changes.add(change, promoted_files(self._changes, self._place), {self._place: after})
        return change
