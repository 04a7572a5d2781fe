"""This module saves a kernel's state to disk, so that another kernel can go on from it."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import json
import os
import pickle
import re
import sys
import types
from pathlib import Path
from typing import Any

from prime_kernels.inside import listing, pickling, variables
from prime_kernels.inside.chunks import FILE_OVERHEAD_BYTES, Folder

FORMAT = 1
KEPT_BYTES = 2 * 1024**3  # of older snapshots; the latest is kept whatever its size
_IPYTHONS = re.compile(r"_+|_i+|_i?\d+|__\w+__|_exit_code")


class Snapshots:
    """This service saves and restores a kernel's state. The host calls its methods by name."""

    def __init__(self, shell: Any, folder: Path) -> None:
        self._shell = shell
        self._folder = Folder(folder)
        self._saver = variables.Saver(self._folder, shell.name_usage)
        self._workspace = Path.cwd()
        self._path = set(sys.path)
        self._environ = dict(os.environ)
        self._delivered: list[str] = []
        self._origin = str(self._workspace)
        self._unpruned = True
        self._imports: tuple[object, list[str]] = None, []

    def save(self) -> str:
        """Save a snapshot and return its name. This may run while a cell does."""
        names = self._variables()
        groups, unsaved = self._saver.save(names)
        state = {
            "format": (FORMAT, *sys.version_info[:2]),  # code objects belong to one Python
            "groups": groups,
            "unsaved": unsaved,
            "delivered": self._delivered,
            "imports": self._submodules(names),
            "path": [entry for entry in sys.path if entry not in self._path],
            "environ": {k: v for k, v in os.environ.copy().items() if self._environ.get(k) != v},
            "cwd": self._cwd(),
            "workspace": str(self._workspace),
        }
        rows = listing.rows(names, self._saver.sizes)  # as JSON, since the host never unpickles
        data = json.dumps(rows).encode() + b"\n" + pickle.dumps(state, protocol=5)
        name = hashlib.sha256(data).hexdigest()[:24]
        self._folder.put(f"{name}.state", data)
        os.utime(self._folder.path / f"{name}.state")
        if self._unpruned or self._folder.written > KEPT_BYTES / 4:
            self._prune()
        return name

    def restore(self, name: str) -> dict[str, str]:
        """Restore a snapshot, and return the variables that did not come back, with the reasons."""
        file = self._folder.path / f"{name}.state"
        if not file.exists():
            raise FileNotFoundError("the snapshot is no longer on this machine's disk")
        state = _read_state(file)
        if state["format"] != (FORMAT, *sys.version_info[:2]):
            raise ValueError("the snapshot was made by another version of Python")
        self._origin = state["workspace"]
        sys.path[:0] = map(self._moved, state["path"])
        os.environ.update(state["environ"])
        values, lost = variables.load(self._folder, state["groups"])
        for module in state["imports"]:
            with contextlib.suppress(Exception):  # a cell that needs it will raise
                importlib.import_module(module)
        with contextlib.suppress(OSError):  # last, as modules may be found from the workspace
            os.chdir(self._workspace / state["cwd"])
        self._shell.user_ns.update({name: self._moved(v) for name, v in values.items()})
        self._saver.forget()
        self._delivered = state["delivered"]
        return {**state["unsaved"], **lost}

    def moved_from(self) -> str | None:
        """Return the workspace of the restored snapshot, or None if it is this one."""
        return None if self._origin == str(self._workspace) else self._origin

    def deliver(self, inputs: list[tuple[str, str]]) -> None:
        """Set variables from files, each only once in this kernel and its successors."""
        for name, path in inputs:
            if path not in self._delivered:
                self._delivered = [*self._delivered, path]
                self._shell.user_ns[name] = pickling.load(path)
                self._saver.forget()

    def describe(self) -> list[str]:
        """Return each variable with its type, and with its shape where that is safe to ask."""
        return [
            f"{name}: {type(value).__name__}{listing.shape(value)}"
            for name, value in self._variables().items()
        ]

    def _moved(self, value: Any) -> Any:
        """Redirect a path from the old workspace, such as a fork's parent's, into this one."""
        if self.moved_from() and (type(value) is str or isinstance(value, Path)):
            text = str(value)
            if (
                f"{text[: len(self._origin) + 1]}/".startswith(f"{self._origin}/")
                and "\n" not in text
            ):
                return type(value)(str(self._workspace) + text[len(self._origin) :])
        return value

    def _variables(self) -> dict[str, Any]:
        hidden = self._shell.user_ns_hidden
        return {
            name: value
            for name, value in self._shell.user_ns.copy().items()
            if not _IPYTHONS.fullmatch(name) and not (name in hidden and hidden[name] is value)
        }

    def _submodules(self, names: dict[str, Any]) -> list[str]:
        """Return the submodules that `import a.b` made reachable through the variable `a`."""
        tops = tuple(f"{v.__name__}." for v in names.values() if type(v) is types.ModuleType)
        key = tops, len(sys.modules)
        if self._imports[0] != key:
            public = [name for name in sys.modules.copy() if "._" not in name]
            self._imports = key, [name for name in public if name.startswith(tops)]
        return self._imports[1]

    def _cwd(self) -> str:
        with contextlib.suppress(FileNotFoundError):  # a cell has removed it
            here = Path.cwd()
            inside = here.is_relative_to(self._workspace)  # so that a fork goes to its own
            return str(here.relative_to(self._workspace) if inside else here)
        return "."

    def _prune(self) -> None:
        """Delete the oldest snapshots that do not fit in `KEPT_BYTES`, and the unneeded chunks."""
        self._unpruned = False
        self._folder.written = 0
        files = {path.name: path.stat() for path in self._folder.path.iterdir()}
        sizes = {name: found.st_size + FILE_OVERHEAD_BYTES for name, found in files.items()}
        if sum(sizes.values()) <= KEPT_BYTES:
            return
        kept: set[str] = set()
        used = 0
        states = [name for name in files if name.endswith(".state")]
        for name in sorted(states, key=lambda name: -files[name].st_mtime_ns):
            groups = _read_state(self._folder.path / name)["groups"]
            chunks = {
                chunk
                for group in groups
                for variable_chunks in group.values()
                for chunk in variable_chunks
                if type(chunk) is str
            }
            more = {name, *chunks} - kept
            used += sum(sizes.get(each, 0) for each in more)
            if kept and used > KEPT_BYTES:
                break
            kept |= more
        for name in files.keys() - kept:
            (self._folder.path / name).unlink()


def _read_state(file: Path) -> Any:
    with file.open("rb") as stream:
        if stream.peek(1).startswith(b"["):
            stream.readline()
        return pickle.load(stream)
