"""This module lets cells commit, while they cannot change anything that git runs outside."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from prime_kernels.git import Setting, read_pointer
from prime_kernels.sandbox import git_settings

# A larger pack is mounted read-only, so a hard link to it is as safe as a copy.
COPIED_PACK_BYTES = 32 * 1024**2
_LEADS_TO_CODE = r"core\.hookspath|include(if\..*)?\.path"
_REDIRECTS = ("commondir", "config.worktree")


@dataclass(frozen=True)
class SandboxedRepository:
    """This record holds what a sandbox needs to know of the repository around a folder."""

    folders: list[Path] = field(default_factory=list)  # git writes them, wherever they lie
    frozen: list[Path] = field(default_factory=list)
    absent: list[Path] = field(default_factory=list)  # files that would redirect git
    packs: list[Path] = field(default_factory=list)  # the large ones
    settings: list[Setting] = field(default_factory=list)  # the user's global ones

    @classmethod
    def around(cls, top: Path, scratch: Path) -> "SandboxedRepository":
        """Inspect the repository at `top`. Missing hook folders are made, so they can be frozen."""
        settings = git_settings.read_settings(top)
        global_settings = git_settings.for_sandbox(settings)
        if not (common := common_folder(top)):
            return cls(settings=global_settings)
        (common / "hooks").mkdir(exist_ok=True)
        repositories = [common, *_submodules(common)]
        frozen = [each / name for each in repositories for name in ("hooks", "config")]
        frozen += filter(Path.is_symlink, common.glob("hooks/*"))
        if (top / ".git").is_file():
            frozen.append(top / ".git")
        trees = list(common.glob("worktrees/*"))
        for tree in trees:  # git would prune those that it cannot see
            checkout = read_pointer(tree / "gitdir") or tree
            if not (checkout.is_relative_to(top) or checkout.is_relative_to(scratch)):
                frozen.append(tree)
        redirects = [each / name for each in (*repositories, *trees) for name in _REDIRECTS]
        for scope, (name, value) in settings:
            if re.fullmatch(_LEADS_TO_CODE, name) and value and scope != "command":
                is_hooks_path = name == "core.hookspath"
                path = ((top if is_hooks_path else common) / Path(value).expanduser()).resolve()
                if is_hooks_path and path.is_relative_to(top) and not os.path.lexists(path):
                    path.mkdir(parents=True)
                if path.is_relative_to(top):
                    redirects.append(path)
                else:
                    frozen.append(path)
        absent = [path for path in redirects if not os.path.lexists(path)]
        packs = [pack for each in repositories for pack in each.glob("objects/pack/*.pack")]
        large = [pack for pack in packs if pack.lstat().st_size > COPIED_PACK_BYTES]
        return cls([common], frozen + redirects, absent, large, global_settings)


def common_folder(top: Path) -> Path | None:
    """Return the folder with the history. A `.git` file counts only if its target points back."""
    dot_git = top / ".git"
    if dot_git.is_symlink() or not dot_git.exists():
        return None
    if not (own := read_pointer(dot_git)):
        return dot_git if dot_git.is_dir() else None
    if own.parent.name == "worktrees" and read_pointer(own / "gitdir") == dot_git:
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
