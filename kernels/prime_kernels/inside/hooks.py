"""This module loads a variant's code: helpers for cells, and hooks for the host to call."""

from __future__ import annotations

import builtins
import contextlib
import inspect
import io
import linecache
import sys
import traceback
import types
from typing import Any, Callable

from prime_kernels.inside import helpers, host

_FILE = "harness.py"
_module = types.ModuleType("prime_harness")


def load_code(source: str, hooks: list[str]) -> dict[str, Any]:
    """Run a variant's code. The answer's value lists those of `hooks` that the code defines."""

    def load() -> list[str]:
        linecache.cache[_FILE] = len(source), None, source.splitlines(keepends=True), _FILE
        sys.modules[_module.__name__] = _module
        exec(compile(source, _FILE, "exec", dont_inherit=True), vars(_module))
        for name, value in vars(_module).items():
            own = inspect.isfunction(value) and value.__module__ == _module.__name__
            if own and name not in hooks and not name.startswith("_"):
                helpers.HELPERS[name] = value
                vars(builtins)[name] = value
        vars(builtins)["run_strategy"] = _run_strategy
        return [name for name in hooks if hasattr(_module, name)]

    return _attempt(load)


def call_hook(name: str, *arguments: Any) -> dict[str, Any]:
    """Call a hook of the variant. The answer's value is the text that it returns, or None."""

    def call() -> str | None:
        value = getattr(_module, name)(*arguments)
        if value is not None and not isinstance(value, str):
            raise TypeError(f"{name} must return a str or None, and not {type(value).__name__}")
        return value and host.text(value)

    return _attempt(call)


def _run_strategy(task: str) -> None:
    try:
        answer = _module.strategy(task)
    except host.HelperError as error:  # a subagent's failure is no fault of the code
        print(error)
    else:
        if answer is not None:
            helpers.done(answer)


def _attempt(work: Callable[[], Any]) -> dict[str, Any]:
    """Run the variant's code silently, and answer with its "value" or the "error" traceback."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # or it would join the next cell's output
            return {"value": work()}
    except host.HelperError:
        return {"value": None}
    except BaseException as error:  # noqa: BLE001 - the host records it
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
        lines = traceback.format_list(frames) + traceback.format_exception_only(type(error), error)
        return {"error": host.text("".join(lines))}
