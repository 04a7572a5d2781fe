"""The bubblewrap command line that confines a launcher and all that it starts."""

import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from prime_kernels.errors import KernelError

# Replaced by empty folders: they hold credentials, or sockets that lead out of the sandbox.
_PRIVATE = [Path("/tmp"), Path("/var/tmp"), Path("/run"), Path("/home")]
_ISOLATION = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
_SYSTEM = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]


@dataclass(frozen=True)
class Sandbox:
    network: bool
    hidden: tuple[Path, ...] = ()
    writable: tuple[Path, ...] = ()

    def command(self, readable: Iterable[Path], writable: Iterable[Path]) -> list[str]:
        """The words to put before a command. All else is read-only, or hidden if private."""
        if reason := unavailable():
            raise KernelError(f"The sandbox cannot start: {reason}")
        if self.network:
            readable = [*readable, Path("/etc/resolv.conf").resolve()]  # often a link into /run
        private = [path.resolve() for path in (*_PRIVATE, Path.home(), *self.hidden)]
        mounts = {path: ["--tmpfs"] for path in private if path.is_dir() and path.name}
        mounts |= {path: ["--bind", str(path)] for path in (*writable, *self.writable)}
        for path in sorted(readable):
            above = next(
                (mounts[each][0] for each in (path, *path.parents) if each in mounts), None
            )
            if above == "--tmpfs" and path.is_symlink() and path.is_file():
                mounts[path] = ["--symlink", str(path.readlink())]
            elif above == "--tmpfs" or (above == "--bind" and not path.is_symlink()):
                mounts.setdefault(path, ["--ro-bind-try", str(path)])
        words = ["bwrap", *_ISOLATION, *_SYSTEM, *(["--share-net"] if self.network else [])]
        for path in sorted(mounts):  # parents first, so that the deepest rule wins
            words += [*mounts[path], str(path)]
        return [*words, "--"]


def unavailable() -> str | None:
    """Why bubblewrap does not work here, with the remedy."""
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed. Install it (Linux only), or use --sandbox off."
    probe = subprocess.run(
        ["bwrap", *_ISOLATION, *_SYSTEM, "true"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if probe.returncode:
        return f"{probe.stderr.strip()}. Allow user namespaces for bwrap, or use --sandbox off."
    return None
