"""How a file changed, from the copies that are kept for rewinds."""

import difflib
from dataclasses import dataclass, field

from prime.sessions.files.entries import content_key
from prime.store.file_contents import FileContents

MAX_BYTES = 1024**2
MAX_LINES = 5000  # between the first change and the last; past this they are not matched up
_CONTEXT = 3


@dataclass(frozen=True)
class Diff:
    path: str
    remark: str = ""  # that it is new or gone, or why no lines are shown
    lines: list[str] = field(default_factory=list)  # unified, with no heading

    def count(self, sign: str) -> int:
        return sum(line.startswith(sign) for line in self.lines)


def diff(contents: FileContents, path: str, before: str | None, after: str | None) -> Diff:
    remark = "new" if before is None else "deleted" if after is None else ""
    try:
        old, new = (_lines(contents, entry) for entry in (before, after))
    except ValueError as error:
        return Diff(path, ", ".join(filter(None, [remark, str(error)])))
    if old == new:
        return Diff(path, remark or "its mode or line ends changed")
    return Diff(path, remark, _unified(old, new))


def _unified(old: list[str], new: list[str]) -> list[str]:
    """Only the part between the common ends goes to difflib, whose time grows steeply."""
    start = max(_common(old, new) - _CONTEXT, 0)
    end = max(_common(old[start:][::-1], new[start:][::-1]) - _CONTEXT * 2, 0)
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    hunks = [[("replace", 0, len(old), 0, len(new))]]
    if max(len(old), len(new)) <= MAX_LINES:
        hunks = [*difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT)]
    lines = []
    for hunk in hunks:
        lines.append(f"@@ line {start + hunk[0][3] + 1}")
        for kind, old_start, old_end, new_start, new_end in hunk:
            lines += [(" " if kind == "equal" else "-") + line for line in old[old_start:old_end]]
            lines += [] if kind == "equal" else ["+" + line for line in new[new_start:new_end]]
    return lines


def _common(old: list[str], new: list[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(old), len(new)))


def _lines(contents: FileContents, entry: str | None) -> list[str]:
    if entry is None or entry.startswith("link "):
        return [entry] if entry else []
    if not (key := content_key(entry)):
        raise ValueError("not tracked")
    if (data := contents.get(key)) is None:
        raise ValueError("no copy is kept any more")
    if b"\0" in data or len(data) > MAX_BYTES:
        raise ValueError("binary" if b"\0" in data else "over 1 MiB")
    return data.decode(errors="backslashreplace").splitlines()
