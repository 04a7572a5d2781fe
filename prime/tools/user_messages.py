"""What the user types, as a message: their own `/commands`, and pictures named with `@`."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from prime.agent.prompts import Prompts
from prime.core import pictures
from prime.core.errors import UsageError
from prime.core.home import Home, claude_folder
from prime.core.library_folders import find_folders, project_folders
from prime_kernels.environment import repository_of
from prime_skills.entry import Entry, SkillError
from prime_skills.folder import EntryFolder, StoredEntry

COMMAND = re.compile(r"/([\w:-]+)(?:\s+(.*))?", re.S)
_ARGUMENT = re.compile(r"\$ARGUMENTS\[(\d+)\]|\$ARGUMENTS|\$(\d)(?![\d.,]?\d)")
_WORD = re.compile(r""""([^"]*)"|'([^']*)'(?!\S)|(\S+)""")
_PICTURE = re.compile(
    r"""(?<!\S)@(?:"([^"\n]+\.{0})"|((?:\\ |\S)+\.{0})\b)""".format("(?:png|jpe?g|gif|webp|bmp)"),
    re.I,
)
_MOST_FOLDERS = 200  # of commands, and of the skills that are suggested from one shelf


@dataclass(frozen=True)
class TypedMessage:
    text: str
    pictures: list[bytes]
    typed: str | None = None  # the user's own words, where the text is that of a command's file


def find_commands(
    workspace: Path, tell: Callable[[str], None] = lambda _: None, only: str | None = None
) -> dict[str, Entry]:
    """With skills, which go first. One in a subfolder is `folder:name`, and `name` if that is free.

    With `only`, no skill of another name is read.
    """
    project, found, short = repository_of(workspace), dict[str, Entry](), dict[str, Entry]()
    for stored in user_skills(workspace, only, tell):
        if stored.entry.is_command:
            note = Prompts().render("command_skill", folder=stored.place)
            body = f"{stored.text(project)}\n\n{note}"
            found.setdefault(stored.key.lower(), replace(stored.entry, body=body))
    tops: dict[Path, Path | None] = {claude_folder() / "commands": None}
    for each in project_folders(workspace):
        tops.setdefault(each / ".claude" / "commands", project)
    for top, within in tops.items():
        for _, (folder, _, _) in zip(
            range(_MOST_FOLDERS), os.walk(top, followlinks=not within), strict=False
        ):
            shelf = EntryFolder(Path(folder), "prompt", "user", False, within)
            for key in shelf.list_keys():
                try:
                    if (command := shelf.read(key)) and command.entry.is_command:
                        parts = [*Path(folder).relative_to(top).parts, key[:-3]]
                        entry = replace(command.entry, body=command.text(project))
                        found.setdefault(":".join(parts).lower(), entry)
                        short.setdefault(parts[-1].lower(), entry)
                except SkillError as error:
                    tell(str(error))
    return short | found


def user_skills(
    workspace: Path, only: str | None = None, tell: Callable[[str], None] = lambda _: None
) -> Iterator[StoredEntry]:
    """Yield the skills that people wrote. The user's go first, so no project's replaces one."""
    folders = find_folders(Home.find(), "skill", workspace)
    for shelf in sorted(folders, key=lambda shelf: bool(shelf.within)):
        keys = [key for key in shelf.list_keys() if only in (None, key.lower())]
        for key in keys[:_MOST_FOLDERS]:
            try:
                if (stored := shelf.read(key)) and stored.entry.origin in ("user", "project"):
                    yield stored
            except SkillError as error:
                tell(str(error))


def find_command(name: str, workspace: Path) -> Entry | None:
    """Raises if its file is there, and cannot be read."""
    problems: list[str] = []
    name = name.lower()
    if entry := find_commands(workspace, problems.append, name).get(name):
        return entry
    for problem in problems:
        if re.search(rf"/{re.escape(name.replace(':', '/'))}(/skill)?\.md", problem.lower()):
            raise UsageError(problem)
    return None


def compose(typed: str, workspace: Path) -> TypedMessage:
    """Only what the user typed can attach a file, and not a project's command."""
    text, command = typed, COMMAND.fullmatch(typed.rstrip())
    if command and (entry := find_command(command[1], workspace)):
        text = _filled(entry, command[2] or "")
    names = [quoted or bare.replace("\\ ", " ") for quoted, bare in _PICTURE.findall(typed)]
    files = dict.fromkeys(
        workspace / re.sub("^~(?=/)", lambda _: str(Path.home()), name) for name in names
    )
    return TypedMessage(text, [_content(file) for file in files], None if text == typed else typed)


def _content(file: Path) -> bytes:
    try:
        with file.open("rb") as opened:
            pictures.fitted(content := opened.read(pictures.MAX_BYTES + 1))
    except (UsageError, OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
        raise UsageError(f"{file} cannot be attached: {why}. Or leave out its @.") from error
    return content


def _filled(entry: Entry, arguments: str) -> str:
    """A `$2` may belong to awk or to a price, so nothing that was typed is left out."""
    body = entry.body
    for at, name in enumerate(entry.arguments):
        body = re.sub(rf"\${name}(?![\w-])", f"$ARGUMENTS[{at}]", body)
    words = ["".join(found) for found in _WORD.findall(arguments)]
    # Claude Code has counted from both 0 and 1.
    first = int(all(found[2] != "0" for found in _ARGUMENT.finditer(body)))
    unused = set(range(len(words)))

    def fill(found: re.Match[str]) -> str:
        if not (found[1] or found[2]):
            unused.clear()
            return arguments
        unused.discard(at := int(found[1]) if found[1] else int(found[2]) - first)
        return words[at] if at < len(words) else found[0]

    parts = [_ARGUMENT.sub(fill, body)]
    parts += [arguments] if unused else []
    parts += [Prompts().render("command_shell")] if "!`" in body or "```!" in body else []
    return "\n\n".join(parts)
