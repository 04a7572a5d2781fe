"""`!command`, with Python's variables in it, and with the shell's own syntax left alone.

IPython would also fill in `{1,2}`, and replace the `$f` of a shell loop with any Python `f`.
"""

from __future__ import annotations

import os
import re
import subprocess
from typing import Any

from prime_kernels.inside.jobs import SHELL

_FIELD = re.compile(r"(?<![$@{])\{(([A-Za-z_]\w*)(?:[.\[(][^{}]*)?)\}")
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")


def run(command: str, names: dict[str, Any], *, capture: bool) -> tuple[int, str]:
    """Fill in `{name...}`, and offer `$name` as a variable, which the shell may quote or set."""

    def fill(field: re.Match[str]) -> str:
        return str(eval(field[1], names)) if field[2] in names else field[0]

    offered = {
        name: str(names[name])
        for name in _VARIABLE.findall(command)
        if isinstance(names.get(name), (str, int, float, os.PathLike))
    }
    ended = subprocess.run(
        [SHELL, "-c", _FIELD.sub(fill, command)],
        env={**os.environ, **offered},
        stdout=subprocess.PIPE if capture else None,
        stderr=subprocess.STDOUT,
        errors="backslashreplace",
    )
    if ended.returncode:
        print(f"[exit status {ended.returncode}]")
    return ended.returncode, ended.stdout
