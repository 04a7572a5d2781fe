"""This module builds a seccomp filter that pauses chosen system calls for the supervisor."""

import contextlib
import ctypes
import errno
import fcntl
import os
import socket
import struct

from prime_kernels.supervisor.syscalls import AUDIT_ARCH, NUMBERS, call

# For each call that changes a file: the arguments that hold the folder and the name of each path.
FILE_CALLS: dict[str, list[tuple[int | None, int | None]]] = {
    "open": [(None, 0)],
    "creat": [(None, 0)],
    "openat": [(0, 1)],
    "truncate": [(None, 0)],
    "chmod": [(None, 0)],
    "fchmod": [(0, None)],
    "fchmodat": [(0, 1)],
    "fchmodat2": [(0, 1)],
    "utimensat": [(0, 1)],
    "rename": [(None, 0), (None, 1)],
    "renameat": [(0, 1), (2, 3)],
    "renameat2": [(0, 1), (2, 3)],
    "link": [(None, 1)],
    "linkat": [(2, 3)],
    "symlink": [(None, 1)],
    "symlinkat": [(1, 2)],
    "unlink": [(None, 0)],
    "unlinkat": [(0, 1)],
    "openat2": [(0, 1)],
}
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_FLAGS_ARGUMENT = {"open": 1, "openat": 2}
_NAMES = {number: name for name, number in NUMBERS.items()}

# These are the codes of classic BPF, and the constants of linux/seccomp.h.
_LOAD = 0x20
_AND = 0x54
_IF_EQUAL = 0x15
_IF_AT_LEAST = 0x35
_IF_ANY_BIT = 0x45
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_NOTIFY = 0x7FC00000
_FAIL = 0x00050000
_NUMBER_OFFSET = 0
_ARCH_OFFSET = 4
_ARGUMENTS_OFFSET = 16
_X32_CALLS = 0x40000000
_SET_MODE_FILTER = 1
_NEW_LISTENER = 1 << 3
_WAIT_KILLABLE = 1 << 5
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_SET_FLAGS = 0x40082104
_CONTINUE = 1
_WAKE_ON_THIS_CPU = 1

Instruction = tuple[int, int, int, int]  # its code, the jumps if true and if false, and its value


def install(*, confines: bool, network: bool, checks_sockets: bool) -> int:
    """Filter this process and all that it starts, and return the listener's descriptor.

    Unless the filter `confines`, it only reports writes. With `checks_sockets` it also reports
    each `connect`.
    """
    foreign = _FAIL | errno.ENOSYS if confines else _ALLOW  # such as a 32-bit program's calls
    program = [(_LOAD, 0, 0, _ARCH_OFFSET), (_IF_EQUAL, 1, 0, AUDIT_ARCH), _return(foreign)]
    program += [(_LOAD, 0, 0, _NUMBER_OFFSET), (_IF_AT_LEAST, 0, 1, _X32_CALLS), _return(foreign)]
    for name in FILE_CALLS:
        if name in _FLAGS_ARGUMENT:
            flags = [_argument(_FLAGS_ARGUMENT[name]), (_IF_ANY_BIT, 0, 1, WRITE_FLAGS)]
            program += _on(name, *flags, _return(_NOTIFY), _return(_ALLOW))
        elif confines or name != "utimensat":  # a new time stamp alone is no change to log
            program += _on(name, _return(_NOTIFY))
    # A ring's operations pass no filter. Programs fall back to plain calls.
    program += _on("io_uring_setup", _return(_FAIL | errno.ENOSYS))
    program += _on("keyctl", _return(_FAIL | errno.ENOSYS))  # the user's keyrings
    if confines:
        sockets = _socket_rules(network=network, datagrams=not checks_sockets)
        program += _on("socket", *sockets) + _on("socketpair", *sockets)
    if checks_sockets:
        program += _on("connect", _return(_NOTIFY))
    program.append(_return(_ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    return call("seccomp", _SET_MODE_FILTER, _NEW_LISTENER | _WAIT_KILLABLE, described)


def _socket_rules(*, network: bool, datagrams: bool) -> list[Instruction]:
    """Return the rules for a new socket. A datagram reaches a socket file with no `connect`."""
    refuse = _return(_FAIL | errno.EACCES)
    other_family = _return(_ALLOW) if network else refuse
    # Programs ask netlink for the machine's interfaces, and some abort if they cannot.
    rules = [_argument(0), (_IF_EQUAL, 0, 1, socket.AF_NETLINK), _return(_ALLOW)]
    rules += [(_IF_EQUAL, 1, 0, socket.AF_UNIX), other_family]
    if not datagrams:
        rules += [_argument(1), (_AND, 0, 0, 0xF), (_IF_EQUAL, 2, 0, socket.SOCK_STREAM)]
        rules += [(_IF_EQUAL, 1, 0, socket.SOCK_SEQPACKET), refuse]
    return [*rules, _return(_ALLOW)]


def _on(name: str, *body: Instruction) -> list[Instruction]:
    """Return instructions that run `body` for one system call, if this machine has that call."""
    return [(_IF_EQUAL, 0, len(body), NUMBERS[name]), *body] if name in NUMBERS else []


def _argument(index: int) -> Instruction:
    """Return the instruction that loads an argument of the system call."""
    return _LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * index


def _return(action: int) -> Instruction:
    return _RETURN, 0, 0, action


def speed_up(listener: int) -> None:
    """Have the caller and the supervisor take turns on one CPU, as Linux 6.6 and later can."""
    with contextlib.suppress(OSError):
        fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THIS_CPU)


class PausedCall:
    """A paused call is a system call that waits for the supervisor's answer."""

    def __init__(self, listener: int) -> None:
        """Receive the next call from the listener. Raise OSError if its thread has gone."""
        self._listener = listener
        fields = struct.unpack("QIIiIQ6Q", fcntl.ioctl(listener, _RECEIVE, bytes(80)))
        self._id = fields[0]
        self.thread: int = fields[1]
        self.name = _NAMES[fields[3]]
        self.arguments: tuple[int, ...] = fields[6:]

    def integer(self, index: int) -> int:
        """Return an argument as a signed C int."""
        return ctypes.c_int(self.arguments[index]).value

    def memory(self, index: int, size: int) -> bytes:
        """Read up to `size` bytes at the address that an argument holds."""
        descriptor = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(descriptor, size, self.arguments[index])
        finally:
            os.close(descriptor)

    def proceed(self) -> None:
        """Let the call run as it was made."""
        self._answer(0, _CONTINUE)

    def finish(self, error: int) -> None:
        """End the call without making it, with an error number or with 0 for success."""
        self._answer(-error, 0)

    def _answer(self, error: int, flags: int) -> None:
        with contextlib.suppress(FileNotFoundError):  # it was killed meanwhile
            fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", self._id, 0, error, flags))
