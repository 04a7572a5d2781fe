"""Entries are kept in folders by kind. A skill is a subfolder, and any other entry is a file."""

import contextlib
import os
import re
import secrets
import stat
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from prime_skills.entry import MAX_BYTES, Entry, Kind, SkillError, parse

Scope = Literal["user", "project"]
Files = Mapping[str, bytes | None]  # by path within an EntryFolder. None means no file

FOLDERS: dict[Kind, str] = {
    "skill": "skills",
    "memory": "memory",
    "prompt": "prompts",
    "role": "roles",
}
MAX_FILES = 1000
MAX_FOLDER_BYTES = 32 * 1024**2
_LEFT_OUT = {".git", "__pycache__", "node_modules", ".venv"}


@dataclass(frozen=True)
class EntryFolder:
    """An entry folder lists, reads and writes the entries of one kind in one scope."""

    folder: Path
    kind: Kind
    scope: Scope
    own: bool = True  # whether Prime may write in it
    within: Path | None = None  # a folder that cells can write, so that links may be planted
    borrowed: bool = False  # It is another audience's, so its origins and statuses hold.

    def list_keys(self) -> list[str]:
        """Return the keys of its entries, which are the names of their folders or files."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            names = [name for name in os.listdir(self.folder) if name[0] not in "._"]  # noqa: PTH208
            if self.kind == "skill":
                return sorted(name for name in names if not name.lower().endswith(".md"))
            return sorted(name for name in names if name.lower().endswith(".md"))
        return []

    def groups(self) -> list["EntryFolder"]:
        """Return the subfolders into which people sort their entries. Prime's own have none."""
        if self.own:
            return []
        with contextlib.suppress(OSError), os.scandir(self.folder) as entries:
            names = [
                each.name
                for each in entries
                if each.name[0] not in "._" and each.is_dir(follow_symlinks=not self.within)
                if not (self.kind == "skill" and self.file(each.name))
            ]
            places = [self.folder / name for name in sorted(names)]
            return [replace(self, folder=p if self.within else p.resolve()) for p in places]
        return []

    def key(self, name: str) -> str:
        """Return the name of the folder or file that an entry of that name would have."""
        return name if self.kind == "skill" else f"{name}.md"

    def file(self, key: str) -> str | None:
        """Return the path of an entry's main file, or None if it has none.

        The path is a string, since making 10,000 Path objects takes longer than looking at the
        files.
        """
        path = f"{self.folder}/{key}"
        if self.kind != "skill":
            return path if os.path.lexists(path) else None
        if os.path.lexists(usual := f"{path}/SKILL.md"):
            return usual
        with contextlib.suppress(OSError):
            return next(
                (each.path for each in os.scandir(path) if each.name.lower() == "skill.md"), None
            )
        return None

    def stamps(self) -> dict[str, str]:
        """Return each entry's stamp, by its key."""
        return {key: stamp for key in self.list_keys() if (stamp := self.stamp(key))}

    def stamp(self, key: str) -> str | None:
        """Return a text that changes whenever the entry's file does, or None for no file."""
        try:
            status = os.stat(self.file(key) or "")  # noqa: PTH116
        except OSError:
            return None
        return f"{status.st_ctime_ns} {status.st_size} {status.st_ino}"

    def read(self, key: str) -> "StoredEntry | None":
        """Return the entry with that key, or None if there is none.

        Raise SkillError if it is bad.
        """
        if not (found := self.file(key)):
            return None
        try:
            content = self._content(Path(found))
        except (SkillError, OSError, RuntimeError) as error:
            raise SkillError(f"{found} was left out. {error}") from error
        return self.stored(key, Path(found), content)

    def stored(self, key: str, file: Path, content: bytes) -> "StoredEntry":
        """Return the entry that a file of this folder would be with that content."""
        try:
            entry = parse(content, key if self.kind == "skill" else file.stem)
        except SkillError as error:
            raise SkillError(f"{file} was left out. {error}") from error
        if not (self.own or self.borrowed):
            entry = replace(entry, origin=self.scope, status="pinned")
        return StoredEntry(entry, self, key, file, content)

    def current(self, paths: Files) -> dict[str, bytes | None]:
        """Return what is now in each of those files, with None for one that does not exist."""
        files = {path: self.folder / path for path in paths}
        return {path: file.read_bytes() if file.is_file() else None for path, file in files.items()}

    def write(self, files: Files) -> None:
        """Write or delete files. SKILL.md goes last, so that no reader finds half a skill."""
        for path in sorted(files, key=lambda path: path.lower().endswith("/skill.md")):
            file = self.folder / path
            content = files[path]
            if content is None:
                file.unlink(missing_ok=True)
                with contextlib.suppress(OSError):  # up to the first that holds something
                    for folder in Path(path).parents[:-1]:
                        (self.folder / folder).rmdir()
            else:
                file.parent.mkdir(parents=True, exist_ok=True)
                draft = file.with_name(f".draft-{secrets.token_hex(4)}")
                try:
                    draft.write_bytes(content)
                    draft.chmod(0o700 if content.startswith(b"#!") else 0o600)
                    draft.replace(file)
                finally:
                    draft.unlink(missing_ok=True)

    def _content(self, file: Path) -> bytes:
        """Read a file, refusing special files and most links that leave the project."""
        with os.fdopen(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as opened:
            status = os.fstat(opened.fileno())
            target = file.resolve()
            if not stat.S_ISREG(status.st_mode) or not os.path.samestat(status, target.lstat()):
                raise SkillError("It is no plain file.")
            away = self.within and not target.is_relative_to(self.within)
            if away and target.name.lower() != "skill.md":
                raise SkillError("It links out of the project. Copy the file there.")
            return opened.read(MAX_BYTES + 1)


@dataclass(frozen=True)
class StoredEntry:
    """A stored entry is an entry with the folder and the file that it was read from."""

    entry: Entry
    entry_folder: EntryFolder
    key: str
    file: Path
    content: bytes

    @property
    def place(self) -> Path:
        """Return the path that identifies it: a skill's folder, or another entry's file."""
        return self.entry_folder.folder / self.key

    def text(self, project: Path | None) -> str:
        """Return its body, with the folders that Claude Code's variables stand for."""
        body = self.entry.body.replace("${CLAUDE_SKILL_DIR}", str(self.file.parent))
        return body.replace("${CLAUDE_PROJECT_DIR}", str(project or "."))


def slug(name: str) -> str:
    """Return a name as Agent Skills spells it: in lower case, with hyphens between words."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFC", name).lower())
    if not words:
        raise SkillError(f"{name!r} cannot be a name. Use letters, digits and hyphens.")
    return "-".join(words)[:64].encode()[:200].decode(errors="ignore").rstrip("-")


def files_in(folder: Path) -> dict[str, bytes]:
    """Return the contents of a skill's files by relative path, leaving out links."""
    found: dict[str, bytes] = {}
    size = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = set(folders) - _LEFT_OUT
        for file in (Path(parent, name) for name in names):
            if file.is_file() and not file.is_symlink():
                size += file.stat().st_size
                if size > MAX_FOLDER_BYTES or len(found) >= MAX_FILES:
                    limits = f"{MAX_FILES:,} files or {MAX_FOLDER_BYTES // 1024**2} MiB"
                    raise SkillError(f"{folder} has over {limits}. Keep a skill's folder smaller.")
                found[str(file.relative_to(folder))] = file.read_bytes()
    return found
