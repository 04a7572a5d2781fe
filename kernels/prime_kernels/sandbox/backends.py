"""Find a back end that works on this machine."""

import platform
from pathlib import Path

from prime_kernels.errors import KernelError
from prime_kernels.sandbox.bubblewrap import Bubblewrap
from prime_kernels.sandbox.container import Container
from prime_kernels.sandbox.policy import Backend
from prime_kernels.sandbox.seatbelt import Seatbelt


def find_backend(name: str, workspace: Path, *, containers: bool = True) -> Backend:
    """With "auto", the system's own and then a container. Raises with the first one's remedy."""
    native = "seatbelt" if platform.system() == "Darwin" else "bubblewrap"
    backends: list[Backend] = [Seatbelt(), Bubblewrap(workspace), Container(workspace)]
    names = [native, *["container"] * containers] if name == "auto" else [name]
    problems = []
    for backend in backends:
        if backend.name in names:
            if not (problem := backend.problem()):
                return backend
            problems.append(problem)
    raise KernelError(problems[0])
