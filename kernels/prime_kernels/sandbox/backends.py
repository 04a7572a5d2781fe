"""This module finds a sandbox back end that works on this machine."""

import platform
from collections.abc import Collection
from pathlib import Path

from prime_kernels.errors import KernelError
from prime_kernels.sandbox.bubblewrap import Bubblewrap
from prime_kernels.sandbox.container import Container
from prime_kernels.sandbox.landlock import Landlock
from prime_kernels.sandbox.policy import SandboxBackend
from prime_kernels.sandbox.seatbelt import Seatbelt


def find_backend(name: str, workspace: Path, *, without: Collection[str] = ()) -> SandboxBackend:
    """Return the named back end, or for "auto" the first that works and is not in `without`.

    If none works, raise a KernelError that gives the remedy.
    """
    backends: list[SandboxBackend] = [
        Seatbelt(),
        Bubblewrap(workspace),
        Landlock(),
        Container(workspace),
    ]
    if name != "auto":
        names = {name}
    elif platform.system() == "Darwin":
        names = {"seatbelt"}
    else:
        names = {"bubblewrap", "landlock", "container"} - {*without}
    problems = []
    for backend in backends:
        if backend.name in names:
            if not (problem := backend.problem()):
                return backend
            problems.append(problem)
    raise KernelError(problems[0])
