"""This module runs `!command` with Python's variables in it, leaving the shell's syntax alone.

IPython would also fill in `{1,2}`, and replace the `$f` of a shell loop with any Python `f`.
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from typing import Any

from prime_kernels.inside.jobs import SHELL

_FIELD = re.compile(r"(?<![$@{])\{(([A-Za-z_]\w*)(?:[.\[(][^{}]*)?)\}")
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")


def filled(command: str, names: dict[str, Any]) -> str:
    """Return the command with each `{name...}` filled in. Print it, as that may be unintended."""

    def fill(field: re.Match[str]) -> str:
        if field[2] in names:
            with contextlib.suppress(SyntaxError):  # as in awk's {name[$1]++}
                return str(eval(field[1], names))
        return field[0]

    if (result := _FIELD.sub(fill, command)) != command:
        print(f"$ {result[:300]}")
    return result


def run(script: str, names: dict[str, Any], *, capture: bool = False) -> tuple[int, str]:
    """Run a shell script, and return its exit status and any captured output.

    Each `$name` is passed as an environment variable, so the shell may quote or set it.
    """
    offered = {
        name: str(names[name])
        for name in _VARIABLE.findall(script)
        if isinstance(names.get(name), (str, int, float, os.PathLike))
    }
    ended = subprocess.run(
        [SHELL, "-c", script],
        env={**os.environ, **offered},
        stdout=subprocess.PIPE if capture else None,
        stderr=subprocess.STDOUT,
        errors="backslashreplace",
    )
    if ended.returncode:
        print(f"[exit status {ended.returncode}]")
    return ended.returncode, ended.stdout
