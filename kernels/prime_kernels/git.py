"""This module finds repositories in folders that cells can write, and runs git on them safely."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from prime_kernels.folders import FolderIndex
from prime_kernels.programs import find_program

# Whatever a cell has put in a repository's settings, these keep git from running it.
_SAFE_OPTIONS = ["--no-pager", "-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false"]
_VARIABLES = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none", "LC_ALL": "C"}
_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")

Setting = tuple[str, str | None]  # a name and its value. A name that stands alone means true


class GitError(Exception):
    """The git program is missing, or it has failed."""


def git(workspace: Path, *arguments: str, stdin: bytes = b"", cwd: Path = Path("/")) -> bytes:
    """Run the system's git, never one in the workspace, and return what it printed."""
    if not (program := find_program("git", workspace)):
        raise GitError("git is not installed")
    variables = {
        name: value for name, value in os.environ.items() if name not in _LOCATION_VARIABLES
    }
    result = subprocess.run(
        [program, *_SAFE_OPTIONS, *arguments],
        input=stdin,
        cwd=cwd,
        env=variables | _VARIABLES,
        capture_output=True,
    )
    if result.returncode:
        raise GitError(result.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return result.stdout


def parse_setting(entry: str) -> Setting:
    """Read one entry of `git config --null --list`."""
    name, newline, value = entry.partition("\n")
    return name, value if newline else None


def format_settings(settings: Iterable[Setting]) -> bytes:
    """Return the content of a config file that holds the settings."""
    lines = []
    for name, value in settings:
        group, _, key = name.rpartition(".")
        section, dot, subsection = group.partition(".")
        lines.append(f"[{section} {_quoted(subsection)}]" if dot else f"[{section}]")
        lines.append(f"\t{key}" if value is None else f"\t{key} = {_quoted(value)}")
    return os.fsencode("".join(f"{line}\n" for line in lines))


def _quoted(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{escaped}"'


def read_pointer(file: Path) -> Path | None:
    """Return the folder that a `.git`, `commondir` or `gitdir` file names."""
    if not os.path.isfile(file) or not os.access(file, os.R_OK):
        return None
    with file.open(errors="replace") as text:
        line = text.readline(4096).strip().replace("\0", "")
    return Path(os.path.realpath(file.parent / line.removeprefix("gitdir: ")))


class GitFolders:
    """This index finds the git folders below some roots, with those of worktrees and submodules."""

    def __init__(self, roots: Iterable[Path]) -> None:
        self._indexes = [FolderIndex(root, r"\.git|HEAD") for root in dict.fromkeys(roots)]

    def find(self, written: Iterable[str] = ()) -> set[Path]:
        """Return the git folders. The `written` paths reveal those too deep for the search."""
        marks = [path for index in self._indexes for path in index.find()]
        marks += [Path(path) for path in written if path.endswith(("/.git", "/HEAD", "/config"))]
        marks += [Path(path).parent for path in written if "/hooks/" in path]
        folders = set(map(_folder_of, marks))
        folders |= {common for each in folders if (common := read_pointer(each / "commondir"))}
        return set(filter(_is_git_folder, folders))


def _folder_of(mark: Path) -> Path:
    """Return the git folder that a `.git` entry leads to, or that holds any other entry."""
    if mark.name != ".git":
        return mark.parent
    return read_pointer(mark) or Path(os.path.realpath(mark))


def _is_git_folder(folder: Path) -> bool:
    has_objects = os.path.exists(folder / "objects") or os.path.exists(folder / "commondir")
    return has_objects and os.path.lexists(folder / "HEAD")
