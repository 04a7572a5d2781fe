"""git inside a sandbox: commits work, and nothing that git runs outside can be changed."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from prime_kernels.sandbox.guard import set_aside
from prime_kernels.sandbox.policy import find_program

_CARRIED = r"user\.(name|email)|init\.defaultbranch|core\.(autocrlf|eol|excludesfile)|pull\.rebase"
_CARRIED += r"|safe\.directory"
_LEADS_TO_CODE = r"core\.hookspath|include(if\..*)?\.path"
_REDIRECTS = ("commondir", "config.worktree")


@dataclass(frozen=True)
class Repository:
    folders: list[Path]  # that git writes, and that may lie outside the workspace
    frozen: list[Path]
    readable: list[Path]
    forbidden: list[Path]  # do not exist, so cannot be frozen, and would redirect git
    settings: str  # the harmless ones of the user's, as a config file

    @classmethod
    def around(cls, top: Path, scratch: Path) -> "Repository":
        settings = _settings(top)
        carried = [(name, value) for name, value in settings if re.fullmatch(_CARRIED, name)]
        readable = [Path(v).expanduser() for name, v in carried if name == "core.excludesfile"]
        readable = [path for path in readable if "ignore" in path.name]
        text = "".join(_spelled(name, value) for name, value in carried)
        if not (common := _common_folder(top)):
            return cls([], [], readable, [], text)
        (common / "hooks").mkdir(exist_ok=True)
        repositories = [common, *_submodules(common)]
        frozen = [each / name for each in repositories for name in ("hooks", "config")]
        frozen += filter(Path.is_symlink, common.glob("hooks/*"))
        frozen += [top / ".git"] * (top / ".git").is_file()
        trees = list(common.glob("worktrees/*"))
        for tree in trees:  # git would prune those that it cannot see
            place = (tree / _first_line(tree / "gitdir")).resolve()
            frozen += [tree] * (not any(map(place.is_relative_to, (top, scratch))))
        redirects = [each / name for each in (*repositories, *trees) for name in _REDIRECTS]
        for name, value in settings:
            if re.fullmatch(_LEADS_TO_CODE, name):
                hooks = name == "core.hookspath"
                path = ((top if hooks else common) / Path(value).expanduser()).resolve()
                if hooks and path.is_relative_to(top) and not os.path.lexists(path):
                    path.mkdir(parents=True)
                (redirects if path.is_relative_to(top) else frozen).append(path)
        absent = [path for path in redirects if not os.path.lexists(path)]
        return cls([common], frozen + redirects, readable, absent, text)

    def sweep(self) -> list[Path]:
        """Set aside the forbidden files that a cell has made, and return them."""
        planted = [
            p for p in self.forbidden if os.path.lexists(p) and p.parent.resolve() == p.parent
        ]
        for path in planted:
            set_aside(path)
        return planted


def _common_folder(top: Path) -> Path | None:
    """A cell may have written a `.git` file, so it counts only if its target points back."""
    dot_git = top / ".git"
    if dot_git.is_symlink() or not dot_git.exists():
        return None
    if dot_git.is_dir():
        return dot_git
    own = (top / _first_line(dot_git).removeprefix("gitdir: ")).resolve()
    if own.parent.name == "worktrees" and (own / _first_line(own / "gitdir")).resolve() == dot_git:
        return own.parent.parent
    outer = (own.is_relative_to(above / ".git" / "modules") for above in top.parents)
    return own if any(outer) and own.is_dir() else None


def _submodules(folder: Path) -> list[Path]:
    found = []
    for above, folders, files in os.walk(folder / "modules"):
        if "HEAD" in files:
            found.append(Path(above))
            folders[:] = {"modules"} & set(folders)
    return found


def _first_line(file: Path) -> str:
    if not file.is_file():
        return ""
    with file.open(errors="replace") as text:
        return text.readline(4096).strip().replace("\0", "")


def _settings(top: Path) -> list[tuple[str, str]]:
    """Reading them runs no hook."""
    if not (git := find_program("git", top)):
        return []
    listing = subprocess.run(
        [git, "config", "--null", "--list"], cwd=top, stdin=subprocess.DEVNULL, capture_output=True
    )
    entries = [entry.partition("\n") for entry in os.fsdecode(listing.stdout).split("\0")]
    return [(name, value) for name, _, value in entries]


def _spelled(name: str, value: str) -> str:
    section, _, key = name.partition(".")
    escaped = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'[{section}]\n\t{key} = "{escaped}"\n'
