"""Find programs for the host to run, and none that a cell could have left."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path


def search_path(writable: Iterable[Path]) -> str:
    """The host's PATH, less the folders where a cell could have left a program."""
    places = list(writable)
    folders = map(Path, os.environ.get("PATH", os.defpath).split(os.pathsep))
    return os.pathsep.join(
        str(folder)
        for folder in folders
        if folder.is_absolute()
        and not any(each.is_relative_to(p) for p in places for each in (folder, folder.resolve()))
    )


def find_program(name: str, workspace: Path) -> str | None:
    """For the host to run. The system's own comes first, and none from the workspace."""
    system = os.pathsep.join(sorted({*os.get_exec_path()} & {"/usr/bin", "/bin"}))
    return shutil.which(name, path=system) or shutil.which(name, path=search_path([workspace]))
