"""This module makes the Linux system calls that Python does not wrap."""

import ctypes
import os

# Their numbers on x86-64 and on 64-bit Arm, which lacks the older ones.
_NUMBERS = {
    "open": (2, None),
    "creat": (85, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "truncate": (76, 45),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "utimensat": (280, 88),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "connect": (42, 203),
    "capset": (126, 91),
    "prctl": (157, 167),
    "seccomp": (317, 277),
    "keyctl": (250, 219),
    "io_uring_setup": (425, 425),
    "pidfd_open": (434, 434),  # the Pythons of conda and uv lack `os.pidfd_open`
    "pidfd_getfd": (438, 438),
    "landlock_create_ruleset": (444, 444),
    "landlock_add_rule": (445, 445),
    "landlock_restrict_self": (446, 446),
}
_MACHINES = ["x86_64", "aarch64"]
IS_SUPPORTED = os.uname().sysname == "Linux" and os.uname().machine in _MACHINES
_COLUMN = _MACHINES.index(os.uname().machine) if IS_SUPPORTED else 0
NUMBERS = {name: number for name, both in _NUMBERS.items() if (number := both[_COLUMN])}
AUDIT_ARCH = (0xC000003E, 0xC00000B7)[_COLUMN]

SET_PARENT_DEATH_SIGNAL = 1
SET_CHILD_SUBREAPER = 36
SET_NO_NEW_PRIVILEGES = 38

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int | bytes) -> int:
    """Make a system call, and raise OSError if it fails. Bytes are passed by their address."""
    padded = [*arguments, 0, 0, 0, 0, 0, 0][:6]
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in padded]
    result: int = _libc.syscall(ctypes.c_long(NUMBERS[name]), *words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result
