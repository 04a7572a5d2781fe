"""This module provides ipykernel to a project's environment, without installing it there."""

import asyncio
import hashlib
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from uv import find_uv_bin

from prime_kernels.errors import KernelError

OLDEST_PYTHON = (3, 9)
_NEEDED = {"ipykernel": "<8", "cloudpickle": ">=3"}


async def kernel_packages(
    version: tuple[int, int], cache: Path, announce: Callable[[str], None]
) -> Path:
    """Return a folder that holds only what a kernel needs, for that version of Python.

    For Prime's own version it links to Prime's packages. For another it downloads them.
    """
    python = "{}.{}".format(*version)
    if version < OLDEST_PYTHON:
        raise KernelError(
            f"The project's environment has Python {python}, and kernels need 3.9 or later. "
            "Name another environment with the `venv` setting."
        )
    installed = _installed_packages() if version == sys.version_info[:2] else set()
    digest = hashlib.sha256(repr(sorted(installed) or _NEEDED).encode()).hexdigest()
    folder = cache / f"{python}-{digest[:8]}"
    if folder.exists():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as temporary:
        draft = Path(temporary, "packages")
        draft.mkdir()
        for package in installed:
            (draft / package.name).symlink_to(package)
        if not installed:
            announce(f"Downloading ipykernel for the project's Python {python} into {cache}.")
            await _download(python, draft)
        if not folder.exists():  # another Prime may have been quicker
            draft.rename(folder)
    return folder


def _installed_packages() -> set[Path]:
    """Return the top-level paths of the packages that kernels need, and of their requirements."""
    packages: set[Path] = set()
    names = list(_NEEDED)
    for name in names:
        distribution = metadata.distribution(name)
        for line in (distribution.read_text("RECORD") or "").splitlines():
            top = line.partition(",")[0].partition("/")[0]
            if top not in ("..", "__pycache__") and not top.endswith(".dist-info"):
                packages.add(Path(str(distribution.locate_file(top))))
        for needed in map(Requirement, distribution.requires or []):
            if needed.name not in names and (not needed.marker or needed.marker.evaluate()):
                names.append(needed.name)
    return packages


async def _download(python: str, target: Path) -> None:
    # The project's interpreter is not run for this: a cell may have replaced it.
    process = await asyncio.create_subprocess_exec(
        *[find_uv_bin(), "pip", "install", "--quiet", "--only-binary=:all:"],
        *[name + versions for name, versions in _NEEDED.items()],
        *["--python", sys.executable, "--python-version", python, "--target", str(target)],
        cwd=target,
        stdin=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
    )
    _, stderr = await process.communicate()
    if process.returncode:
        raise KernelError(
            f"ipykernel could not be downloaded for Python {python}. Check the network, or name "
            f"another environment with the `venv` setting.\n{stderr.decode(errors='replace')}"
        )
