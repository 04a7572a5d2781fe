"""This module sandboxes processes with bubblewrap."""

import os
import re
import stat
import subprocess
from pathlib import Path

from prime_kernels.programs import find_program
from prime_kernels.sandbox.policy import Confinement, gpu_devices
from prime_kernels.sandbox.supervision import supervised
from prime_kernels.supervisor.syscalls import IS_SUPPORTED

APPARMOR_SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
CONTAINER_MARKS = [Path("/.dockerenv"), Path("/run/.containerenv")]
_ISOLATION = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
_SYSTEM = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
_APPARMOR_FIX = """AppArmor keeps bubblewrap from making namespaces. To allow it, run:
  echo 'abi <abi/4.0>, profile bwrap {program} flags=(unconfined) {{ userns, }}' \\
    | sudo tee /etc/apparmor.d/bwrap && sudo apparmor_parser -r /etc/apparmor.d/bwrap"""
_working_programs: set[str] = set()  # so that a suite does not probe again for each task


class Bubblewrap:
    """This back end confines processes in Linux namespaces."""

    name = "bubblewrap"
    caps = False
    has_own_tmp = True

    def __init__(self, workspace: Path) -> None:
        self._program = find_program("bwrap", workspace) or ""
        # A seccomp filter would take away the privilege that a setuid bubblewrap needs.
        is_setuid = self._program and Path(self._program).stat().st_mode & stat.S_ISUID
        self.logs_writes = IS_SUPPORTED and not is_setuid

    def problem(self) -> str | None:
        if not self._program:
            return "bubblewrap is not installed. Install it, as with `sudo apt install bubblewrap`."
        if self._program in _working_programs:
            return None
        probe = subprocess.run(
            [self._program, *_ISOLATION, *_SYSTEM, "/bin/sh", "-c", ""],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if not probe.returncode:
            _working_programs.add(self._program)
            return None
        cause = probe.stderr.strip().rstrip(".")
        if any(map(Path.exists, CONTAINER_MARKS)) or "KUBERNETES_SERVICE_HOST" in os.environ:
            return f"{cause}. The container around Prime does not let it make namespaces."
        is_restricted = APPARMOR_SWITCH.exists() and APPARMOR_SWITCH.read_text().strip() == "1"
        # AppArmor lets it make a namespace, and then denies it all rights there.
        if is_restricted and re.search("uid map|RTM_NEW", cause):
            return f"{cause}. {_APPARMOR_FIX.format(program=Path(self._program).resolve())}"
        return f"{cause}. Allow it to make user namespaces."

    def wrap(self, confinement: Confinement) -> list[str]:
        words = supervised(confinement, {}) if self.logs_writes else []
        words += [self._program, *_ISOLATION, *_SYSTEM]
        if confinement.sandbox.network:
            words.append("--share-net")
        for device in gpu_devices():
            words += ["--dev-bind", str(device), str(device)]
        # Hidden folders become read-only, or a write there would seem to work and then be lost.
        remounts = []
        for path, access in confinement.rules.items():
            if access == "link":
                words += ["--symlink", str(path.readlink())]
            elif access != "hide":
                words += ["--bind" if access == "write" else "--ro-bind", str(path)]
            elif not path.is_dir():
                words += ["--ro-bind", "/dev/null"]
            else:
                words.append("--tmpfs")
                if path.name != "tmp":
                    remounts += ["--remount-ro", str(path)]
            words.append(str(path))
            if access == "hide" and path == Path.home().resolve():  # for tools that insist on them
                words += ["--tmpfs", str(path / ".cache"), "--tmpfs", str(path / ".config")]
        return [*words, *remounts, "--setenv", "TMPDIR", "/tmp", "--"]
