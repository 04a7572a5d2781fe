"""This module sandboxes processes with Landlock and seccomp."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from prime_kernels.errors import KernelError
from prime_kernels.sandbox.policy import Confinement, Sandbox, access, gpu_devices, make_rules
from prime_kernels.sandbox.supervision import supervised
from prime_kernels.supervisor.landlock import SCOPES_VERSION, SOCKET_FILES_VERSION, version

_DEVICES = [f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty")]
_CONNECT_TO_ITSELF = """import socket
server = socket.create_server("socket", family=socket.AF_UNIX)
socket.socket(socket.AF_UNIX).connect("socket")"""


class Landlock:
    """This back end serves a Linux machine that lacks bubblewrap or forbids its namespaces."""

    name = "landlock"
    caps = False
    logs_writes = True
    has_own_tmp = False

    def problem(self) -> str | None:
        if version() < SCOPES_VERSION:
            return "Landlock needs Linux 6.12 or later, on x86-64 or 64-bit Arm."
        return _probe(version())

    def wrap(self, confinement: Confinement) -> list[str]:
        rules: dict[str, str] = {}
        for path, rule in confinement.rules.items():
            if rule == "hide" and access(confinement.rules, path.parent) == "write":
                raise KernelError(
                    f"Landlock cannot hide {path} in a folder that cells can write. "
                    "Work in another folder, or install bubblewrap."
                )
            # A rule for what is closed anyway would cost all its siblings one each.
            if rule != "hide" or os.access(path, os.R_OK) or os.access(path, os.X_OK):
                rules[str(path)] = rule
        rules |= {"/dev": "hide", "/dev/shm": "unlisted"}
        rules |= dict.fromkeys([*_DEVICES, *map(str, gpu_devices())], "write")
        (temporary := confinement.temporary / "tmp").mkdir()
        words = supervised(confinement, rules, checks_sockets=version() < SOCKET_FILES_VERSION)
        return [*words, "/usr/bin/env", f"TMPDIR={temporary}", f"HOME={_make_home(confinement)}"]


def _make_home(confinement: Confinement) -> Path:
    """Make a home with links to what cells may see, as tools fail on a file that is refused."""
    real = Path.home().resolve()
    (home := confinement.temporary / "home").mkdir()
    for path, rule in confinement.rules.items():
        if (
            rule != "hide"
            and real in path.parents
            and access(confinement.rules, path.parent) == "hide"
        ):
            link = home / path.relative_to(real)
            if link.parent.resolve() == link.parent:  # else a link above leads there already
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)
    return home


@functools.cache
def _probe(_version: int) -> str | None:
    """Try the sandbox once for each version of Landlock, and return why it fails, if it does."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        rules = make_rules([], [Path(sys.prefix), Path(sys.base_prefix)], [folder], [])
        confinement = Confinement(Sandbox(Landlock(), network=False), rules, folder, folder, [])
        command = [
            *Landlock().wrap(confinement),
            sys.executable,
            "-I",
            "-S",
            "-c",
            _CONNECT_TO_ITSELF,
        ]
        probe = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
    cause = probe.stderr.strip().rpartition("\n")[2]
    return f"Landlock fails here: {cause}." if probe.returncode else None
