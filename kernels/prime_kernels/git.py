"""Find the repositories in a folder that cells can write, and run git on them without harm."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from prime_kernels.folders import FolderIndex
from prime_kernels.programs import find_program

# Whatever a cell has put in a repository's settings, these keep git from running it.
_HARMLESS = ["--no-pager", "-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false"]
_VARIABLES = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none", "LC_ALL": "C"}
_ELSEWHERE = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")

Setting = tuple[str, str | None]  # a name and its value. A name that stands alone means true


class GitError(Exception):
    """git is missing, or it has failed."""


def git(workspace: Path, *words: str, stdin: bytes = b"", cwd: Path = Path("/")) -> bytes:
    """Run the system's git, and never one in the workspace. Returns what it printed."""
    if not (program := find_program("git", workspace)):
        raise GitError("git is not installed")
    variables = {name: value for name, value in os.environ.items() if name not in _ELSEWHERE}
    ended = subprocess.run(
        [program, *_HARMLESS, *words],
        input=stdin,
        cwd=cwd,
        env=variables | _VARIABLES,
        capture_output=True,
    )
    if ended.returncode:
        raise GitError(ended.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return ended.stdout


def parse_setting(entry: str) -> Setting:
    """Read one entry of `git config --null --list`."""
    name, newline, value = entry.partition("\n")
    return name, value if newline else None


def spell_settings(settings: Iterable[Setting]) -> bytes:
    """Write settings as a config file."""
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


def pointed_at(file: Path) -> Path | None:
    """Return the folder that a `.git`, `commondir` or `gitdir` file names."""
    if not os.path.isfile(file) or not os.access(file, os.R_OK):
        return None
    with file.open(errors="replace") as text:
        line = text.readline(4096).strip().replace("\0", "")
    return Path(os.path.realpath(file.parent / line.removeprefix("gitdir: ")))


class GitFolders:
    """Finds git's own folders below some roots, with those of worktrees and submodules."""

    def __init__(self, roots: Iterable[Path]) -> None:
        self._indexes = [FolderIndex(root, r"\.git|HEAD") for root in dict.fromkeys(roots)]

    def find(self, written: Iterable[str] = ()) -> set[Path]:
        """Paths that were `written` lead to those that lie deeper than the search goes."""
        marks = [path for index in self._indexes for path in index.find()]
        marks += [Path(path) for path in written if path.endswith(("/.git", "/HEAD", "/config"))]
        marks += [Path(path).parent for path in written if "/hooks/" in path]
        folders = {
            pointed_at(mark) or Path(os.path.realpath(mark)) if mark.name == ".git" else mark.parent
            for mark in marks
        }
        folders |= {common for each in folders if (common := pointed_at(each / "commondir"))}
        return set(filter(_is_git_folder, folders))


def _is_git_folder(folder: Path) -> bool:
    has_objects = os.path.exists(folder / "objects") or os.path.exists(folder / "commondir")
    return has_objects and os.path.lexists(folder / "HEAD")
