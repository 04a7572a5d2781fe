"""These helpers start and steer subagents. A handle is only a name, so it outlasts the kernel."""

from __future__ import annotations

import keyword
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prime_kernels.inside import host, pickling


@dataclass(frozen=True, repr=False)
class Subagent:
    """This handle lets you wait for a subagent, message it or stop it."""

    name: str

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the answer to the latest message: the value that it gave to `done`.

        Raises if it failed, or after `timeout` seconds. Waiting costs no steps and no cell time.
        """
        answer = host.wait_for("result", self.name, timeout)
        return pickling.load(answer["value"]) if answer["value"] else answer["text"]

    def send(self, text: str, inputs: Mapping[str, Any] | None = None) -> Subagent:
        """Give it a new task, or steer the one that it is at. It still has its variables."""
        host.call("send", self.name, host.text(text), _exported(inputs))
        return self

    def stop(self) -> None:
        """Interrupt it. It keeps its variables, and a message sets it to work again."""
        host.wait_for("stop", self.name)

    @property
    def status(self) -> str:
        """running, done, failed, limit, error or interrupted."""
        return str(host.call("status", self.name))

    @property
    def folder(self) -> str:
        """Where it works: your folder, or its own git worktree."""
        return str(host.call("folder", self.name))

    def __repr__(self) -> str:
        return f"<agent {self.name}: {self.status}>"


class Agents(Mapping):  # type: ignore[type-arg]
    """Your subagents, by name."""

    def __getitem__(self, name: str) -> Subagent:
        try:
            host.call("folder", name)
        except host.HelperError as error:
            raise KeyError(str(error)) from None
        return Subagent(name)

    def __iter__(self) -> Iterator[str]:
        return iter(list(host.call("statuses")))

    def __len__(self) -> int:
        return len(host.call("statuses"))

    def __repr__(self) -> str:
        return repr(host.call("statuses"))


class Parent:
    """The agent that spawned you."""

    def send(self, text: str) -> None:
        """Tell it something before you have finished. It reads this at its next step."""
        host.call("tell_parent", host.text(text))


def spawn(
    task: str,
    name: str | None = None,
    role: str | None = None,
    model: str | None = None,
    inputs: Mapping[str, Any] | None = None,
    worktree: bool = False,
    remote: str | None = None,
) -> Subagent:
    """Start a subagent with its own kernel and context, and return its handle at once.

    It knows only `task`, `role` (words for its system prompt) and `inputs`, which are copied into
    its variables. With `worktree`, it works in a new git worktree and branch, made from HEAD.
    With `remote`, it works on that machine of the user's, and sees none of your files.
    The handle, also at `agents[name]`, has .result(), .send(text), .stop(), .status and .folder.
    Subagents that are still at work when your turn ends are interrupted.
    """
    role = role and host.text(role)
    task = host.text(task)
    exported = _exported(inputs)
    return Subagent(host.call("spawn", task, name, role, model, exported, bool(worktree), remote))


def _exported(inputs: Mapping[str, Any] | None) -> dict[str, list[str]]:
    """Export each input, and return its file and its type's name under the input's name."""
    for name in inputs or {}:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise host.HelperError(f"The input {name!r} needs a name that a variable can have.")
    return {
        name: [pickling.export(value), type(value).__name__]
        for name, value in (inputs or {}).items()
    }
