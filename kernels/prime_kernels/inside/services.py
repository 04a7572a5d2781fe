"""This module has the helpers `sandbox`, `blobs`, `publish`, `schedule` and `secret`."""

from __future__ import annotations

import base64
import os
from pathlib import Path
from typing import Any

from prime_kernels.inside import host

_BLOB_BYTES = 64 * 1024**2


class Sandboxes:
    """This helper switches between sandbox profiles. Print it to list them."""

    def use(self, name: str) -> None:
        """From your next cell on. Variables come along, and background jobs and /tmp do not."""
        print(host.wait_for("sandbox", host.text(name)))

    def __repr__(self) -> str:
        lines = []
        for name, profile in host.call("sandbox", None).items():
            facts = ", ".join(f"{k}={v!r}" for k, v in profile.items() if v not in (None, ""))
            lines.append(f"{name}: {facts}")
        return "\n".join(lines)


class Blobs:
    """Files that outlive the session, by keys such as reports/may.csv. Each has up to 64 MiB."""

    def put(self, key: str, data: bytes | str | os.PathLike[str]) -> None:
        """Text is stored as UTF-8, and a Path stands for its file."""
        if isinstance(data, os.PathLike):
            with Path(data).open("rb") as file:
                data = file.read(_BLOB_BYTES + 1)
        if len(content := data.encode() if isinstance(data, str) else data) > _BLOB_BYTES:
            raise host.HelperError("A blob has at most 64 MiB. Split it.")
        host.call("blob_put", host.text(key), base64.b64encode(content).decode())

    def get(self, key: str) -> bytes:
        return base64.b64decode(host.call("blob_get", host.text(key)))

    def delete(self, key: str) -> None:
        host.call("blob_delete", host.text(key))

    def list(self, prefix: str = "") -> dict[str, int]:
        """The keys that start so, with their sizes."""
        return dict(host.call("blob_list", host.text(prefix)))

    def __repr__(self) -> str:
        return "<blobs: put(key, data), get(key), list(prefix), delete(key)>"


class Publish:
    """This helper publishes a folder or a web app at a URL."""

    def __call__(
        self,
        name: str,
        folder: str | os.PathLike[str] = ".",
        *,
        command: str | None = None,
        port: int = 8000,
    ) -> str:
        """Serve a folder of the workspace, or run a command there that listens on 127.0.0.1:port.

        Returns its URL. It starts at the first visit, in a sandbox with no network, so try the
        command yourself first. Publishing a name again, in any session, keeps its URL.
        """
        app_folder = Path(folder).resolve()
        workspace = Path(os.environ["PRIME_WORKSPACE"])
        if not (app_folder.is_dir() and app_folder.is_relative_to(workspace)):
            raise host.HelperError(f"{folder} is not a folder in the workspace. Put the app there.")
        relative = host.text(app_folder.relative_to(workspace))
        command = command and host.text(command)
        return str(host.call("publish", host.text(name), relative, command, int(port)))

    def delete(self, name: str) -> None:
        host.call("unpublish", host.text(name))

    def __repr__(self) -> str:
        return "<publish(name, folder, command=, port=), publish.delete(name)>"


class Schedules:
    """This helper runs tasks on cron schedules."""

    def create(self, cron: str, task: str, zone: str | None = None) -> dict[str, str]:
        """Each run is a new session that knows only `task`. A zone is written as Europe/Oslo.

        On a team's server its workspace is empty, so keep what it needs in `blobs`.
        """
        zone = zone and host.text(zone)
        return dict(host.call("schedule_create", host.text(cron), host.text(task), zone))

    def delete(self, id: str) -> None:
        host.call("schedule_delete", host.text(id))

    def list(self) -> Any:
        return host.call("schedule_list")

    def __repr__(self) -> str:
        return "<schedule: create(cron, task, zone), list(), delete(id)>"


def secret(name: str | None = None) -> Any:
    """A secret's value, or with no name their names. What you print stays in the log."""
    return host.call("secret", name and host.text(name))
