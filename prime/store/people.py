"""This module stores a team's people, with their groups, tokens and budgets."""

import hashlib
import secrets
import time
from typing import Any

import msgspec
import sqlalchemy as sa

from prime.core.audiences import EVERYONE, is_group
from prime.core.errors import Missing, UsageError
from prime.store.database import Database
from prime.store.schema import groups, members, people, sessions, tokens

MOST_TOKENS = 100  # for each person
_LABEL_CHARACTERS = 100
_HOLDER = sa.select(tokens.c.person).where(tokens.c.digest == sa.bindparam("digest"))
_GROUPS = sa.select(members.c.group).where(members.c.person == sa.bindparam("person"))


class Person(msgspec.Struct, frozen=True):
    """A person is a user of a team's server, with their daily budget and Slack id."""

    name: str
    opted_in: float | None = None  # since when their sessions may train the shared adapter
    daily_cost: float | None = None
    daily_tokens: int | None = None
    slack: str | None = None


class Group(msgspec.Struct, frozen=True):
    """A group is a named set of people, which may own a Slack channel."""

    name: str
    slack: str | None
    members: list[str]


class Token(msgspec.Struct, frozen=True):
    """This record describes an access token. It does not hold the token's value."""

    id: str
    person: str
    label: str
    created: float


class PeopleTables:
    """These tables store a team's people, groups and access tokens."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self, **equal: str) -> list[Person]:
        rows = self._database.rows(people.select().filter_by(**equal).order_by(people.c.name))
        return [Person(**row) for row in rows]

    def get(self, name: str) -> Person:
        if not (found := self.all(name=name)):
            raise Missing(f"The team has no {name!r}. See `prime team people`.")
        return found[0]

    def save(self, name: str, **columns: Any) -> None:
        """Add a person, or update the given columns of an existing one."""
        old = next(iter(self.all(name=name)), Person(name))
        if (slack := columns.get("slack")) and self.all(slack=slack) not in ([], [old]):
            raise UsageError(f"Another person has the Slack id {slack}. Change theirs first.")
        self._database.put(people, [msgspec.structs.asdict(old) | columns])

    def remove(self, name: str) -> None:
        """Remove a person, with their tokens and memberships."""
        self._database.execute(people.delete().filter_by(name=self.get(name).name))

    def groups(self, **equal: str) -> list[Group]:
        rows = self._database.rows(groups.select().filter_by(**equal).order_by(groups.c.name))
        return [Group(**row, members=self.members(row["name"])) for row in rows]

    def save_group(self, name: str, **columns: str | None) -> None:
        old = next((each.slack for each in self.groups(name=name)), None)
        if (slack := columns.get("slack")) and slack != old and self.groups(slack=slack):
            raise UsageError(f"Another group has the channel {slack}. Change that first.")
        self._database.put(groups, [{"name": name, "slack": old} | columns])

    def join(self, group: str, person: str) -> None:
        self._database.put(members, [{"group": group, "person": self.get(person).name}])

    def leave(self, group: str, person: str) -> None:
        if not self._database.execute(members.delete().filter_by(group=group, person=person)):
            raise Missing(f"{person} is not in {group}. See `prime team groups`.")

    def members(self, audience: str) -> list[str]:
        """Return the names of the people in an audience: a person, a group or everyone."""
        if audience == EVERYONE or not is_group(audience):
            return [each.name for each in self.all() if audience in (EVERYONE, each.name)]
        query = members.select().filter_by(group=audience).order_by(members.c.person)
        return [row["person"] for row in self._database.rows(query)]

    def visible_audiences(self, audience: str) -> list[str]:
        """Return the audiences whose data this whole audience may see, itself first.

        A group sees no other group's, even while all its members do: others may join it.
        """
        theirs = sorted(row["group"] for row in self._database.rows(_GROUPS, person=audience))
        return list(dict.fromkeys([audience, *theirs, EVERYONE]))

    def issue(self, person: str, label: str) -> tuple[Token, str]:
        """Create a token, and return its record and its value.

        Only a digest is stored. The token is random, so the digest needs no salt.
        """
        if len(self.tokens(person=self.get(person).name)) >= MOST_TOKENS:
            raise UsageError(f"A person has at most {MOST_TOKENS} tokens. Revoke some.")
        token = Token(secrets.token_hex(4), person, label[:_LABEL_CHARACTERS], time.time())
        value = f"prime-{secrets.token_urlsafe(32)}"
        self._database.put(tokens, [msgspec.structs.asdict(token) | {"digest": _digest(value)}])
        return token, value

    def tokens(self, **equal: str) -> list[Token]:
        query = sa.select(*(tokens.c[name] for name in Token.__struct_fields__)).filter_by(**equal)
        return [Token(**row) for row in self._database.rows(query.order_by(tokens.c.created))]

    def revoke(self, token: str, **equal: str) -> None:
        if not self._database.execute(tokens.delete().filter_by(id=token, **equal)):
            raise Missing(f"There is no token with the id {token!r}. List them for their ids.")

    def holder(self, token: str) -> str | None:
        """Return the name of the person who has this token, or None."""
        return self._database.value(_HOLDER, digest=_digest(token)) or None

    def payer(self, session: str) -> str | None:
        """Return the name of the person who last set the session to work, or None."""
        return self._database.value(sa.select(sessions.c.payer).filter_by(id=session)) or None


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
