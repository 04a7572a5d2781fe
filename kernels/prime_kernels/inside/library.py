"""This module has `skills`, `memory`, `prompts` and `roles`, and imports the code of skills."""

from __future__ import annotations

import importlib.machinery
import os
from pathlib import Path
from typing import Any

from prime_kernels.inside import host


class Names(list):  # type: ignore[type-arg]
    """Names, shown with their descriptions."""

    def __init__(self, described: dict[str, str]) -> None:
        super().__init__(described)
        self.described = described

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {self.described.get(name, '')}" for name in self) or "[none]"


class Text(str):
    """This string is shown as it reads, without quotes or escapes."""

    def __repr__(self) -> str:
        return str(self)


class Shelf:
    """What later sessions will know. The user sees each edit, and can undo it.

    `skills` say how to do a kind of task, and `memory` holds facts. Both come back when they fit a
    task. `prompts` join your system prompt, and `roles` are for spawn(task, role=name). Those two,
    and all in the scope "user", wait for the user's approval.
    Start a text with one sentence that says when it applies.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def create(
        self, name: str, text: str, scope: str | None = None, files: dict[str, str] | None = None
    ) -> None:
        """The scope is "project" or "user". A skill can carry files, as {"tool.py": source}.

        Then `from skills.NAME import tool` imports that, with _ for each - in the name.
        """
        print(self._call("create", name, text, scope, _texts(files)))

    def update(self, name: str, text: str, files: dict[str, str] | None = None) -> None:
        """Replace the text, and any files that are given."""
        print(self._call("update", name, text, None, _texts(files)))

    def delete(self, name: str) -> None:
        print(self._call("delete", name))

    def get(self, name: str) -> Text:
        return Text(self._call("get", name))

    def list(self) -> Names:
        return Names(self._call("list", ""))

    def search(self, query: str) -> Names:
        return Names(self._call("search", query))

    def _call(self, verb: str, name: str, text: str = "", *more: object) -> Any:
        return host.wait_for("library", self._kind, verb, host.text(name), host.text(text), *more)

    def __repr__(self) -> str:
        return f"<{self._kind} library: create, get, update, delete, list, search>"


class SkillImporter:
    """This finder imports `skills.NAME`. It comes last, so a project's own `skills` wins."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        top, _dot, skill = name.partition(".")
        if top != "skills" or "." in skill:
            return None
        roots = filter(None, os.environ.get("PRIME_SKILL_PATH", "").split(os.pathsep))
        folders = (Path(root, each) for root in roots for each in (skill.replace("_", "-"), skill))
        if not (folder := next(filter(os.path.exists, folders), None)):
            return None
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder), str(folder / "scripts")] if skill else []
        return spec


def _texts(files: dict[str, str] | None) -> dict[str, str]:
    return {host.text(path): host.text(text) for path, text in (files or {}).items()}
