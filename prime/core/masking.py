"""Keep the secrets of the environment and of a project's `.env` files out of models and logs."""

import io
import json
import os
import re
import stat
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from prime.core import events as e
from prime.core.credentials import is_distinctive, secrets_in
from prime.core.settings import Settings
from prime_kernels.environment import repository_of
from prime_kernels.folders import FolderIndex

T = TypeVar("T")

MASK = re.compile(r"\[secret:[\w.-]+\]")
_ENV_FILES = (
    r"(?!.*\b(example|sample|template|dist)\b)(\.env([._-].+)?|.+\.env|\.envrc|\.dev\.vars)"
)
_MAX_BYTES = 1024**2
_PART = 16  # characters at either end of a long secret, by which a cut one is known
_TEXT_FIELDS: dict[type, tuple[str, ...]] = {
    e.Configured: ("opening",),
    e.UserMessage: ("text", "note", "typed"),
    e.UserCell: ("code",),
    e.UserCellFinished: ("output",),
    e.Rated: ("comment",),
    e.CellFinished: ("output", "answer"),
    e.Checked: ("command", "output"),
    e.Nudged: ("text",),
    e.Notice: ("text",),
    e.TurnEnded: ("answer", "reason"),
    e.Asked: ("prompt", "text"),
    e.CompactionAsked: ("focus",),
    e.Compacted: ("summary", "preface"),
    e.Requested: ("subject", "why"),
    e.Decided: ("comment",),
    e.Recalled: ("text", "examples"),
    e.Learned: ("summary",),
    e.Scored: ("feedback",),
    e.Crashed: ("error",),
    e.Printed: ("text",),
}
_AFTER_CODE = (e.CellFinished, e.UserCellFinished, e.Checked)  # which may have written a new file


@dataclass(frozen=True)
class Secret:
    """One spelling of a secret value."""

    name: str
    value: str
    file: Path | None  # that holds it

    @property
    def mask(self) -> str:
        return f"[secret:{self.name}]"

    def hidden_in(self, text: str) -> str:
        value, mask = self.value, self.mask
        if value in text:
            if not is_distinctive(value):  # such as "postgres", which is secret only in its place
                label = rf"""\b{re.escape(self.name)}\\?["']?\]?\s?[=:,]\s?\\?["']?"""
                pattern = rf"({label}|://[^/\s:@]*:(?=\S*@)|(?i:password|pwd)=)"
                pattern += rf"{re.escape(value)}(?![\w(\[-]|\.\w)"
                return re.sub(pattern, lambda found: found[1] + mask, text)
            edge = r"(?<![A-Za-z\d])%s(?![A-Za-z\d])" if len(value) < 10 else "%s"
            text = re.sub(edge % re.escape(value), mask, text)
        if len(value) > _PART and re.fullmatch(r"[\w+/=.-]+", value):
            text = _without_start(text, value, mask)
            if value[-_PART:] in text:
                text = _without_start(text[::-1], value[::-1], mask[::-1])[::-1]
        return text


class Secrets:
    """All the secrets that a session has met. One stays known after its file has changed."""

    def __init__(self, project: Path | None, named: Iterable[str | None] = ()) -> None:
        """The `named` variables hold a key, whatever they are called."""
        self._known: list[Secret] = []
        self._index = FolderIndex(project, _ENV_FILES) if project else None
        self._stamps: dict[Path, tuple[int, int]] = {}
        self._lock = threading.Lock()
        keys = {*named}
        for name, value in os.environ.items():
            self._learn(name, secrets_in(name, value, is_known=name in keys))
        self.refresh()

    @classmethod
    def of(cls, workspace: Path | None, settings: Settings) -> "Secrets":
        """Return those that a session with these settings can meet."""
        tokens = [remote.token_env for remote in settings.remotes.values()]
        project = workspace and (workspace if settings.audience else repository_of(workspace))
        return cls(project, [settings.api_key_env, *tokens])

    def add(self, name: str, value: str) -> None:
        self._learn(name, [value])

    def refresh(self) -> None:
        """Read the `.env` files that are new or have changed."""
        with self._lock:
            for file in self._index.find() if self._index else ():
                try:
                    status = file.stat()
                    stamp = status.st_ctime_ns, status.st_size
                    is_small = stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_BYTES
                    if is_small and self._stamps.get(file) != stamp:
                        self._stamps[file] = stamp
                        self._read(file)
                except OSError:  # then no cell can read it either
                    continue

    def mask(self, text: str) -> str:
        for secret in self._known:
            text = secret.hidden_in(text)
        return text

    def masks_in(self, text: str) -> list[str]:
        return [each for each in MASK.findall(text) if any(x.mask == each for x in self._known)]

    def masked(self, event: T, *, replies: bool = False, refresh: bool = True) -> T:
        """Return the event with its secrets masked.

        A reply is masked only on request: its model has those secrets already, and its cells
        must run as they were written.
        """
        if refresh and isinstance(event, _AFTER_CODE):
            self.refresh()
        fields = _TEXT_FIELDS.get(type(event), ())
        if replies and isinstance(event, e.Replied):
            fields = ("text", "cells", "reasoning", "extra")
        result: T = self._within(event, fields) if self._known else event
        return result

    def unmasked(self, content: bytes, earlier: bytes, file: Path) -> bytes:
        """Put back each secret whose mask has taken its place in a file."""
        for secret in self._known:
            value = secret.value.encode(errors="surrogateescape")
            was_there = value in earlier or (not earlier and secret.file == file)
            if was_there and secret.mask.encode() not in earlier:
                content = content.replace(secret.mask.encode(), value)
        return content

    def _within(self, value: Any, fields: Iterable[str] | None = None) -> Any:
        if isinstance(value, str):
            return self.mask(value)
        if isinstance(value, list | tuple):
            return type(value)(map(self._within, value))
        if isinstance(value, dict):
            return {name: self._within(each) for name, each in value.items()}
        if isinstance(value, msgspec.Struct):
            names = value.__struct_fields__ if fields is None else fields
            changed = {name: self._within(getattr(value, name)) for name in names}
            return msgspec.structs.replace(value, **changed)
        return value

    def _read(self, file: Path) -> None:
        from dotenv.parser import parse_stream

        text = file.read_text("utf-8-sig", errors="surrogateescape")
        origin = None if file.is_symlink() else file
        for binding in parse_stream(io.StringIO(text)):
            line = binding.original.string.strip()
            name, value = binding.key, binding.value
            # A line that is commented out, or that a stricter reader refuses, holds a key too.
            if not name and (found := re.match(r"[#\s]*(?:export )?([\w.-]+) ?[=:] ?(.+)", line)):
                name, value = found[1], found[2].strip("\"'")
            if name and value and (parts := [*secrets_in(name, value, guess=True)]):
                written = re.fullmatch(r"""[^=]+=\s*(["'])(.*)\1[^"']*""", line, re.S)
                parts += [written[2]] if written and value in parts else []
                self._learn(name, parts, origin)

    def _learn(self, name: str, values: Iterable[str], file: Path | None = None) -> None:
        name = re.sub(r"[^\w.-]", "_", name, flags=re.A)
        found = [each for value in values for each in _spellings(name, value, file)]
        if new := [each for each in dict.fromkeys(found) if each not in self._known]:
            self._known = sorted([*self._known, *new], key=lambda each: -len(each.value))


def _spellings(name: str, value: str, file: Path | None) -> Iterator[Secret]:
    """Yield a value as programs print it, with a mask of its own for each line of it."""
    yield Secret(name, value, file)
    encoded = value.encode(errors="surrogateescape")
    escaped = {
        "repr": repr(value)[1:-1],
        "json": json.dumps(value)[1:-1],
        "url": quote(encoded, ""),
    }
    yield from (
        Secret(f"{name}.{how}", each, file) for how, each in escaped.items() if each != value
    )
    lines = value.splitlines() if "\n" in value else []
    for number, line in enumerate(lines, 1):
        if len(line.strip()) >= _PART and "-----" not in line:
            yield Secret(f"{name}.{number}", line.strip(), file)


def _without_start(text: str, value: str, mask: str) -> str:
    """Mask each run of text that is the start of the value, as in output that was cut."""
    first, *pieces = text.split(value[:_PART])
    rest = value[_PART:]
    ends = (piece[len(os.path.commonprefix([piece, rest])) :] for piece in pieces)  # noqa: RUF071
    return mask.join([first, *ends])
