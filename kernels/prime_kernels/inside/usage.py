"""This module finds the global names that any code may have used since the last snapshot."""

from __future__ import annotations

import contextlib
import dis
import gc
import re
import sys
import sysconfig
import types
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import IPython

ANY_NAME = "*"

# These reach variables whose names need not be in the code.
_DYNAMIC = {
    *("eval", "exec", "globals", "locals", "vars", "__main__", "modules", "import_module"),
    *("__globals__", "f_globals", "f_locals", "get_objects", "get_referrers", "__import__"),
    *("freeze", "displayhook", "last_execution_result", "history_manager"),
    *("run_line_magic", "run_cell_magic", "user_ns", "user_global_ns", "user_module", "ev", "ex"),
}
_DYNAMIC_SOURCE = re.compile(
    rb"(import|from) +__main__|[(\[]\s*.__main__.\s*[)\]]"
    rb"|f_globals|f_locals|get_ipython|__globals__"
)
_RESULT = re.compile(r"_{1,3}|_\d+|_oh|Out")
_CODE_IN_TEXT = re.compile(r"[{@]|__main__\.")  # as in `!echo {x}` and `query("a > @x")`
_GLOBAL_LOADS = ("LOAD_NAME", "LOAD_GLOBAL")
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parent.parent),
    str(Path(IPython.__file__).parent.parent),  # in a cache, if the project has no ipykernel
)


class Usage:
    """This tracker collects the names in each statement that runs, and in what it may call."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._running: list[types.CodeType] = []
        self._finished: list[types.CodeType] = []
        self._idle: dict[str, set[str]] = {}  # for each function that only its name can start
        self._live = {ANY_NAME}  # in all other functions, which may run at any time
        self._is_stale = True
        self._names: weakref.WeakKeyDictionary[types.CodeType, set[str]]
        self._names = weakref.WeakKeyDictionary()
        self._read_files: set[str] = set()
        self._module_reaches_in = False

    @contextlib.contextmanager
    def running(self, statement: types.CodeType) -> Iterator[None]:
        """Record that a statement runs during this block."""
        self._running.append(statement)
        try:
            yield
        finally:
            self._finished.append(statement)
            self._running.remove(statement)

    def take(self, *, wanted: bool) -> set[str]:
        """Return the names used since the last call, with `ANY_NAME` if any may have been.

        If they are not `wanted`, skip the search and return only `ANY_NAME`.
        """
        running = self._running.copy()  # first, so that one that ends now is in either list
        statements = running + [self._finished.pop(0) for _ in range(len(self._finished))]
        used = {name for each in statements for name in self._names_in(each)}
        if ANY_NAME in used:
            gc.unfreeze()  # or a search would miss an older object that now holds the namespace
        if not wanted:
            self._is_stale = True
            return {ANY_NAME}
        used |= self._live
        called: set[str] = set()
        while more := (used & self._idle.keys()) - called:
            called |= more
            used = used.union(*(self._idle[name] for name in more))
        if called or self._live or ANY_NAME in used or any(map(_nested, statements)):
            self._is_stale = True
        if self._has_back_door():
            used.add(ANY_NAME)
        return used

    def watch(self, variables: dict[str, Any]) -> set[str]:
        """Find the functions that exist now, and return the names that they may use at any time."""
        if self._is_stale:
            self._is_stale = False
            self._find_functions(variables)
        return self._live

    def results(self) -> list[int]:
        """Return an id for each reference by which IPython keeps the results of earlier cells."""
        shell = self._shell
        kept = list(shell.history_manager.output_hist.values())
        for names in (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook)):
            kept += (v for name, v in names.copy().items() if _RESULT.fullmatch(str(name)))
        kept.append(getattr(shell.last_execution_result, "result", None))
        return list(map(id, kept))

    def _find_functions(self, variables: dict[str, Any]) -> None:
        namespace = self._shell.user_ns
        holders = gc.get_referrers(namespace)
        counts = list(map(sys.getrefcount, holders))
        (own,) = map(sys.getrefcount, [object()])
        self._idle = {}
        self._live = set()
        for holder, count in zip(holders, counts):
            if type(holder) is types.FunctionType:
                # Its references are in the namespace and in `variables`, which is a copy of it.
                is_only_named = count - own == 2 and variables.get(holder.__name__) is holder
                if is_only_named and _is_idle(holder):
                    self._idle[holder.__name__] = self._names_in(holder.__code__)
                else:
                    self._live |= self._names_in(holder.__code__)
            elif type(holder) is types.FrameType:
                if holder.f_globals is namespace and holder.f_code.co_name != "<module>":
                    self._live |= self._names_in(holder.f_code)
            elif not self._is_ipythons(holder):
                self._live.add(ANY_NAME)  # something has kept what `globals()` returned

    def _is_ipythons(self, holder: object) -> bool:
        shell = self._shell
        owners = [shell, shell.user_module, shell.Completer, shell.ns_table]
        return any(holder is each for each in [*owners, vars(shell), vars(shell.Completer)])

    def _names_in(self, code: types.CodeType) -> set[str]:
        """Return the global names that code may use, with `ANY_NAME` if it can reach others."""
        if (names := self._names.get(code)) is None:
            instructions = list(dis.get_instructions(code))
            names = {
                each.argval
                for each in instructions
                if each.opcode in dis.hasname and re.search("NAME|GLOBAL", each.opname)
            }
            in_text: set[str] = set()
            for text in code.co_consts:
                if isinstance(text, str) and _CODE_IN_TEXT.search(text):
                    in_text.update(re.findall(r"\w+", text))
            names |= in_text
            words = in_text.union(code.co_names)
            imports_all = any("IMPORT_STAR" in each.opname + each.argrepr for each in instructions)
            loaded = {each.argval for each in instructions if each.opname in _GLOBAL_LOADS}
            if imports_all or words & _DYNAMIC or any(map(_RESULT.fullmatch, loaded | in_text)):
                names.add(ANY_NAME)
            names = self._names[code] = names.union(*map(self._names_in, _nested(code)))
        return names

    def _has_back_door(self) -> bool:
        """Return whether an alias or one of the project's modules can reach variables unnamed."""
        dynamic = {*map(id, (eval, exec, globals, locals, vars, self._shell.user_module))}
        if not dynamic.isdisjoint(map(id, self._shell.user_ns.copy().values())):
            return True
        for module in sys.modules.copy().values():
            file = vars(module).get("__file__") if type(module) is types.ModuleType else None
            if (
                isinstance(file, str)
                and "-packages/" not in file
                and not file.startswith(_LIBRARIES)
            ):
                self._read(file)
        return self._module_reaches_in

    def _read(self, file: str) -> None:
        """Note whether a module's source can reach the variables of cells."""
        with contextlib.suppress(OSError):
            version = f"{file} {Path(file).stat().st_mtime_ns}"
            if file.endswith(".py") and version not in self._read_files:
                self._read_files.add(version)
                if _DYNAMIC_SOURCE.search(Path(file).read_bytes()):
                    self._module_reaches_in = True


def _nested(code: types.CodeType) -> list[types.CodeType]:
    return [each for each in code.co_consts if isinstance(each, types.CodeType)]


def _is_idle(function: types.FunctionType) -> bool:
    """Return whether nothing runs the function's code, and no weak reference could start it."""
    (own,) = map(sys.getrefcount, [object()])
    (count,) = map(sys.getrefcount, [function.__code__])
    return count - own == 1 and not weakref.getweakrefcount(function)
