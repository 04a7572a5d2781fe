"""This module finds programs for the host to run, avoiding any that a cell could have left."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path


def search_path(writable: Iterable[Path]) -> str:
    """Return the host's PATH without the folders where a cell could have left a program."""
    unsafe = list(writable)
    folders = map(Path, os.environ.get("PATH", os.defpath).split(os.pathsep))
    return os.pathsep.join(
        str(folder)
        for folder in folders
        if folder.is_absolute()
        and not any(
            each.is_relative_to(root) for root in unsafe for each in (folder, folder.resolve())
        )
    )


def find_program(name: str, workspace: Path) -> str | None:
    """Find a program for the host to run, preferring the system's and skipping the workspace."""
    system = os.pathsep.join(sorted({*os.get_exec_path()} & {"/usr/bin", "/bin"}))
    return shutil.which(name, path=system) or shutil.which(name, path=search_path([workspace]))
