"""This module picks the user's global git settings that are safe to pass into a sandbox."""

import contextlib
import os
import re
from pathlib import Path

from prime_kernels.environment import is_secret
from prime_kernels.git import GitError, Setting, git, parse_setting

# Includes are listed with their content. The rest is for logging in, which cells cannot do.
_LEFT_OUT = re.compile(
    r"(include|includeif|credential|sendemail|imap|github|gitlab|hub)\..*"
    r"|http\.(.+\.)?(extraheader|cookiefile|sslkey|sslcert)|core\.(askpass|fsmonitor)"
)
_LOGIN = re.compile(r"https?://[^/\s]+@|(token|bearer|password)[ =:]+[\w-]{8,}", re.I)
_PATH_SETTINGS = ("core.excludesfile", "core.attributesfile", "core.hookspath", "commit.template")
_TEMPLATE = "init.templatedir"


def read_settings(top: Path) -> list[tuple[str, Setting]]:
    """Return each setting that applies in a folder, as a pair of its scope and the setting."""
    with contextlib.suppress(GitError):
        listing = git(top, "config", "--null", "--list", "--show-scope", cwd=top)
        fields = os.fsdecode(listing).split("\0")[:-1]
        return list(zip(fields[::2], map(parse_setting, fields[1::2]), strict=True))
    return []


def for_sandbox(settings: list[tuple[str, Setting]]) -> list[Setting]:
    """Return the global settings that hold no secret, with every filter made a required one.

    Otherwise a filter whose program is hidden would fail in silence, and git would commit the
    raw file.
    """
    kept = [each for scope, each in settings if scope == "global" and not _is_private(each)]
    names = {name for _, (name, _) in settings}
    for name in sorted(names):
        driver, _, key = name.rpartition(".")
        if driver.startswith("filter.") and key in ("clean", "process"):
            kept.append((f"{driver}.required", "true"))
            if not {f"{driver}.smudge", f"{driver}.process"} & names:
                kept.append((f"{driver}.smudge", "cat"))
    return kept


def files_named(settings: list[Setting]) -> list[Path]:
    """Return the files and folders in the home that git needs for these settings."""
    return _paths(settings, *_PATH_SETTINGS, _TEMPLATE)


def template_hooks(settings: list[Setting]) -> list[Path]:
    """Return the hooks that `git init` copies from the user's template folder."""
    return [hook for folder in _paths(settings, _TEMPLATE) for hook in folder.glob("hooks/*")]


def _paths(settings: list[Setting], *names: str) -> list[Path]:
    paths = [Path(value).expanduser() for name, value in settings if name in names and value]
    return [path for path in paths if path.is_absolute()]


def _is_private(setting: Setting) -> bool:
    name, value = setting
    key = name.rpartition(".")[2]
    looks_secret = key != "signingkey" and is_secret(key, value or "")
    return looks_secret or bool(_LEFT_OUT.fullmatch(name) or _LOGIN.search(f"{name} {value}"))
