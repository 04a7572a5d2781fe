"""A variant is a whole harness, stored as its differences from the one that is shipped."""

import hashlib
import json
import time
import tomllib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

HOOKS = 1  # the version of the functions that a variant's code may define
CODE = "harness.py"
SETTINGS = "settings.toml"
NOTES = "notes.toml"
DEMONSTRATIONS = "demonstrations.toml"
ROLES = "roles/"


@dataclass(frozen=True)
class Variant:
    """A variant holds the files that differ from the root's, and records where it came from."""

    id: str
    name: str
    parent: str | None
    files: dict[str, str]  # those that differ from the root's. Of the notes, only such keys
    reason: str
    operator: str  # what made it: an operator of the search, "user" or "import"
    created: float = 0
    hooks: int = HOOKS

    @cached_property
    def digest(self) -> str:
        """Return a hash of the files. Variants that have the same one share their results."""
        return digest_of(self.files)

    @property
    def code(self) -> str:
        return self.files.get(CODE, "")

    @cached_property
    def settings(self) -> dict[str, Any]:
        return tomllib.loads(self.files.get(SETTINGS, ""))

    @cached_property
    def demonstrations(self) -> list[tuple[str, str]]:
        """Return the tasks that it shows as examples, each with the code that solved it."""
        tables = tomllib.loads(self.files.get(DEMONSTRATIONS, "")).get("example", [])
        return [(table["task"], table["code"]) for table in tables]

    @property
    def roles(self) -> dict[str, str]:
        """Return the text of each role for subagents, by its name."""
        paths = [path for path in self.files if path.startswith(ROLES)]
        return {path.removeprefix(ROLES).removesuffix(".md"): self.files[path] for path in paths}

    def child(self, files: dict[str, str], reason: str, operator: str, name: str = "") -> "Variant":
        key = digest_of([self.id, name, files])[:8]
        name = name or f"{operator}-{key[:4]}"
        return Variant(key, name, self.id, files, reason, operator, time.time())


def digest_of(value: object) -> str:
    """Return a short, stable hash of a value that JSON can encode."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


ROOT = Variant("root", "root", None, {}, "The harness as shipped.", "")
