"""This module answers paused system calls: it logs a write, refuses it, or makes a connection."""

import contextlib
import errno
import fcntl
import os
import socket
import sys

from prime_kernels.supervisor import seccomp, syscalls
from prime_kernels.supervisor.plan import SupervisorPlan
from prime_kernels.supervisor.seccomp import PausedCall

_PATH_BYTES = 4096
_ADDRESS_BYTES = 128
_CURRENT_FOLDER = -100  # AT_FDCWD
_NO_FOLLOW = 0x100  # AT_SYMLINK_NOFOLLOW
_EXCHANGE = 2  # RENAME_EXCHANGE
# These calls act on a name. All others act on the file that a name leads to.
_RENAMING = {"rename", "renameat", "renameat2"}
_LINKING = {"link", "linkat", "symlink", "symlinkat"}
_ACTING_ON_NAMES = {*_RENAMING, *_LINKING, "unlink", "unlinkat"}


def answer_write(paused: PausedCall, plan: SupervisorPlan, log: int) -> None:
    """Log the paths that a call changes, and refuse it where a mount would have."""
    paths = []
    for folder, name in seccomp.FILE_CALLS[paused.name]:
        try:
            path = _path_of(paused, folder, name)
        except (OSError, OverflowError):  # as a rule, the call is about to fail in the same way
            continue
        if not path.startswith("/"):  # a pipe, or a device
            continue
        if refusal := plan.rules and _refusal(paused, path, plan.rules):
            paused.finish(refusal)
            return
        paths.append(path)
    if paths and _may_move_a_folder(paused, paths):
        paths += [f"{path}/" for path in paths]
    for path in paths:
        if f"{path}/".startswith(tuple(plan.logged)):
            append(log, os.fsencode(path))
    paused.proceed()


def _may_move_a_folder(paused: PausedCall, paths: list[str]) -> bool:
    """Return whether the call can change what lies below its paths, which a final slash logs."""
    if paused.name == "renameat2" and paused.integer(4) & _EXCHANGE:
        return True
    is_plain_file = os.path.isfile(paths[0]) and not os.path.islink(paths[0])
    if not (paused.name in _LINKING or (paused.name in _RENAMING and not is_plain_file)):
        return False
    # `mv` and `ln` first try to take the place of the folder that they are to put something in.
    with contextlib.suppress(OSError), os.scandir(paths[-1]) as entries:
        return os.path.islink(paths[-1]) or not any(entries)
    return True


def _refusal(paused: PausedCall, path: str, rules: dict[str, str]) -> int:
    """Return the error number with which to refuse a call, or 0 to allow it.

    This covers what Landlock lets pass: a chmod, or a read-only path in a writable folder.
    """
    if path in rules and paused.name in _ACTING_ON_NAMES:
        return errno.EBUSY
    return 0 if _is_writable(path, rules) else errno.EROFS


def _is_writable(path: str, rules: dict[str, str]) -> bool:
    while path and path not in rules:
        path = path.rpartition("/")[0]
    return rules.get(path) in ("write", "unlisted")


def _path_of(paused: PausedCall, folder: int | None, name: int | None) -> str:
    """Return the real path that a pair of arguments names, or nothing if it is no file's."""
    if paused.name == "openat2" and not _is_for_writing(paused.memory(2, 8)):
        return ""
    given = b""
    if name is not None and paused.arguments[name]:
        given = paused.memory(name, _PATH_BYTES).partition(b"\0")[0]
    descriptor = _CURRENT_FOLDER if folder is None else paused.integer(folder)
    if not (path := _as_seen_by(paused.thread, os.fsdecode(given), descriptor)):
        return ""
    acts_on_link = paused.name == "utimensat" and paused.integer(3) & _NO_FOLLOW
    if paused.name not in _ACTING_ON_NAMES and not acts_on_link:
        with contextlib.suppress(FileNotFoundError):
            return _real_path(path)
    above, _, last = path.rstrip("/").rpartition("/")
    return f"{_real_path(above).rstrip('/')}/{last}"


def _is_for_writing(flags: bytes) -> bool:
    return bool(int.from_bytes(flags, sys.byteorder) & seccomp.WRITE_FLAGS)


def _as_seen_by(thread: int, path: str, descriptor: int) -> str:
    """Return a path by which the supervisor reaches what that thread would."""
    own = f"/proc/{thread}"
    if not path.startswith("/"):
        start = "cwd" if descriptor == _CURRENT_FOLDER else f"fd/{descriptor}"
        return f"{own}/{start}/{path}".rstrip("/")
    for alias in ("/dev/fd/", "/proc/self/fd/"):
        if path.startswith(alias):
            return f"{own}/fd/{path.removeprefix(alias)}"
    return "" if path.startswith(("/dev/std", "/dev/null", "/proc/")) else f"{own}/root{path}"


def _real_path(path: str) -> str:
    """Resolve links in the kernel, which is ten times as quick as `os.path.realpath`."""
    descriptor = os.open(path, os.O_PATH)
    try:
        found = os.readlink(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)
    return "" if found.endswith(" (deleted)") else found


def answer_connect(paused: PausedCall, plan: SupervisorPlan) -> None:
    """Connect the caller's socket for it, as it could change the address after a mere check."""
    with contextlib.ExitStack() as cleanup:

        def closing(descriptor: int) -> int:
            cleanup.callback(os.close, descriptor)
            return descriptor

        try:
            address = paused.memory(1, min(paused.arguments[2], _ADDRESS_BYTES))
            family = address[:2]
            if int.from_bytes(family, sys.byteorder) == socket.AF_UNIX:
                name = os.fsdecode(address[2:].partition(b"\0")[0])  # empty if it is abstract
                path = name and _as_seen_by(paused.thread, name, _CURRENT_FOLDER)
                target = closing(os.open(path, os.O_PATH))
                opened = f"/proc/self/fd/{target}"
                if not _is_writable(os.readlink(opened), plan.rules):
                    raise PermissionError(errno.EACCES, "outside the sandbox")
                address = family + opened.encode()
            process = closing(syscalls.call("pidfd_open", status_field(paused.thread, "Tgid")))
            caller_socket = closing(syscalls.call("pidfd_getfd", process, paused.integer(0)))
            syscalls.call("connect", caller_socket, address, len(address))
            paused.finish(0)
        except (OSError, OverflowError) as error:
            paused.finish(getattr(error, "errno", errno.EFAULT))


def append(log: int, entry: bytes) -> None:
    """Add an entry to the write log."""
    fcntl.flock(log, fcntl.LOCK_EX)  # the host empties it under this lock
    with contextlib.suppress(OSError):  # on a full disk, a cell must still be able to make room
        os.write(log, entry + b"\0")
    fcntl.flock(log, fcntl.LOCK_UN)


def status_field(process: int | str, name: str) -> int:
    """Return a number from a process's status file in /proc."""
    with open(f"/proc/{process}/status", "rb") as status:
        return int(status.read().partition(f"\n{name}:".encode())[2].split()[0])
