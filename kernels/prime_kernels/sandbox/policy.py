"""This module describes a sandbox as rules about paths, for the back ends to enforce."""

import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

# "link" shows a symbolic link that lies in a hidden folder.
Access = Literal["hide", "read", "write", "link"]
Rules = dict[Path, Access]  # parents first. The deepest wins, and with none a path can be read

GPU_DEVICES = ["/dev/nvidia*", "/dev/dri", "/dev/kfd", "/dev/dxg", "/dev/accel"]
# They hold credentials, or sockets that lead out of the sandbox.
_PRIVATE = ["/tmp", "/var/tmp", "/run", "/home", "/root", "/Users", "/mnt/c/Users"]
_PRIVATE += ["/etc/shadow", "/etc/gshadow", "/etc/ssl/private", "/var/snap/lxd/common"]
_CREDENTIAL_PATH_VARIABLES = [
    "GOOGLE_APPLICATION_CREDENTIALS",
    "AWS_SHARED_CREDENTIALS_FILE",
    "NETRC",
    "KUBECONFIG",
    "DOCKER_CONFIG",
    "GNUPGHOME",
    "SSH_AUTH_SOCK",
    "XAUTHORITY",
]


class SandboxBackend(Protocol):
    """A back end enforces a sandbox with one mechanism of the operating system."""

    name: str
    caps: bool  # whether it limits memory and processes itself
    logs_writes: bool  # whether it runs under the supervisor
    has_own_tmp: bool  # if not, cells must use $TMPDIR

    def problem(self) -> str | None:
        """Return why the back end does not work here, with the remedy, or None if it works."""

    def wrap(self, confinement: "Confinement") -> list[str]:
        """Return the arguments to put before a command to confine it."""


@dataclass(frozen=True)
class Sandbox:
    """A sandbox says what confined processes may reach and use, and which back end enforces it."""

    backend: SandboxBackend
    network: bool
    caches: Path | None = None  # for package managers. By default they are in the scratch folder
    hidden: tuple[Path, ...] = ()
    readable: tuple[Path, ...] = ()
    writable: tuple[Path, ...] = ()
    frozen: tuple[Path, ...] = ()  # read-only, even where they lie in a folder that is not
    forbidden: tuple[Path, ...] = ()  # files that are not there, and that no cell may make
    read_only: bool = False  # the workspace too
    memory: int | None = None  # in bytes, for all processes together
    processes: int | None = None
    protects_git: bool = True  # False where any repository there is the cells' own work


@dataclass(frozen=True)
class Confinement:
    """A confinement holds all that a back end needs to start a sandbox once."""

    sandbox: Sandbox
    rules: Rules
    workspace: Path
    temporary: Path  # for a back end that cannot make a private /tmp
    variables: list[str]  # the names of those that pass into it
    write_log: Path = Path(os.devnull)
    logged: tuple[Path, ...] = ()  # the folders whose written paths go into that log


def make_rules(
    hidden: Iterable[Path], readable: Iterable[Path], writable: list[Path], frozen: Iterable[Path]
) -> Rules:
    """Return the rules that hide private paths, and show, open or freeze the given ones."""
    named = [os.environ[name] for name in _CREDENTIAL_PATH_VARIABLES if os.environ.get(name)]
    named.append(tempfile.gettempdir())  # on macOS, it is not /tmp
    secret = [path.resolve() for path in (*map(Path, _PRIVATE + named), Path.home(), *hidden)]
    rules: Rules = {path: "hide" for path in secret if path.name and os.path.exists(path)}
    rules |= dict.fromkeys(writable, "write")
    for path in sorted(readable):
        if path not in writable and os.path.exists(path) and access(rules, path) == "hide":
            rules[path] = "link" if path.is_symlink() and path.is_file() else "read"
    if access(rules, home := Path.home().resolve()) != "hide":  # as the workspace, say
        for path in home.glob(".*"):
            if not path.is_symlink():
                rules.setdefault(path, "hide")
    for path in sorted({path.resolve() for path in frozen}):
        if os.path.exists(path) and access(rules, path) == "write" and path not in writable:
            # A folder with a rule of its own cannot be renamed, and so be swapped for another.
            rules |= {above: "write" for above in path.parents if access(rules, above) == "write"}
            rules[path] = "read"
    needed = [
        path for path in rules if rules[path] != "hide" or access(rules, path.parent) != "hide"
    ]
    return {path: rules[path] for path in sorted(needed)}


def access(rules: Rules, path: Path) -> Access:
    """Return the access that the deepest rule at or above a path gives. The default is "read"."""
    return next((rules[each] for each in (path, *path.parents) if each in rules), "read")


def gpu_devices() -> list[Path]:
    return [device for pattern in GPU_DEVICES for device in sorted(Path("/").glob(pattern[1:]))]
