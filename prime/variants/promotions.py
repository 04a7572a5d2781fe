"""Track which variant is active. Each promotion and rollback is a change, which can be undone."""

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
_WATCHED_SESSIONS = 100  # sessions of each variant
# The test for a rise in failures runs at every start, so it must be far stricter than a single one.
_CHANCE_OF_RISE = 0.002
_LEAST_RISE = 0.15


class Promotion(msgspec.Struct, frozen=True):
    """A promotion records that a variant was made active, and on what evidence."""

    variant: str
    name: str
    time: float
    model: str | None = None  # that it passed the gate with. None if it is unproven
    root: str | None = None  # a digest of the root variant's files then

    def staleness(self, model: str | None) -> str | None:
        """Return why its evidence no longer holds, or None if it holds or there was none."""
        return staleness(self.model, self.root, model) if self.model else None


def staleness(measured: str, root: str | None, model: str | None) -> str | None:
    """Return why evidence from the `measured` model and that root no longer holds, or None.

    `model` is the one in use now. If it is not known, only the root is compared.
    """
    if model and model != measured:
        return f"it is for {measured}, and the model is now {model}"
    return None if root == root_digest() else "it is from another version of Prime"


def promoted_files(changes: ChangeTable, place: str = PLACE) -> Files:
    """Return the current content of a stack of promotions, as a change's files."""
    return changes.current_files(place) or {place: None}


class Promotions:
    """This class keeps the stack of promoted variants, of which the last is active.

    An audience's own promotions lie on top of the team's, and it changes those alone.
    """

    def __init__(self, home: Home, store: Store, audience: str | None = None) -> None:
        self._home = home
        self._store = store
        self._changes = store.changes
        self._place = f"promotions-{audience}.json" if audience else PLACE

    def all(self) -> list[Promotion]:
        """Return the promotions, oldest first. A rollback returns to the one before the last."""
        return [
            each for place in dict.fromkeys([PLACE, self._place]) for each in self._stack(place)
        ]

    def _stack(self, place: str) -> list[Promotion]:
        content = promoted_files(self._changes, place)[place]
        return msgspec.json.decode(content or b"[]", type=list[Promotion])

    def active(self) -> str:
        """Return the id of the active variant."""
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
        """Make the variant active, or with `waits` propose that for the user's approval.

        `model` is the one that it passed the gate with. Without one, the promotion is unproven.
        """
        promotion = Promotion(variant.id, variant.name, time.time(), model, root_digest())
        with locked(self._home.library_lock):
            stack = self._stack(self._place)
            is_active = self.active() == variant.id
            if is_active and not model:
                raise UsageError(f"{variant.name} is the active variant already.")
            stack = [*(stack[:-1] if is_active else stack), promotion]
            return self._commit("promote", promotion, stack, why, by, waits=waits)

    def taken_back(self) -> dict[str, Author]:
        """Return the variants that were rolled back or declined, each with who did that last."""
        found: dict[str, Author] = {}
        for change in reversed(self._changes.latest(place=self._place)):
            if (change.action, change.status) == ("rollback", "applied"):
                found[change.origin] = change.by
            elif change.action == "promote" and change.status in ("undone", "declined"):
                found[change.origin] = "user"
        return found

    def roll_back(self, why: str, by: Author, only: str | None = None) -> Change | None:
        """Take back the last promotion.

        Return None if there is none, or if `only` names another variant.
        """
        with locked(self._home.library_lock):
            if not (stack := self._stack(self._place)) or only not in (None, stack[-1].variant):
                return None
            remaining = self.all()[:-1]
            previous = remaining[-1].name if remaining else ROOT.name
            why = f"{why} {previous} serves again.".strip()
            return self._commit("rollback", stack[-1], stack[:-1], why, by)

    def watch(self) -> Change | None:
        """Roll back if clearly more of the user's sessions fail than did before, on one model."""
        if not (stack := self._stack(self._place)):
            return None
        latest = stack[-1]
        failures = self._store.variants.failures
        since = next(c.time for c in self._changes.latest(place=self._place) if c.generation)
        earlier = failures(stack[-2].variant if len(stack) > 1 else ROOT.id, 0, _WATCHED_SESSIONS)
        for model, after in failures(latest.variant, since, _WATCHED_SESSIONS).items():
            before = earlier.get(model, [])
            rose = before and sum(after) / len(after) - sum(before) / len(before) >= _LEAST_RISE
            if rose and chance_of_rise(before, after) <= _CHANCE_OF_RISE:
                why = (
                    f"{sum(after)} of {len(after)} sessions failed, "
                    f"against {sum(before)} of {len(before)} before."
                )
                return self.roll_back(why, "learning", latest.variant)
        return None

    def _commit(
        self,
        action: Action,
        promotion: Promotion,
        stack: list[Promotion],
        why: str,
        by: Author,
        *,
        waits: bool = False,
    ) -> Change:
        change = self._changes.begin(
            why,
            why,
            waits=waits,
            action=action,
            kind="variant",
            name=promotion.name,
            scope="user",
            place=self._place,
            origin=promotion.variant,
            by=by,
            session=None,
        )
        after = msgspec.json.format(msgspec.json.encode(stack)) if stack else None
        self._changes.add(change, promoted_files(self._changes, self._place), {self._place: after})
        return change
