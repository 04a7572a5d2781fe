"""This module confines the process with Landlock, which needs no privilege and no namespace."""

import contextlib
import os
import stat
import struct
from collections.abc import Iterator

from prime_kernels.supervisor.syscalls import IS_SUPPORTED, call

SCOPES_VERSION = 6  # Linux 6.12, from which signals and abstract sockets can be confined
SOCKET_FILES_VERSION = 9  # from which connections to socket files can

_EXECUTE = 1
_WRITE_FILE = 2
_READ_FILE = 4
_LIST = 8
_TRUNCATE = 1 << 14
_DEVICE_IOCTL = 1 << 15
_CONNECT = 1 << 16
_ALL = (1 << 17) - 1
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _DEVICE_IOCTL
_RIGHTS = {"read": _EXECUTE | _READ_FILE | _LIST, "write": _ALL, "unlisted": _ALL & ~_LIST}
_ABSTRACT_SOCKETS = 1
_SIGNALS = 2
_ASK_VERSION = 1
_PATH_BENEATH = 1
_CAPABILITIES_VERSION = 0x20080522


def version() -> int:
    """Return the version of this kernel's Landlock, or 0 if it has none."""
    with contextlib.suppress(OSError):
        return call("landlock_create_ruleset", 0, 0, _ASK_VERSION) if IS_SUPPORTED else 0
    return 0


def hide_abstract_sockets() -> None:
    """Block abstract sockets outside, such as an X server's, which a shared network would offer."""
    if version() >= SCOPES_VERSION:
        call("landlock_restrict_self", _ruleset(0, _ABSTRACT_SOCKETS))


def confine(rules: dict[str, str], *, socket_files: bool) -> None:
    """Allow what the rules allow, and with `socket_files` no connection to a server outside."""
    handled = _ALL if socket_files else _ALL & ~_CONNECT
    ruleset = _ruleset(handled, _ABSTRACT_SOCKETS | _SIGNALS)
    for path, access in _grants(rules, "/", "read"):
        try:
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except OSError:  # it has gone, or the user cannot reach it either
            continue
        mode = os.fstat(descriptor).st_mode
        rights = _RIGHTS[access] & (handled if stat.S_ISDIR(mode) else _FILE_RIGHTS)
        if not stat.S_ISLNK(mode):
            rule = struct.pack("=Qi", rights, descriptor)
            call("landlock_add_rule", ruleset, _PATH_BENEATH, rule)
        os.close(descriptor)
    call("landlock_restrict_self", ruleset)
    # Drop all capabilities, as root has some.
    call("capset", struct.pack("Ii", _CAPABILITIES_VERSION, 0), bytes(24))


def _ruleset(rights: int, scopes: int) -> int:
    handled = struct.pack("QQQ", rights, 0, scopes)
    return call("landlock_create_ruleset", handled, len(handled))


def _grants(rules: dict[str, str], folder: str, access: str) -> Iterator[tuple[str, str]]:
    """Yield each path to grant, with its access.

    Landlock cannot take a right away below a folder, so a folder with a hidden path in it is
    granted child by child.
    """
    access = rules.get(folder, access)
    start = folder.rstrip("/") + "/"
    below = {path: rule for path, rule in rules.items() if path.startswith(start)}
    names = {path.removeprefix(start).partition("/")[0] for path in below}
    if access in _RIGHTS and "hide" not in below.values():
        yield folder, access
    elif access in _RIGHTS:
        with contextlib.suppress(OSError):
            names.update(os.listdir(folder))
    for name in names:
        yield from _grants(below, start + name, access)
