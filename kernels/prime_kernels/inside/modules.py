"""This module handles edits to imported modules, which a kernel outlives and a script does not."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

_NEVER_EDITED = sysconfig.get_path("stdlib"), str(Path(__file__).parent.parent)


class _Loaded(NamedTuple):
    spec: object  # which a reload replaces
    file: str
    stamp: tuple[int, int] | None


class Modules:
    """This watcher notices when the file of an imported module changes."""

    def __init__(self) -> None:
        self._met = set(sys.modules)  # the names seen so far, at first the kernel's own
        self._count = len(sys.modules)
        self._loaded: dict[str, _Loaded] = {}  # each after those that it imports
        self._told: dict[str, object] = {}  # the stamp of each change that was reported

    def note_imports(self) -> None:
        """Start watching the modules that were imported since the last call."""
        if len(sys.modules) != self._count:
            self._count = len(sys.modules)
            for name, module in sys.modules.copy().items():
                if name not in self._met:
                    self._met.add(name)
                    self._note(name, module)

    def before_import(self, names: Collection[str]) -> None:
        """Reload the changed modules of the packages that a statement is about to import again."""
        packages = {name.partition(".")[0] for name in names}
        changed = [
            name
            for name in self._changed()
            if name.partition(".")[0] in packages and not _is_installed(self._loaded[name].file)
        ]
        # A package hands on names from its modules, so it is loaded again after them.
        for name in list(self._loaded):
            if any(f"{each}.".startswith(f"{name}.") for each in changed):
                self._reload(name)
        if changed:
            print(
                f"[Reloaded {', '.join(changed)}. What was taken from it before is the old code.]"
            )

    def point_out_changes(self) -> None:
        """Print a notice, once for each edit, about modules that still run their old code."""
        for name in self._changed():
            if self._told.get(name) != (stamp := _stamp(self._loaded[name].file)):
                self._told[name] = stamp
                print(
                    f"[`{name}` has changed, and keeps its old code here until "
                    f"importlib.reload({name}).]"
                )

    def _changed(self) -> list[str]:
        changed = []
        for name, loaded in list(self._loaded.items()):
            module = sys.modules.get(name)
            if getattr(module, "__spec__", None) is not loaded.spec:
                self._note(name, module)
            elif _stamp(loaded.file) not in (loaded.stamp, None):
                changed.append(name)
                # Python trusts its cache if an edit has kept the file's size, within one second.
                with contextlib.suppress(OSError):
                    Path(importlib.util.cache_from_source(loaded.file)).unlink()
        return changed

    def _reload(self, name: str) -> None:
        loaded = self._loaded[name]
        module = sys.modules[name]
        try:
            importlib.reload(module)
        except BaseException:
            self._loaded[name] = loaded._replace(spec=module.__spec__)  # it is still the old code
            raise
        self._note(name, module)

    def _note(self, name: str, module: object) -> None:
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and file.endswith(".py") and _is_watched(name, file):
            self._loaded[name] = _Loaded(vars(module).get("__spec__"), file, _stamp(file))
        elif self._loaded.pop(name, None):
            self._met.discard(name)


def _is_installed(file: str) -> bool:
    return "-packages/" in file


def _is_watched(name: str, file: str) -> bool:
    """Return whether to watch a module. An installed package is watched by its top module."""
    return "." not in name if _is_installed(file) else not file.startswith(_NEVER_EDITED)


def _stamp(file: str) -> tuple[int, int] | None:
    try:
        status = os.stat(file)  # noqa: PTH116 - making a path takes longer
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
